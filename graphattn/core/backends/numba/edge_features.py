"""Keys or values of the form `rows[sensor] + W·e`, where `e` holds an edge's features.

The sum is never stored. Since `x·(W e) = (Wᵀx)·e` and `Σ α W e = W Σ α e`, a dot product or a mix
applies `W` once a node. Only GATv2's score needs `W e` itself, for a few edges at a time.
"""

from typing import NamedTuple

from graphattn.core.backends.numba.edge_steps import Heard, Lists, at, fill, first_of, rows_from
from graphattn.core.backends.numba.gathered import (
    Listed,
    Rows,
    add_dots,
    add_leaky_dots,
    add_leaky_dots_backward,
    mix,
    spread,
)
from graphattn.core.backends.numba.simd import WIDTH, Floats, add_to, advance, inlined, load, step


class Source(NamedTuple):
    """Keys or values, or their gradients. Any part may be absent."""

    rows: Rows
    matrix: Rows
    """`Wᵀ`: a row for each feature, in which the heads lie side by side."""
    features: Rows
    """Padded with zeros to whole vectors."""


class Room(NamedTuple):
    lists: Lists
    zeros: Rows
    narrow: Rows
    """A number for each head and feature."""
    wide: Rows
    """`WIDTH` keys."""
    count: int
    """How many features an edge has."""


@inlined
def on_edges(numbers: Floats, heard: Heard) -> Rows:
    return rows_from(numbers, heard.sensors.heads, 1, 1)


@inlined
def add_products(
    numbers: Floats, scale: float, x: Rows, source: Source, heard: Heard, room: Room
) -> None:
    """`numbers[i] += scale·x·source[i]`."""
    add_dots(numbers, scale, x, source.rows, heard.sensors)
    if source.matrix.dim and heard.numbers:
        _transposed_product(x, source.matrix, room)
        add_dots(numbers, scale, room.narrow, at(source.features, heard.first), heard.edges)


@inlined
def mix_source(out: Rows, numbers: Floats, source: Source, heard: Heard, room: Room) -> None:
    """`out = Σᵢ numbers[i]·source[i]`."""
    weights = on_edges(numbers, heard)
    mix(out, room.zeros, weights, source.rows, heard.sensors)
    if source.matrix.dim and heard.numbers:
        mix(room.narrow, room.zeros, weights, at(source.features, heard.first), heard.edges)
        mix(out, out, room.narrow, source.matrix, _each_feature(room))


@inlined
def spread_source(
    d_source: Source, numbers: Floats, x: Rows, source: Source, heard: Heard, room: Room
) -> None:
    """Add `numbers[i]·x` to the gradient of `source[i]`, and so to those of its parts."""
    weights = on_edges(numbers, heard)
    if d_source.rows.dim:
        spread(d_source.rows, weights, x, heard.sensors)
    if d_source.matrix.dim and heard.numbers:
        mix(room.narrow, room.zeros, weights, at(source.features, heard.first), heard.edges)
        spread(d_source.matrix, room.narrow, x, _each_feature(room))
    if source.matrix.dim and d_source.features.dim:
        _transposed_product(x, source.matrix, room)
        spread(at(d_source.features, heard.first), weights, room.narrow, heard.edges)


@inlined
def add_leaky_products(
    numbers: Floats, slope: float, vector: Rows, q: Rows, keys: Source, heard: Heard, room: Room
) -> None:
    """`numbers[i] += vector·LeakyReLU(q + keys[i])`."""
    if not keys.matrix.dim:
        add_leaky_dots(numbers, slope, vector, q, keys.rows, heard.sensors)
        return
    heads, length = heard.sensors.heads, heard.sensors.length
    for first in range(0, length, WIDTH):
        some = first_of(room.lists, min(WIDTH, length - first), heads)
        for i in range(some.length):
            _key(at(room.wide, i), keys, heard, first + i, room)
        add_leaky_dots(advance(numbers, first * heads), slope, vector, q, room.wide, some)


@inlined
def add_leaky_products_backward(
    d_vector: Rows,
    dq: Rows,
    d_keys: Source,
    d_numbers: Floats,
    slope: float,
    vector: Rows,
    q: Rows,
    keys: Source,
    heard: Heard,
    room: Room,
) -> None:
    heads, d_scores = heard.sensors.heads, on_edges(d_numbers, heard)
    mix(dq, room.zeros, d_scores, keys.rows, first_of(room.lists, 0, heads))
    if not keys.matrix.dim:
        add_leaky_dots_backward(
            slope, d_vector, dq, d_keys.rows, d_scores, vector, q, keys.rows, heard.sensors
        )
        return
    key, d_key, one = room.wide, at(room.wide, 1), first_of(room.lists, 1, heads)
    for i in range(heard.sensors.length):
        edge = heard.first + heard.edges.nodes[i]
        _key(key, keys, heard, i, room)
        fill(d_key.start, d_key.stride, 0.0)
        add_leaky_dots_backward(slope, d_vector, dq, d_key, at(d_scores, i), vector, q, key, one)
        _add_row(at(d_keys.rows, heard.sensors.nodes[i]), d_key, heads)
        if d_keys.matrix.dim:
            spread(d_keys.matrix, _as_weights(keys.features, edge), d_key, _each_feature(room))
        if d_keys.features.dim:
            matrix = rows_from(keys.matrix.start, keys.matrix.stride, 0, d_key.stride)
            each = first_of(room.lists, room.count, 1)
            add_dots(at(d_keys.features, edge).start, 1.0, d_key, matrix, each)


@inlined
def _key(out: Rows, keys: Source, heard: Heard, i: int, room: Room) -> None:
    weights = _as_weights(keys.features, heard.first + heard.edges.nodes[i])
    mix(out, at(keys.rows, heard.sensors.nodes[i]), weights, keys.matrix, _each_feature(room))


@step
def _add_row(out: Rows, row: Rows, heads: int) -> None:
    for head in range(heads):
        for column in range(0, row.dim, WIDTH):
            add_to(out.start, head * out.head + column, load(row.start, head * row.head + column))


@inlined
def _as_weights(features: Rows, edge: int) -> Rows:
    return rows_from(at(features, edge).start, 1, 0, 1)


@inlined
def _each_feature(room: Room) -> Listed:
    return first_of(room.lists, room.count, room.lists.heads)


@inlined
def _transposed_product(x: Rows, matrix: Rows, room: Room) -> None:
    """`room.narrow = Wᵀx`."""
    fill(room.narrow.start, room.lists.heads * room.narrow.head, 0.0)
    for head in range(room.lists.heads):
        own = rows_from(advance(x.start, head * x.head), 0, 0, x.dim)
        rows = rows_from(advance(matrix.start, head * matrix.head), matrix.stride, 0, matrix.dim)
        out = advance(room.narrow.start, head * room.narrow.head)
        add_dots(out, 1.0, own, rows, first_of(room.lists, room.count, 1))
