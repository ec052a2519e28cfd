"""What the edge kernels do for one update node and a few heads: listen, normalise and drop.

`listen` lists the node's live edges. Every later step works on that list, with a number for each
edge and head in a scratch row, and so never reads a token that the node does not hear.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from graphattn.core.backends.edgewise import REPEAT_KEY
from graphattn.core.backends.numba.gathered import (
    Listed,
    Rows,
    gather,
    head_peaks,
    head_totals,
    lanes_of,
    scatter,
)
from graphattn.core.backends.numba.job import FloatsAt, Scratch, ints_of, skip
from graphattn.core.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Floats,
    add_to,
    advance,
    counting_from,
    exp,
    inlined,
    load,
    maximum,
    pair_survives,
    splat,
    step,
    store,
    where,
)

Ints = Any
"""A pointer to integers."""

_NODE_COST = 8
"""A node takes as long as so many edges."""
_LEAST = float(np.finfo(np.float32).min)


class Features(NamedTuple):
    """A tensor `(batch, heads, nodes or edges, dim)`, with its strides. With `dim` 0, none."""

    start: FloatsAt
    batch: int
    head: int
    node: int
    group: int
    """How many heads in a row read each of its own."""
    inner: int
    """The stride of the heads of one group."""
    dim: int


class Sieve(NamedTuple):
    """A live edge is `kept`, and both its ends are real. Each of these may be absent."""

    real_updates: Rows
    real_sensors: Rows
    kept: Rows
    self_loops: int


class Lists(NamedTuple):
    """A task's room for a node's edges."""

    sensors: Ints
    edges: Ints
    counting: Ints
    """0, 1, 2 and so on."""
    heads: int


class Heard(NamedTuple):
    """A node's live edges. Their numbers count from its `first`."""

    sensors: Listed
    edges: Listed
    first: int
    numbers: int
    """Edges × `lanes_for` the heads."""


@step
def rows_of(x: Features, sample: int, head: int) -> Rows:
    """One sample, from `head` on. Heads that go together are all of one group, or none is."""
    start = advance(x.start, sample * x.batch + head // x.group * x.head)
    return Rows(start, x.node, x.head if x.group == 1 else x.inner, x.dim)


@step
def at(rows: Rows, node: int) -> Rows:
    return Rows(advance(rows.start, node * rows.stride), rows.stride, rows.head, rows.dim)


@step
def rows_from(start: Floats, stride: int, head: int, dim: int) -> Rows:
    return Rows(start, np.int64(stride), np.int64(head), np.int64(dim))  # type: ignore[arg-type]


@step
def first_of(lists: Lists, count: int, heads: int) -> Listed:
    """The list of the first `count` rows."""
    return Listed(lists.counting, np.int64(count), np.int64(heads))  # type: ignore[arg-type]


@step
def lists_of(scratch: Scratch, task: int, heads: int) -> Lists:
    sensors, length = ints_of(scratch, task), scratch.rows // 3
    counting = skip(sensors, 2 * length)
    for i in range(length):
        counting[i] = i
    return Lists(sensors, skip(sensors, length), counting, np.int64(heads))  # type: ignore[arg-type]


@inlined
def listen(room: Lists, starts: Ints, sensors: Ints, node: int, sieve: Sieve) -> Heard:
    first = starts[node]
    length, heard, edges = starts[node + 1] - first, skip(sensors, first), room.counting
    if not _passes(sieve.real_updates, node):
        length = 0
    if sieve.real_sensors.dim or sieve.kept.dim or not sieve.self_loops:
        unheard, live = -1 if sieve.self_loops else node, 0
        for edge in range(length):
            sensor = heard[edge]
            room.sensors[live], room.edges[live] = sensor, edge
            exists = _passes(sieve.real_sensors, sensor) & _passes(sieve.kept, first + edge)
            live += exists & (sensor != unheard)
        length, heard, edges = live, room.sensors, room.edges
    heads, numbers = room.heads, length * lanes_of(room.heads)
    return Heard(Listed(heard, length, heads), Listed(edges, length, heads), first, numbers)


@step
def _passes(mask: Rows, index: int) -> bool:
    return mask.dim == 0 or mask.start[index * mask.stride] != 0


@step
def fill(numbers: Floats, count: int, value: float) -> None:
    for i in range(0, count, WIDTH):
        store(numbers, i, splat(value))


@inlined
def read(numbers: Floats, values: Rows, heard: Heard) -> None:
    own = at(values, heard.first)
    for i in range(0, heard.numbers, WIDTH):
        store(numbers, i, gather(own, heard.edges, i))


@inlined
def write(values: Rows, numbers: Floats, heard: Heard) -> None:
    """Add each of `numbers` to its edge's value."""
    scatter(at(values, heard.first), numbers, heard.edges)


@step
def sum_terms(sums: Floats, own: Rows, terms: Rows, heard: Heard) -> None:
    """`sums[i] = own + terms[sensor[i]]`."""
    if heard.numbers:
        first = gather(rows_from(own.start, 0, own.head, 1), heard.edges, 0)
        for i in range(0, heard.numbers, WIDTH):
            store(sums, i, first + gather(terms, heard.sensors, i))


@step
def add_leaky(scores: Floats, sums: Floats, slope: float, count: int) -> None:
    for i in range(0, count, WIDTH):
        add_to(scores, i, load(sums, i) * where(load(sums, i) > 0, 1, slope))


@step
def add_leaky_backward(
    d_own: Rows, d_scores: Floats, sums: Floats, slope: float, heard: Heard
) -> None:
    """Turn `d_scores` into the gradient of `sums`, and set that of the node's own term."""
    totals = splat(0)
    for i in range(0, heard.numbers, WIDTH):
        d_sums = load(d_scores, i) * where(load(sums, i) > 0, 1, slope)
        store(d_scores, i, d_sums)
        totals += where(counting_from(0) < heard.numbers - i, d_sums, 0)
    store(sums, 0, head_totals(totals, heard.sensors.heads))
    for head in range(heard.sensors.heads):
        d_own.start[head * d_own.head] = sums[head]  # type: ignore[index]


@step
def normalise(alpha: Floats, scores: Floats, count: int, heads: int) -> None:
    """A softmax for each head. It is zero beyond `count`, and everywhere if every score is −∞."""
    peaks = splat(_LEAST)
    for i in range(0, count, WIDTH):
        score = where(counting_from(0) < count - i, load(scores, i), -math.inf)
        store(alpha, i, score)
        peaks = maximum(peaks, score)
    peaks, sums = head_peaks(peaks, heads), splat(0)
    for i in range(0, count, WIDTH):
        power = load(alpha, i) - peaks
        raised = where(power < LOWEST_POWER, 0, exp(power))
        store(alpha, i, raised)
        sums += raised
    factors = 1 / maximum(head_totals(sums, heads), 1)
    for i in range(0, count, WIDTH):
        store(alpha, i, load(alpha, i) * factors)


@step
def normalise_backward(d_alpha: Floats, alpha: Floats, count: int, heads: int) -> None:
    """Turn `d_alpha` into the gradient of the scores."""
    sums = splat(0)
    for i in range(0, count, WIDTH):
        sums += load(alpha, i) * load(d_alpha, i)
    means = head_totals(sums, heads)
    for i in range(0, count, WIDTH):
        store(d_alpha, i, load(alpha, i) * (load(d_alpha, i) - means))


@inlined
def draw(gains: Floats, own: Rows, keys: Rows, threshold: int, gain: float, heard: Heard) -> None:
    """Dropout's factor for each edge and head. Keys are integers, as the bits of floats."""
    lanes, previous, repeat = lanes_of(heard.sensors.heads), -1, 0
    for i in range(heard.sensors.length):
        sensor = heard.sensors.nodes[i]
        repeat, previous = repeat + 1 if sensor == previous else 0, sensor
        key = np.float32(keys.start[sensor]).view(np.int32) + repeat * REPEAT_KEY
        for lane in range(lanes):
            gains[i * lanes + lane] = np.int32(key).view(np.float32)
    if heard.numbers:
        own_keys = gather(rows_from(own.start, 0, own.head, 1), heard.edges, 0)
        for i in range(0, heard.numbers, WIDTH):
            store(gains, i, where(pair_survives(own_keys, load(gains, i), threshold), gain, 0))


@step
def multiply(out: Floats, numbers: Floats, factors: Floats, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(out, i, load(numbers, i) * load(factors, i))


@step
def rescale(numbers: Floats, count: int, factor: float) -> None:
    for i in range(0, count, WIDTH):
        store(numbers, i, factor * load(numbers, i))


@step
def cut(starts: Ints, nodes: int, part: int, parts: int) -> int:
    """The first node of a part, by bisection."""
    work = (starts[nodes] + _NODE_COST * nodes) * part // parts
    low, high = 0, nodes
    while low < high:
        middle = (low + high) // 2
        if starts[middle] + _NODE_COST * middle < work:
            low = middle + 1
        else:
            high = middle
    return low
