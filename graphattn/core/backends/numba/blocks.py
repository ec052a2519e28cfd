"""How the tile and Top-k kernels hold numbers on pairs of nodes.

A *strip* has a vector for each sensor and a lane for each of `WIDTH` update nodes, so that a
softmax runs down it and nothing crosses lanes. A *block* is several strips, held as a table that
points at the first number of each lane. A *matrix* is a table of pointers to rows, so that gathered
rows of a tensor need no copy.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from graphattn.core.backends.numba.job import Scratch, matrix_of
from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.simd import (
    FLOATS,
    INT,
    MATRIX,
    WIDTH,
    Floats,
    Matrix,
    advance,
    emit_load,
    emit_loads,
    emit_store,
    emit_transpose,
    instruction,
    splat,
    step,
    store,
)

Block = Any
Strip = Floats

LANES_OF_A_BLOCK = 64
DEPTH = 96
"""So many sensors' rows stay in the first cache together."""


class Rows(NamedTuple):
    table: Matrix
    upcoming: Matrix
    """The rows that a later block will have in their place, to prefetch; or `table` again."""


@step
def block_of(scratch: Scratch, task: int) -> Block:
    """The task's own block, in the room of a matrix of `lanes × sensors`."""
    table = matrix_of(scratch, task)
    for lane in range(scratch.rows):
        table[lane] = advance(table[lane - lane % WIDTH], lane % WIDTH)
    return table


@instruction(MATRIX, MATRIX, types.int64)
def rest(b: Any, table: Any, first: Any) -> Any:
    """A block from its lane `first` on, or a matrix from that row."""
    return b.gep(table, [first])


POINTERS = 8
"""So many fill a cache line."""
_LINE = ir.VectorType(ir.IntType(64), POINTERS)


@instruction(
    types.none, MATRIX, types.CPointer(types.int64), types.int64, FLOATS, types.int64, FLOATS
)
def point_at(
    b: Any, table: Any, nodes: Any, count: Any, first: Any, stride: Any, absent: Any
) -> None:
    """`table[i] = first + stride·nodes[i]`, or `absent` if negative, in whole cache lines."""

    def everywhere(value: Any) -> Any:
        one = b.insert_element(ir.Constant(_LINE, ir.Undefined), value, INT(0))
        return b.shuffle_vector(one, one, ir.Constant(ir.VectorType(INT, POINTERS), None))

    def line(pointer: Any, index: Any) -> Any:
        return b.bitcast(b.gep(pointer, [index]), _LINE.as_pointer())

    first, absent = (everywhere(b.ptrtoint(x, count.type)) for x in (first, absent))
    stride = everywhere(b.mul(stride, stride.type(4)))
    with cgutils.for_range_slice(b, count.type(0), count, count.type(POINTERS)) as (index, _):
        own = b.load(line(nodes, index), align=8)
        missing = b.icmp_signed("<", own, ir.Constant(_LINE, None))
        own = b.zext(b.trunc(own, ir.VectorType(INT, POINTERS)), _LINE)
        rows = b.select(missing, absent, b.add(first, b.mul(own, stride)))
        b.store(rows, line(table, index), align=8)


@step
def fill(strip: Strip, sensors: int, value: float) -> None:
    for sensor in range(sensors):
        store(strip, sensor * WIDTH, splat(value))


def row_at(b: Any, table: Any, index: Any, offset: int = 0) -> Any:
    return b.load(b.gep(table, [b.add(index, index.type(offset))]))


def _square_of_rows(b: Any, rows: Any, column: Any) -> list[Any]:
    return [emit_load(b, row_at(b, rows, column.type(i)), column) for i in range(WIDTH)]


def _places(b: Any, sensor: Any) -> list[Any]:
    return [b.mul(b.add(sensor, sensor.type(i)), sensor.type(WIDTH)) for i in range(WIDTH)]


@instruction(types.none, FLOATS, MATRIX, types.int64)
def copy_square(b: Any, strip: Any, rows: Any, first: Any) -> None:
    """Set lane `i` of `WIDTH` sensors from `first` on to those columns of `rows[i]`."""
    lines = emit_transpose(b, _square_of_rows(b, rows, first))
    for place, line in zip(_places(b, first), lines, strict=True):
        emit_store(b, strip, place, line)


@instruction(types.none, FLOATS, MATRIX, types.int64, types.int64)
def add_square(b: Any, strip: Any, rows: Any, first: Any, stop: Any) -> None:
    """`copy_square`, adding to the first `WIDTH` sensors of `strip`. The rows end at `stop`."""
    starts = [b.gep(row_at(b, rows, first.type(i)), [first]) for i in range(WIDTH)]
    lines = emit_transpose(b, emit_loads(b, starts, b.sub(stop, first)))
    for place, line in zip(_places(b, first.type(0)), lines, strict=True):
        emit_store(b, strip, place, b.fadd(emit_load(b, strip, place), line))


@instruction(types.none, FLOATS, MATRIX, types.int64)
def add_square_backward(b: Any, strip: Any, rows: Any, first: Any) -> None:
    """Add the other way, from the strip to the rows."""
    places = _places(b, first.type(0))
    lines = emit_transpose(b, [emit_load(b, strip, place) for place in places])
    for i, line in enumerate(lines):
        row = row_at(b, rows, first.type(i))
        emit_store(b, row, first, b.fadd(emit_load(b, row, first), line))


@instruction(types.none, FLOATS, FLOATS)
def _transpose_square(b: Any, out: Any, square: Any) -> None:
    places = _places(b, ir.IntType(64)(0))
    lines = emit_transpose(b, [emit_load(b, square, place) for place in places])
    for place, line in zip(places, lines, strict=True):
        emit_store(b, out, place, line)


@step
def mirrored(out: Strip, block: Block, lane: int, nodes: int) -> Strip:
    """The strip at `lane` of the transpose of a square block."""
    for first in range(0, nodes, WIDTH):
        _transpose_square(advance(out, first * WIDTH), advance(block[first], lane * WIDTH))
    return out
