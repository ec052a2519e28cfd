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
    lanes_of,
    mix,
    spread,
)
from graphattn.core.backends.numba.job import skip
from graphattn.core.backends.numba.simd import WIDTH, Floats, add_to, advance, inlined, load, step

CHUNK = 16


class Source(NamedTuple):
    """Keys or values, or their gradients. Any part may be absent."""

    rows: Rows
    matrix: Rows
    """`W`, with a row for each number of a key."""
    columns: Rows
    """`Wᵀ`: a row for each feature, in which the heads lie side by side. Gradients go here."""
    features: Rows
    """Padded with zeros to whole vectors."""


class Room(NamedTuple):
    lists: Lists
    zeros: Rows
    narrow: Rows
    """A number for each head and feature."""
    wide: Rows
    """`CHUNK` keys, and then as many gradients."""
    edge_dim: int


@inlined
def on_edges(numbers: Floats, heard: Heard) -> Rows:
    return rows_from(numbers, lanes_of(heard.sensors.heads), 1, 1)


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
    mix(out, room.zeros, on_edges(numbers, heard), source.rows, heard.sensors)
    if source.matrix.dim and heard.numbers:
        mix_features(room.narrow, room.zeros, numbers, source.features, heard)
        mix(out, out, room.narrow, source.columns, _each_feature(room))


@inlined
def mix_features(out: Rows, onto: Rows, numbers: Floats, features: Rows, heard: Heard) -> None:
    mix(out, onto, on_edges(numbers, heard), at(features, heard.first), heard.edges)


@inlined
def spread_source(
    d_source: Source, numbers: Floats, x: Rows, source: Source, heard: Heard, room: Room
) -> None:
    """Add `numbers[i]·x` to the gradient of `source[i]`, and so to those of its parts."""
    weights = on_edges(numbers, heard)
    if d_source.rows.dim:
        spread(d_source.rows, weights, x, heard.sensors)
    if d_source.columns.dim and heard.numbers:
        mix_features(room.narrow, room.zeros, numbers, source.features, heard)
        spread(d_source.columns, room.narrow, x, _each_feature(room))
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
    for first in range(0, heard.sensors.length, CHUNK):
        some = _chunk(keys, heard, first, room)
        own = advance(numbers, first * lanes_of(some.heads))
        add_leaky_dots(own, slope, vector, q, room.wide, some)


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
    """It follows `add_leaky_products`, whose keys it reuses if they were only one chunk."""
    heads, length, d_scores = heard.sensors.heads, heard.sensors.length, on_edges(d_numbers, heard)
    mix(dq, room.zeros, d_scores, keys.rows, first_of(room.lists, 0, heads))
    if not keys.matrix.dim:
        add_leaky_dots_backward(
            slope, d_vector, dq, d_keys.rows, d_scores, vector, q, keys.rows, heard.sensors
        )
        return
    d_wide = at(room.wide, CHUNK)
    for first in range(0, length, CHUNK):
        some = heard.sensors if length <= CHUNK else _chunk(keys, heard, first, room)
        some = first_of(room.lists, some.length, heads)
        fill(d_wide.start, some.length * d_wide.stride, 0.0)
        add_leaky_dots_backward(
            slope, d_vector, dq, d_wide, at(d_scores, first), vector, q, room.wide, some
        )
        _chunk_backward(d_keys, d_wide, some, keys, heard, first, room)


@inlined
def _chunk(keys: Source, heard: Heard, first: int, room: Room) -> Listed:
    """Put the keys of the edges from `first` on into `room.wide`, and list them."""
    some = first_of(room.lists, min(CHUNK, heard.sensors.length - first), heard.sensors.heads)
    for i in range(some.length):
        features = at(keys.features, heard.first + heard.edges.nodes[first + i])
        row, weights = (
            at(keys.rows, heard.sensors.nodes[first + i]),
            rows_from(features.start, 1, 0, 1),
        )
        mix(at(room.wide, i), row, weights, keys.columns, _each_feature(room))
    return some


@inlined
def _chunk_backward(
    d_keys: Source, d_wide: Rows, some: Listed, keys: Source, heard: Heard, first: int, room: Room
) -> None:
    """With the heads side by side, `Wᵀ` and `d_wide` are rows of one wide head."""
    edges, joined = skip(heard.edges.nodes, first), first_of(room.lists, some.length, 1)
    d_joined = rows_from(d_wide.start, d_wide.stride, 0, d_wide.stride)
    for i in range(some.length):
        _add_row(at(d_keys.rows, heard.sensors.nodes[first + i]), at(d_wide, i), some.heads)
        if d_keys.features.dim:
            d_features = at(d_keys.features, heard.first + edges[i]).start
            columns = rows_from(keys.columns.start, keys.columns.stride, 0, d_wide.stride)
            add_dots(
                d_features, 1.0, at(d_joined, i), columns, first_of(room.lists, room.edge_dim, 1)
            )
    numbers: Floats = room.narrow.start
    features, weights = at(keys.features, heard.first), rows_from(numbers, 1, 0, 1)
    for feature in range(room.edge_dim if d_keys.columns.dim else 0):
        for i in range(some.length):
            numbers[i] = at(features, edges[i]).start[feature]
        d_column = at(d_keys.columns, feature)
        mix(d_column, d_column, weights, d_joined, joined)


@step
def _add_row(out: Rows, row: Rows, heads: int) -> None:
    for head in range(heads):
        for column in range(0, row.dim, WIDTH):
            add_to(out.start, head * out.head + column, load(row.start, head * row.head + column))


@inlined
def _each_feature(room: Room) -> Listed:
    return first_of(room.lists, room.edge_dim, room.lists.heads)


@inlined
def _transposed_product(x: Rows, matrix: Rows, room: Room) -> None:
    """`room.narrow = Wᵀx`."""
    each = first_of(room.lists, x.dim, room.lists.heads)
    mix(room.narrow, room.zeros, rows_from(x.start, 1, x.head, 1), matrix, each)
