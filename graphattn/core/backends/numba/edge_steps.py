"""What the edge kernels do for one update node: listen, score, normalise, drop and mix.

`listen` lists the node's live edges. Every later step works on that list, with a number for each
edge in a scratch row, and so never reads a token that the node does not hear.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from graphattn.core.backends.call import NEGATIVE_SLOPE
from graphattn.core.backends.numba.gathered import (
    RUN,
    add_mixed,
    add_spread,
    copy_nodes,
    dots,
    gather,
)
from graphattn.core.backends.numba.simd import (
    LINE,
    LOWEST_POWER,
    WIDTH,
    Floats,
    add_to,
    advance,
    counting_from,
    exp,
    inlined,
    largest,
    load,
    maximum,
    pair_survives,
    prefetch,
    splat,
    step,
    store,
    total,
    where,
)

Ints = Any
"""A pointer to integers."""

_LEAST = float(np.finfo(np.float32).min)


class Rows(NamedTuple):
    """One sample and head of a tensor: `dim` floats for each node or edge, `stride` apart."""

    start: Floats
    stride: int
    dim: int


class Sieve(NamedTuple):
    """A live edge is `kept` and not `removed`, and its sensor is `real` and not `unheard`."""

    real: Rows
    kept: Rows
    unheard: int
    removed: np.float32
    """The value that removes an edge; NaN for none."""


class Heard(NamedTuple):
    """A node's live edges. Up to a whole number of vectors, repeats follow with the number 0."""

    sensor: Ints
    edge: Ints
    length: int


@step
def row(rows: Rows, node: int) -> Floats:
    return advance(rows.start, node * rows.stride)


@inlined
def listen_to_all(
    scores: Floats, room: Heard, sensors: Ints, first: int, stop: int, value: float
) -> Heard:
    """The edges from `first` to `stop`, with one `value` as `scores`. It leaves `edge` unset."""
    for i in range(0, stop - first, WIDTH):
        copy_nodes(room.sensor, i, sensors, first + i, stop)
        store(scores, i, where(counting_from(0) < stop - first - i, value, 0))
    return Heard(room.sensor, room.edge, stop - first)


@inlined
def listen(
    scores: Floats, room: Heard, sensors: Ints, first: int, stop: int, values: Rows, sieve: Sieve
) -> Heard:
    """The edges from `first` to `stop` that pass the sieve, with their `values` as `scores`."""
    length = 0
    for edge in range(first, stop):
        sensor, value = sensors[edge], row(values, edge)[0]
        room.sensor[length], room.edge[length], scores[length] = sensor, edge, value
        exists = (row(sieve.real, sensor)[0] != 0) & (row(sieve.kept, edge)[0] != 0)
        length += exists & (sensor != sieve.unheard) & (value != sieve.removed)
    repeated = room.sensor[0]
    for spare in range(WIDTH):
        room.sensor[length + spare] = repeated
    store(scores, length, splat(0))
    return Heard(room.sensor, room.edge, length)


@inlined
def fetch(rows: Rows, node: int) -> None:
    for line in range((rows.dim + LINE - 1) // LINE):
        prefetch(row(rows, node), line * LINE)


@inlined
def fetch_sensors(rows: Rows, sensors: Ints, first: int) -> None:
    """The rows of `WIDTH` entries of a list. Single numbers are dense enough to stay cached."""
    for line in range((rows.dim + LINE - 2) // LINE):
        for lane in range(WIDTH):
            prefetch(row(rows, sensors[first + lane]), line * LINE)


@step
def clear(numbers: Floats, length: int) -> None:
    for i in range(0, length, WIDTH):
        store(numbers, i, splat(0))


@inlined
def add_dots(scores: Floats, heard: Heard, x: Floats, rows: Rows, scale: float) -> None:
    """`scores[i] += scale·x·rows[sensor[i]]`."""
    for i in range(0, heard.length, WIDTH):
        add_to(scores, i, scale * dots(x, rows.start, rows.stride, rows.dim, heard.sensor, i))


@inlined
def add_leaky(scores: Floats, heard: Heard, own: float, terms: Rows) -> None:
    """`scores[i] += LeakyReLU(own + terms[sensor[i]])`."""
    for i in range(0, heard.length, WIDTH):
        both = own + gather(terms.start, heard.sensor, i)
        add_to(scores, i, maximum(both, NEGATIVE_SLOPE * both))


@inlined
def add_leaky_backward(
    d_terms: Rows, d_scores: Floats, heard: Heard, own: float, terms: Rows
) -> float:
    """Add to the gradients of the sensors' terms, and return that of `own`. Spends `d_scores`."""
    d_own = splat(0)
    for i in range(0, heard.length, WIDTH):
        rising = own + gather(terms.start, heard.sensor, i) > 0
        d_both = load(d_scores, i) * where(rising, 1, NEGATIVE_SLOPE)
        store(d_scores, i, d_both)
        d_own += d_both
    for i in range(heard.length):
        d_terms.start[heard.sensor[i]] += d_scores[i]
    return total(d_own)  # type: ignore[no-any-return]


@inlined
def normalise(alpha: Floats, scores: Floats, length: int) -> None:
    """A softmax. It is zero beyond `length`, and everywhere if every score is −∞."""
    peaks = splat(_LEAST)
    for i in range(0, length, WIDTH):
        score = where(counting_from(0) < length - i, load(scores, i), -math.inf)
        store(alpha, i, score)
        peaks = maximum(peaks, score)
    peak, sums = largest(peaks), splat(0)
    for i in range(0, length, WIDTH):
        power = load(alpha, i) - peak
        raised = where(power < LOWEST_POWER, 0, exp(power))
        store(alpha, i, raised)
        sums += raised
    factor = 1 / maximum(splat(total(sums)), 1)
    for i in range(0, length, WIDTH):
        store(alpha, i, load(alpha, i) * factor)


@inlined
def normalise_backward(d_scores: Floats, d_alpha: Floats, alpha: Floats, length: int) -> None:
    sums = splat(0)
    for i in range(0, length, WIDTH):
        sums += load(alpha, i) * load(d_alpha, i)
    mean = total(sums)
    for i in range(0, length, WIDTH):
        store(d_scores, i, load(alpha, i) * (load(d_alpha, i) - mean))


@step
def drop(
    out: Floats,
    numbers: Floats,
    heard: Heard,
    key: float,
    keys: Floats,
    threshold: int,
    gain: float,
) -> None:
    """Dropout, by the node's `key` and the sensors' `keys`: integers, as the bits of floats."""
    for i in range(0, heard.length, WIDTH):
        survives = pair_survives(splat(key), gather(keys, heard.sensor, i), threshold)
        store(out, i, where(survives, gain * load(numbers, i), 0))


@inlined
def mix(out: Floats, weights: Floats, heard: Heard, rows: Rows) -> None:
    """`out = Σ weights[i]·rows[sensor[i]]`."""
    clear(out, rows.dim)
    for i in range(0, heard.length, RUN):
        add_mixed(out, weights, rows.start, rows.stride, rows.dim, heard.sensor, i)


@inlined
def spread(rows: Rows, weights: Floats, heard: Heard, x: Floats) -> None:
    """`rows[sensor[i]] += weights[i]·x`."""
    for i in range(0, heard.length, RUN):
        add_spread(x, weights, rows.start, rows.stride, rows.dim, heard.sensor, i)


@step
def rescale(numbers: Floats, length: int, factor: float) -> None:
    for i in range(0, length, WIDTH):
        store(numbers, i, factor * load(numbers, i))


@step
def write(values: Rows, numbers: Floats, heard: Heard) -> None:
    """Put each of `numbers` in its edge's place."""
    for i in range(heard.length):
        values.start[heard.edge[i]] = numbers[i]
