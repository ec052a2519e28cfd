"""Laying a pattern on a grid: which cells each copy of each kernel updates and senses."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphattn.errors import InputError, by
from graphattn.patterns import lattice as lattices
from graphattn.patterns.art import Cell
from graphattn.patterns.kernel import Kernel
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_grid, check_limit
from graphattn.patterns.pattern import SLIDING, Pattern
from graphattn.patterns.shape import Ints, coordinates

ABSENT = -1


@dataclass(frozen=True)
class Tiles:
    """The copies of one kernel that update at least one cell, in row-major order."""

    update: Ints
    """`(tiles, update cells)`: row-major cell numbers, `ABSENT` outside the grid."""
    sensor: Ints
    """`(tiles, sensor cells)`, likewise. No cell stands twice in a row."""
    slides: Ints
    """`(variants, ndim)`: each distance by which some tile's sensors slid inward."""
    variant: Ints
    """`(tiles,)`: the row of `slides` that applies to each tile."""


def tile(pattern: Pattern, grid: Cell, sensor_grid: Cell | None = None) -> tuple[Tiles, ...]:
    """One `Tiles` for each kernel. Time and memory grow linearly with the cells.

    The update cells tile `grid`. On another `sensor_grid`, a kernel's sensors keep their offsets
    from its centre, and the centre moves to the place that lies under it. On a causal axis the two
    grids end together instead, so the update cells are the last ones of the whole sequence.
    """
    check_fits(pattern, grid)
    sensor_grid = grid if sensor_grid is None else check_grid(sensor_grid, pattern.ndim)
    causal = np.isin(range(pattern.ndim), causal_axes(pattern))
    whole = np.where(causal, sensor_grid, grid)
    anchors = _anchor_ranges(pattern, grid)
    positions = np.stack(np.meshgrid(*anchors, indexing="ij"), axis=-1)
    classes = lattices.classes(positions + whole - grid, pattern.lattice)
    chosen = classes == _chosen_class(pattern, tuple(whole.tolist()))
    tiles = []
    for kernel in pattern.kernels:
        update = coordinates(kernel.update)
        own = positions[chosen & (_inside(update, anchors, pattern, grid) > 0)]
        centre = (update.min(0) + update.max(0)) // 2
        under = (2 * (own + centre) + 1) * np.array(sensor_grid) // (2 * np.array(grid)) - centre
        sensed = _sensors(kernel, np.where(causal, own + whole - grid, under), pattern, sensor_grid)
        tiles.append(Tiles(_numbers(update, own, pattern, grid, grid), *sensed))
    return tuple(tiles)


def causal_axes(pattern: Pattern) -> tuple[int, ...]:
    """The axes whose border is `"causal"`, or on which cells hear earlier ones and no later."""

    def looks_back(axis: int) -> bool:
        offsets = [
            coordinates(kernel.sensor)[:, axis] - coordinates(kernel.update)[:, axis].min()
            for kernel in pattern.kernels
        ]
        return bool(min(map(np.min, offsets)) < 0 and max(map(np.max, offsets)) <= 0)

    return tuple(
        axis
        for axis, border in enumerate(pattern.border)
        if border == "causal" or (border == "clip" and looks_back(axis))
    )


def is_uniform(pattern: Pattern) -> bool:
    """Whether every cell hears the same offsets, wherever the grid begins and ends."""
    return set(pattern.border) == {"clip"} and math.prod(lattices.class_box(pattern.lattice)) == 1


def check_fits(pattern: Pattern, grid: Cell) -> None:
    """Refuse a grid that is too large, or on which `pattern` cannot wrap."""
    check_grid(grid, pattern.ndim)
    for axis, size in enumerate(grid):
        if pattern.border[axis] == "wrap" and size % (
            step := lattices.period(pattern.lattice, axis)
        ):
            near = [str(n * step) for n in (size // step, size // step + 1) if n]
            raise InputError(
                f"the pattern cannot wrap on a {by(grid)} grid: axis {axis} must be a multiple of "
                f"{step}, such as {' or '.join(near)}, got {size}"
            )
    anchors = math.prod(len(span) for span in _anchor_ranges(pattern, grid))
    copies = -(-anchors // math.prod(lattices.class_box(pattern.lattice)))
    entries = copies * sum(len(kernel.update) + len(kernel.sensor) for kernel in pattern.kernels)
    check_limit(
        "the number of entries in a pattern's index tables",
        entries,
        MAX_TABLE_ENTRIES,
        f"use a grid smaller than {by(grid)}, or a kernel with more update cells or fewer sensors",
    )


def sensor_steps(kernel: Kernel) -> Ints:
    """The spacing of the sensors on each axis; a dilated kernel slides by multiples of it."""
    sensor = coordinates(kernel.sensor)
    return np.asarray(np.maximum(np.gcd.reduce(sensor - sensor[0], axis=0), 1))


def slide(kernel: Kernel, axis: int, anchors: Ints, size: int) -> Ints:
    """How far the sensors of a kernel at `anchors` move along `axis` to lie on the grid."""
    sensor, step = coordinates(kernel.sensor)[:, axis], sensor_steps(kernel)[axis]
    least = -((anchors + sensor.min()) // step * step)
    most = (size - 1 - anchors - sensor.max()) // step * step
    return np.asarray(np.maximum(least, np.minimum(most, 0)))


def _anchor_ranges(pattern: Pattern, grid: Cell) -> list[Ints]:
    """On each axis, the positions of the update cells' bounding box that may touch the grid."""
    reach = np.max([coordinates(kernel.update).max(0) for kernel in pattern.kernels], axis=0)
    return [
        np.arange(0 if border == "wrap" else -back, size)
        for back, size, border in zip(reach, grid, pattern.border, strict=True)
    ]


def _sensed_sizes(
    kernel: Kernel, anchors: Iterable[Ints], pattern: Pattern, grid: Cell
) -> list[int | Ints]:
    """On each axis, where the grid ends for the sensors of a kernel at `anchors`."""
    axes = zip(anchors, kernel.update.cells[0], grid, pattern.border, strict=True)
    return [
        np.minimum(at + cell + 1, size) if border == "causal" else size
        for at, cell, size, border in axes
    ]


def _inside(cells: Ints, anchors: list[Ints], pattern: Pattern, grid: Sequence[int | Ints]) -> Ints:
    """How many of `cells` lie on the grid at every anchor, by running sums along each axis."""
    corner = cells.min(0)
    counts = np.zeros(cells.max(0) - corner + 1, dtype=np.int64)
    counts[tuple((cells - corner).T)] = 1
    for axis, size in enumerate(grid):
        extent = counts.shape[axis]
        start = -(anchors[axis] + corner[axis])
        low, high = np.clip(start, 0, extent), np.clip(start + size, 0, extent)
        if pattern.border[axis] == "wrap":
            low, high = np.zeros_like(low), np.full_like(high, extent)
        sums = np.insert(counts.cumsum(axis), 0, 0, axis=axis)
        counts = sums.take(high, axis) - sums.take(low, axis)
    return counts


def _chosen_class(pattern: Pattern, grid: Cell) -> int:
    """The `offset`, or the shift with the fewest kernels, then the most edges, then the first."""
    if pattern.offset is not None:
        return int(lattices.classes(np.array(pattern.offset), pattern.lattice))
    if math.prod(lattices.class_box(pattern.lattice)) == 1:
        return 0
    anchors = _anchor_ranges(pattern, grid)
    positions = np.stack(np.meshgrid(*anchors, indexing="ij"), axis=-1)
    classes = lattices.classes(positions, pattern.lattice)
    tiles, edges = np.zeros_like(classes), np.zeros_like(classes)
    for kernel in pattern.kernels:
        count = _inside(coordinates(kernel.update), anchors, pattern, grid)
        slid = [
            span + slide(kernel, axis, span, grid[axis]) * (pattern.border[axis] in SLIDING)
            for axis, span in enumerate(anchors)
        ]
        tiles += count > 0
        sensor = coordinates(kernel.sensor)
        sensor = np.delete(sensor, _repeated(sensor, pattern, grid), axis=0)
        edges += count * _inside(
            sensor, slid, pattern, _sensed_sizes(kernel, anchors, pattern, grid)
        )
    per_class = [np.bincount(classes.ravel(), total.ravel()) for total in (-edges, tiles)]
    return int(np.lexsort(per_class)[0])


def _sensors(
    kernel: Kernel, anchors: Ints, pattern: Pattern, grid: Cell
) -> tuple[Ints, Ints, Ints]:
    """The `sensor`, `slides` and `variant` of the tiles at `anchors` on the sensors' `grid`."""
    slides, variant = np.zeros((1, pattern.ndim), np.int64), np.zeros(len(anchors), np.int64)
    if set(SLIDING) & set(pattern.border) and len(anchors):
        moves = np.zeros_like(anchors)
        for axis, size in enumerate(grid):
            if pattern.border[axis] in SLIDING:
                moves[:, axis] = slide(kernel, axis, anchors[:, axis], size)
        codes = np.ravel_multi_index((moves - moves.min(0)).T, np.ptp(moves, axis=0) + 1)
        _, first, variant = np.unique(codes, return_index=True, return_inverse=True)
        slides = moves[first]
    sensor = coordinates(kernel.sensor)
    ends = _sensed_sizes(kernel, anchors.T, pattern, grid)
    sensors = _numbers(sensor, anchors + slides[variant], pattern, grid, ends)
    sensors[:, _repeated(sensor, pattern, grid)] = ABSENT
    return sensors, slides, variant


def _numbers(
    cells: Ints, anchors: Ints, pattern: Pattern, grid: Cell, ends: Sequence[int | Ints]
) -> Ints:
    """The row-major number of each cell of each copy. From `ends` on, cells are absent."""
    numbers = np.zeros((len(anchors), len(cells)), dtype=np.int64)
    outside = np.zeros(numbers.shape, dtype=bool)
    for axis, size in enumerate(grid):
        index = anchors[:, axis, None] + cells[:, axis]
        if pattern.border[axis] == "wrap":
            index %= size
        outside |= (index < 0) | (index >= np.reshape(ends[axis], (-1, 1)))
        numbers *= size
        numbers += index
    numbers[outside] = ABSENT
    return numbers


def _repeated(sensor: Ints, pattern: Pattern, grid: Cell) -> Ints:
    """The sensors that wrap onto an earlier one, where the kernel is wider than the grid."""
    wrapped = np.where([border == "wrap" for border in pattern.border], sensor % grid, sensor)
    _, first = np.unique(wrapped, axis=0, return_index=True)
    return np.setdiff1d(np.arange(len(sensor)), first)
