"""Arithmetic on the rows of a tensor that a list of nodes names, with no copy of those rows.

Row `n` starts at `rows + n·stride` and holds `dim` floats, a whole number of vectors. Lists are
read a vector's length at a time, so they must name real nodes up to a multiple of `WIDTH`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types

from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.simd import (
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
)

RUN = 4
"""How many rows `add_mixed` and `add_spread` take at once. It divides every vector width."""

_INDEX, _NODES = types.int64, types.CPointer(types.int64)


def _at(b: Any, pointer: Any, first: Any, count: int) -> list[Any]:
    """`pointer[first : first + count]`."""
    return [b.load(b.gep(pointer, [b.add(first, first.type(i))])) for i in range(count)]


def _named(b: Any, rows: Any, stride: Any, nodes: list[Any]) -> list[Any]:
    return [b.gep(rows, [b.mul(node, stride)]) for node in nodes]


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


@instruction(types.none, _NODES, _INDEX, _NODES, _INDEX, _INDEX)
def copy_nodes(b: Any, out: Any, place: Any, nodes: Any, first: Any, stop: Any) -> None:
    """Copy `WIDTH` entries of a list, repeating the first in place of those from `stop` on."""
    entries = ir.VectorType(first.type, WIDTH)

    def repeated(value: Any) -> Any:
        one = b.insert_element(entries(None), value, INT(0))
        return emit_shuffle(b, one, one, [0] * WIDTH)

    source, target = b.gep(nodes, [first]), b.bitcast(b.gep(out, [place]), entries.as_pointer())
    inside = b.icmp_signed("<", entries(list(range(WIDTH))), repeated(b.sub(stop, first)))
    operands = [b.bitcast(source, target.type), INT(8), inside, repeated(b.load(source))]
    signature = ir.FunctionType(entries, [operand.type for operand in operands])
    name = f"llvm.masked.load.v{WIDTH}i64.p0"
    b.store(b.call(cgutils.get_or_insert_function(b.module, signature, name), operands), target, 8)


@instruction(VECTOR, FLOATS, _NODES, _INDEX)
def gather(b: Any, numbers: Any, nodes: Any, first: Any) -> Any:
    """In each lane `i`, `numbers[nodes[first + i]]`."""
    vector = LANES(None)
    for lane, node in enumerate(_at(b, nodes, first, WIDTH)):
        vector = b.insert_element(vector, b.load(b.gep(numbers, [node])), INT(lane))
    return vector


@instruction(VECTOR, FLOATS, FLOATS, _INDEX, _INDEX, _NODES, _INDEX)
def dots(b: Any, x: Any, rows: Any, stride: Any, dim: Any, nodes: Any, first: Any) -> Any:
    """In each lane `i`, the dot product of `x` and the row `nodes[first + i]`."""
    named, sums = _named(b, rows, stride, _at(b, nodes, first, WIDTH)), emit_zeroed_sums(b, WIDTH)
    with _each_vector(b, dim) as column:
        left = emit_load(b, x, column)
        for row, slot in zip(named, sums, strict=True):
            b.store(emit_fma(b, left, emit_load(b, row, column), b.load(slot)), slot)
    return emit_totals(b, [b.load(slot) for slot in sums])


@instruction(types.none, FLOATS, FLOATS, FLOATS, _INDEX, _INDEX, _NODES, _INDEX)
def add_mixed(
    b: Any, x: Any, weights: Any, rows: Any, stride: Any, dim: Any, nodes: Any, first: Any
) -> None:
    """`x += Σ weights[i]·row(nodes[i])`, over `RUN` places `i` from `first`."""
    named = _named(b, rows, stride, _at(b, nodes, first, RUN))
    factors = [emit_splat(b, weight) for weight in _at(b, weights, first, RUN)]
    with _each_vector(b, dim) as column:
        part = b.fmul(factors[0], emit_load(b, named[0], column))
        for factor, row in zip(factors[1:], named[1:], strict=True):
            part = emit_fma(b, factor, emit_load(b, row, column), part)
        emit_store(b, x, column, b.fadd(emit_load(b, x, column), part))


@instruction(types.none, FLOATS, FLOATS, FLOATS, _INDEX, _INDEX, _NODES, _INDEX)
def add_spread(
    b: Any, x: Any, weights: Any, rows: Any, stride: Any, dim: Any, nodes: Any, first: Any
) -> None:
    """`row(nodes[i]) += weights[i]·x`, for `RUN` places `i` from `first`."""
    named = _named(b, rows, stride, _at(b, nodes, first, RUN))
    factors = [emit_splat(b, weight) for weight in _at(b, weights, first, RUN)]
    with _each_vector(b, dim) as column:
        source = emit_load(b, x, column)
        for factor, row in zip(factors, named, strict=True):
            emit_store(b, row, column, emit_fma(b, factor, source, emit_load(b, row, column)))
