"""Arithmetic on the rows of a tensor that a list of nodes names, with no copy of those rows.

Each routine takes up to four heads at once, so that an edge is walked once for all of them. Numbers
on the list have the heads side by side: that of place `i` and head `h` is at `i·lanes + h`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from graphattn.core.backends.numba.job import FloatsAt, IntsAt, numba_type
from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.simd import (
    FLOAT,
    FLOATS,
    INT,
    LANES,
    VECTOR,
    WIDTH,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    emit_totals,
    emit_zeroed_sums,
    instruction,
    step,
)

GROUPS = (1, 2, 3, 4)
"""How many heads can go together. Each has its own code."""
_HELD = 8
"""So many vectors stay in registers during a walk."""


class Rows(NamedTuple):
    """`dim` floats for each node and head: whole vectors, or one number. With 0 there are none."""

    start: FloatsAt
    stride: int
    head: int
    dim: int


class Listed(NamedTuple):
    nodes: IntsAt
    length: int
    heads: int


def lanes_for(heads: int) -> int:
    """How many numbers a place has. That must divide every vector width, so 3 get a spare."""
    return heads + (heads == 3)


lanes_of = step(lanes_for)

_ROWS, _LISTED, _FLOAT = numba_type(Rows), numba_type(Listed), types.float32


def _routine(*kinds: Any) -> Callable[[Callable[..., None]], Any]:
    """An `instruction` as a function of its own, since it is too long to paste into each caller."""

    def define(emit: Callable[..., None]) -> Any:
        emitted = instruction(types.none, *kinds)(emit)

        def routine(*args: Any) -> None:
            emitted(*args)

        return step(routine)

    return define


def _fields(b: Any, kind: Any, *values: Any) -> list[Any]:
    return [kind(*(b.extract_value(x, i) for i in range(len(kind._fields)))) for x in values]


def _head(b: Any, rows: Any, head: int, node: Any = None) -> Any:
    """A pointer to that head of a node's row, or of the first row."""
    row = rows.start if node is None else b.gep(rows.start, [b.mul(node, rows.stride)])
    return b.gep(row, [b.mul(rows.head, rows.head.type(head))])


def _node(b: Any, listed: Any, place: Any) -> Any:
    return b.load(b.gep(listed.nodes, [place]))


def _each_group(b: Any, listed: Any) -> Iterator[int]:
    """The loop's body is emitted for each number of heads, and runs for that of the list."""
    for heads in GROUPS:
        with b.if_then(b.icmp_signed("==", listed.heads, listed.heads.type(heads))):
            yield heads


def _each_block(b: Any, listed: Any, dim: Any) -> Iterator[list[tuple[int, Any]]]:
    """A loop over a row in the largest blocks that fit. It gives each vector's head and column."""
    for heads in _each_group(b, listed):
        first, span = dim.type(0), _HELD // heads * WIDTH
        while span >= WIDTH:
            stop = b.and_(dim, dim.type(-span))
            with cgutils.for_range_slice(b, first, stop, dim.type(span)) as (column, _):
                columns = [b.add(column, dim.type(offset)) for offset in range(0, span, WIDTH)]
                yield [(head, own) for head in range(heads) for own in columns]
            first, span = stop, span // 2


@contextmanager
def _each_place(b: Any, listed: Any) -> Iterator[tuple[Any, Any]]:
    with cgutils.for_range(b, listed.length) as loop:
        yield loop.index, _node(b, listed, loop.index)


def _weights(b: Any, weights: Any, place: Any, block: list[tuple[int, Any]]) -> list[Any]:
    """The weight for each vector of a block."""
    heads = range(block[-1][0] + 1)
    each = [emit_splat(b, b.load(_head(b, weights, head, place))) for head in heads]
    return [each[head] for head, _ in block]


def _loaded(b: Any, rows: Any, block: list[tuple[int, Any]], node: Any = None) -> list[Any]:
    return [emit_load(b, _head(b, rows, head, node), column) for head, column in block]


def _add(b: Any, pointer: Any, column: Any, value: Any) -> None:
    emit_store(b, pointer, column, b.fadd(emit_load(b, pointer, column), value))


@_routine(_ROWS, _ROWS, _ROWS, _ROWS, _LISTED)
def mix(b: Any, *args: Any) -> None:
    """`out = onto + Σᵢ weights[i]·rows[nodes[i]]`."""
    out, onto, weights, rows, listed = *_fields(b, Rows, *args[:4]), *_fields(b, Listed, args[4])
    for block in _each_block(b, listed, rows.dim):
        sums = [cgutils.alloca_once_value(b, first) for first in _loaded(b, onto, block)]
        with _each_place(b, listed) as (place, node):
            factors = _weights(b, weights, place, block)
            for slot, factor, x in zip(sums, factors, _loaded(b, rows, block, node), strict=True):
                b.store(emit_fma(b, factor, x, b.load(slot)), slot)
        for (head, column), slot in zip(block, sums, strict=True):
            emit_store(b, _head(b, out, head), column, b.load(slot))


@_routine(_ROWS, _ROWS, _ROWS, _LISTED)
def spread(b: Any, *args: Any) -> None:
    """`rows[nodes[i]] += weights[i]·x`."""
    rows, weights, x, listed = *_fields(b, Rows, *args[:3]), *_fields(b, Listed, args[3])
    for block in _each_block(b, listed, rows.dim):
        held = _loaded(b, x, block)
        with _each_place(b, listed) as (place, node):
            factors = _weights(b, weights, place, block)
            for (head, column), factor, own in zip(block, factors, held, strict=True):
                row = _head(b, rows, head, node)
                emit_store(b, row, column, emit_fma(b, factor, own, emit_load(b, row, column)))


def _lanes(b: Any, listed: Any, first: Any, heads: int) -> list[tuple[int, Any, int]]:
    """Each lane of the numbers from `first` on, with its node and head. The last node repeats."""
    lanes = lanes_for(heads)
    place, last = b.udiv(first, first.type(lanes)), b.sub(listed.length, first.type(1))
    places = [b.add(place, place.type(i)) for i in range(WIDTH // lanes)]
    nodes = [_node(b, listed, b.select(b.icmp_signed("<", i, last), i, last)) for i in places]
    return [(i * lanes + head, node, head) for i, node in enumerate(nodes) for head in range(heads)]


def _add_sums(
    b: Any, numbers: Any, x: Any, rows: Any, listed: Any, scale: Any, term: Callable[..., Any]
) -> None:
    """Add to each number `scale·Σ left·right`, where `term` gives the factors for a vector."""
    width = listed.length.type(WIDTH)
    for heads in _each_group(b, listed):
        count = b.mul(listed.length, width.type(lanes_for(heads)))
        with cgutils.for_range_slice(b, width.type(0), count, width) as (first, _):
            lanes, sums = _lanes(b, listed, first, heads), emit_zeroed_sums(b, WIDTH)
            with _each_vector(b, rows.dim) as column:
                own = _loaded(b, x, [(head, column) for head in range(heads)])
                for lane, node, head in lanes:
                    slot, heard = sums[lane], emit_load(b, _head(b, rows, head, node), column)
                    b.store(emit_fma(b, *term(own[head], heard, head, column), b.load(slot)), slot)
            _add(b, numbers, first, b.fmul(scale, emit_totals(b, [b.load(s) for s in sums])))


@contextmanager
def _each_vector(b: Any, dim: Any) -> Iterator[Any]:
    """A loop over a row's vectors, which is too short to gain from being unrolled."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    column = b.phi(dim.type)
    column.add_incoming(dim.type(0), before)
    yield column
    following = b.add(column, dim.type(WIDTH))
    column.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, dim), body, after)
    b.position_at_end(after)


@_routine(FLOATS, _FLOAT, _ROWS, _ROWS, _LISTED)
def add_dots(b: Any, numbers: Any, scale: Any, *args: Any) -> None:
    """`numbers[i] += scale·x·rows[nodes[i]]`."""
    x, rows, listed = *_fields(b, Rows, *args[:2]), *_fields(b, Listed, args[2])
    _add_sums(b, numbers, x, rows, listed, emit_splat(b, scale), lambda *factors: factors[:2])


def _leaky(b: Any, x: Any, rising: Any, falling: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, LANES(None)), rising, falling)


@_routine(FLOATS, _FLOAT, _ROWS, _ROWS, _ROWS, _LISTED)
def add_leaky_dots(b: Any, numbers: Any, slope: Any, *args: Any) -> None:
    """`numbers[i] += vector·LeakyReLU(x + rows[nodes[i]])`."""
    vector, x, rows, listed = *_fields(b, Rows, *args[:3]), *_fields(b, Listed, args[3])
    slopes = emit_splat(b, slope)

    def term(own: Any, heard: Any, head: int, column: Any) -> tuple[Any, Any]:
        both = b.fadd(own, heard)
        weight = emit_load(b, _head(b, vector, head), column)
        return weight, _leaky(b, both, both, b.fmul(both, slopes))

    _add_sums(b, numbers, x, rows, listed, emit_splat(b, slope.type(1)), term)


@_routine(_FLOAT, *[_ROWS] * 7, _LISTED)
def add_leaky_dots_backward(b: Any, slope: Any, *args: Any) -> None:
    """Add to the gradients of `vector`, `x` and `rows`."""
    d_vector, d_x, d_rows, d_numbers, vector, x, rows = _fields(b, Rows, *args[:7])
    (listed,), slopes = _fields(b, Listed, args[7]), emit_splat(b, slope)
    for block in _each_block(b, listed, rows.dim):
        weights, own = _loaded(b, vector, block), _loaded(b, x, block)
        vector_sums, x_sums = emit_zeroed_sums(b, len(block)), emit_zeroed_sums(b, len(block))
        with _each_place(b, listed) as (place, node):
            factors = _weights(b, d_numbers, place, block)
            for i, (head, column) in enumerate(block):
                both = b.fadd(own[i], emit_load(b, _head(b, rows, head, node), column))
                factor = _leaky(b, both, factors[i], b.fmul(factors[i], slopes))
                d_both = b.fmul(factor, weights[i])
                b.store(emit_fma(b, factor, both, b.load(vector_sums[i])), vector_sums[i])
                b.store(b.fadd(b.load(x_sums[i]), d_both), x_sums[i])
                _add(b, _head(b, d_rows, head, node), column, d_both)
        for i, (head, column) in enumerate(block):
            _add(b, _head(b, d_vector, head), column, b.load(vector_sums[i]))
            _add(b, _head(b, d_x, head), column, b.load(x_sums[i]))


@instruction(VECTOR, _ROWS, _LISTED, types.int64)
def gather(b: Any, table: Any, nodes: Any, first: Any) -> Any:
    """The numbers of the listed nodes, as the vector that starts at the number `first`."""
    (rows,), (listed,) = _fields(b, Rows, table), _fields(b, Listed, nodes)
    (result,) = emit_zeroed_sums(b, 1)
    for heads, span in _each_span(b, listed, rows):
        vector = LANES(None)
        for lane, node, head in _lanes(b, listed, first, heads)[::span]:
            numbers = b.load(_spanning(b, _head(b, rows, head, node), span), align=4)
            for i in range(span):
                vector = b.insert_element(vector, b.extract_element(numbers, INT(i)), INT(lane + i))
        b.store(vector, result)
    return b.load(result)


@_routine(_ROWS, FLOATS, _LISTED)
def scatter(b: Any, table: Any, numbers: Any, nodes: Any) -> None:
    """`rows[nodes[i]] += numbers[i]`."""
    (rows,), (listed,) = _fields(b, Rows, table), _fields(b, Listed, nodes)
    for heads, span in _each_span(b, listed, rows):
        with _each_place(b, listed) as (place, node):
            own = b.gep(numbers, [b.mul(place, place.type(lanes_for(heads)))])
            for head in range(0, heads, span):
                source = _spanning(b, b.gep(own, [INT(head)]), span)
                target = _spanning(b, _head(b, rows, head, node), span)
                b.store(b.fadd(b.load(target, align=4), b.load(source, align=4)), target, align=4)


def _each_span(b: Any, listed: Any, rows: Any) -> Iterator[tuple[int, int]]:
    """As `_each_group`, with how many heads' numbers lie side by side in `rows`."""
    adjacent = b.icmp_signed("==", rows.head, rows.head.type(1))
    for heads in _each_group(b, listed):
        with b.if_else(adjacent) as branches:
            for branch, span in zip(branches, (heads, 1), strict=True):
                with branch:
                    yield heads, span


def _spanning(b: Any, pointer: Any, span: int) -> Any:
    return b.bitcast(pointer, ir.VectorType(FLOAT, span).as_pointer())


def _for_each_head(combine: Callable[..., Any]) -> Any:
    """The instruction that gives each lane the combination of all the lanes of its head."""

    @instruction(VECTOR, VECTOR, types.int64)
    def across(b: Any, x: Any, heads: Any) -> Any:
        for span in (2**power for power in range(WIDTH.bit_length() - 1)):
            joined = combine(b, x, emit_shuffle(b, x, x, [lane ^ span for lane in range(WIDTH)]))
            apart = b.icmp_signed(">", heads, heads.type(span))
            x = joined if span >= GROUPS[-1] else b.select(apart, x, joined)
        return x

    return across


head_totals = _for_each_head(lambda b, x, y: b.fadd(x, y))
head_peaks = _for_each_head(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
