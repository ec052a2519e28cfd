"""Sorting a routed graph's keys into groups, by halving them along their principal direction."""

import math
from typing import Any, NamedTuple

from graphattn.core.backends.numba.job import (
    FloatsAt,
    IntsAt,
    Scratch,
    Strided,
    ints_of,
    matrix_of,
    plane,
    skip,
)
from graphattn.core.backends.numba.simd import (
    WIDTH,
    Floats,
    Matrix,
    advance,
    fma,
    load,
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.core.backends.routed import GOLDEN, SAMPLE, TAME, TURN


class Job(NamedTuple):
    tasks: int
    planes: int
    heads: int
    sensors: int
    dim: int
    """Whole vectors."""
    groups: int
    size: int
    levels: int
    k: Strided
    real: IntsAt
    """For each sample, how many of its sensors are in groups and are not padding."""
    members: IntsAt
    """`(planes, groups·size)`. It comes with the real sensors first, which this sorts."""
    means: FloatsAt
    """`(planes, groups, dim)`."""
    keys: Scratch
    sample: Scratch
    heights: Scratch
    vectors: Scratch


def kernel(jobs: Any, task: int) -> None:
    job = jobs[0]
    keys, vectors = matrix_of(job.keys, task), matrix_of(job.vectors, task)
    heights, sampled = matrix_of(job.heights, task)[0], ints_of(job.sample, task)
    for item in range(job.planes * task // job.tasks, job.planes * (task + 1) // job.tasks):
        sample, head = item // job.heads, item % job.heads
        members, real = skip(job.members, item * job.groups * job.size), job.real[sample]
        _copy_tamed(keys, plane(job.k, sample, head), job.k.node, job.sensors, job.dim)
        # Depth first, so that a part is halved to the end while it is in the cache.
        for leaf in range(1 << job.levels):
            for level in range(job.levels):
                span = 1 << (job.levels - level)
                if leaf % span == 0:
                    start = (leaf * job.groups >> job.levels) * job.size
                    middle = ((leaf + span // 2) * job.groups >> job.levels) * job.size
                    stop = min(((leaf + span) * job.groups >> job.levels) * job.size, real)
                    if start < middle < stop:
                        part, count = skip(members, start), stop - start
                        some = _sample(sampled, part, count)
                        _find_direction(heights, keys, sampled, some, vectors, job.dim)
                        _project(heights, keys, part, count, vectors[0], vectors[1], job.dim)
                        _partition(heights, part, count, middle - start)
        for group in range(job.groups):
            mean, start = (
                advance(job.means, (item * job.groups + group) * job.dim),
                group * job.size,
            )
            _average(mean, keys, skip(members, start), min(job.size, real - start), job.dim)


@step
def _copy_tamed(keys: Matrix, first: Floats, stride: int, rows: int, dim: int) -> None:
    for row in range(rows):
        for column in range(0, dim, WIDTH):
            value = load(first, row * stride + column)
            store(keys[row], column, where(abs(value) < TAME, value, 0))


@step
def _sample(sampled: Any, part: Any, count: int) -> int:
    """List some members of `part`, and say how many."""
    found = 0
    for row in range(count):
        sampled[found] = part[row]
        found += (part[row] * GOLDEN & TURN - 1) * count < SAMPLE * TURN
    return max(found, 1)


@step
def _find_direction(
    heights: Floats, keys: Matrix, part: Any, count: int, vectors: Matrix, dim: int
) -> None:
    """Set `vectors` to the mean and the principal direction: two power steps from the farthest."""
    mean, direction = vectors[0], vectors[1]
    _average(mean, keys, part, count, dim)
    farthest = keys[part[_farthest(keys, part, count, mean, dim)]]
    for column in range(0, dim, WIDTH):
        store(direction, column, load(farthest, column) - load(mean, column))
    for _ in range(2):
        _project(heights, keys, part, count, mean, direction, dim)
        for column in range(0, dim, WIDTH):
            pull, centre = splat(0), load(mean, column)
            for row in range(count):
                pull = fma(load(keys[part[row]], column) - centre, heights[row], pull)
            store(direction, column, pull)


@step
def _average(mean: Floats, keys: Matrix, part: Any, count: int, dim: int) -> None:
    for column in range(0, dim, WIDTH):
        sums = splat(0)
        for row in range(count):
            sums += load(keys[part[row]], column)
        store(mean, column, sums / max(count, 1))


@step
def _farthest(keys: Matrix, part: Any, count: int, mean: Floats, dim: int) -> int:
    found, most = 0, -1.0
    for row in range(count):
        key, squares = keys[part[row]], splat(0)
        for column in range(0, dim, WIDTH):
            offset = load(key, column) - load(mean, column)
            squares = fma(offset, offset, squares)
        distance = total(squares)
        if distance > most:
            found, most = row, distance
    return found


@step
def _project(
    heights: Floats, keys: Matrix, part: Any, count: int, mean: Floats, direction: Floats, dim: int
) -> None:
    squares = splat(0)
    for column in range(0, dim, WIDTH):
        squares = fma(load(direction, column), load(direction, column), squares)
    length = max(math.sqrt(total(squares)), 1e-12)
    for column in range(0, dim, WIDTH):
        store(direction, column, load(direction, column) / length)
    for row in range(count):
        key, products = keys[part[row]], splat(0)
        for column in range(0, dim, WIDTH):
            offset = load(key, column) - load(mean, column)
            products = fma(offset, load(direction, column), products)
        height = total(products)
        heights[row] = height if abs(height) < TAME else 0  # a NaN would derail `_partition`


@step
def _partition(heights: Floats, part: Any, count: int, middle: int) -> None:
    """Move the `middle` lowest to the front: Hoare's selection."""
    low, high = 0, count - 1
    while low < high:
        pivot, left, right = heights[middle], low, high
        while left <= right:
            while heights[left] < pivot:
                left += 1
            while heights[right] > pivot:
                right -= 1
            if left <= right:
                heights[left], heights[right] = heights[right], heights[left]
                part[left], part[right] = part[right], part[left]
                left, right = left + 1, right - 1
        low = left if right < middle else low
        high = right if middle < left else high
