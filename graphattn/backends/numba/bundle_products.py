"""`products` where each lane has sensors of its own, as in neighbourhood attention and k-NN.

A tile that updates one cell cannot fill a vector, so a *bundle* of `WIDTH` tiles shares a strip.
Their sensors' rows are listed as the strip is: every lane's first, then every lane's second.
"""

from typing import Any

from numba import types

from graphattn.backends.numba.blocks import Block, Rows, row_at
from graphattn.backends.numba.private import cgutils
from graphattn.backends.numba.products import Frame
from graphattn.backends.numba.simd import (
    FLOATS,
    MATRIX,
    VECTOR,
    WIDTH,
    counting_from,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    emit_totals,
    emit_without_first,
    emit_zeroed_sums,
    fma,
    instruction,
    load,
    store,
    where,
)


@instruction(VECTOR, MATRIX, MATRIX, types.int64, types.int64)
def _dots(b: Any, x: Any, y: Any, row: Any, dim: Any) -> Any:
    """In each lane `i`, the dot product of `x[i]` and `y[row + i]`."""
    sums = emit_zeroed_sums(b, WIDTH)
    last = b.sub(dim, dim.type(WIDTH))

    def add(column: Any, overlap: Any = None) -> None:
        for i, slot in enumerate(sums):
            left = emit_load(b, row_at(b, x, row.type(i)), column)
            left = left if overlap is None else emit_without_first(b, overlap, left)
            right = emit_load(b, row_at(b, y, row, i), column)
            b.store(emit_fma(b, left, right, b.load(slot)), slot)

    with cgutils.for_range(b, b.udiv(dim, dim.type(WIDTH))) as loop:
        add(b.mul(loop.index, dim.type(WIDTH)))
    left_over = b.urem(dim, dim.type(WIDTH))
    with b.if_then(cgutils.is_not_null(b, left_over)):
        add(last, b.sub(dim.type(WIDTH), left_over))
    return emit_totals(b, [b.load(slot) for slot in sums])


@instruction(types.none, MATRIX, FLOATS, MATRIX, types.int64, types.int64, types.float32)
def _mix_column(b: Any, out: Any, strip: Any, y: Any, length: Any, column: Any, scale: Any) -> None:
    """One vector of every lane's row."""
    sums = emit_zeroed_sums(b, WIDTH)
    with cgutils.for_range_slice(b, length.type(0), length, length.type(WIDTH)) as (row, _):
        for i, slot in enumerate(sums):
            weight = emit_splat(b, b.load(b.gep(strip, [b.add(row, row.type(i))])))
            value = emit_load(b, row_at(b, y, row, i), column)
            b.store(emit_fma(b, weight, value, b.load(slot)), slot)
    for i, slot in enumerate(sums):
        value = b.fmul(b.load(slot), emit_splat(b, scale))
        emit_store(b, row_at(b, out, length.type(i)), column, value)


def pair(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    strip = block[0]
    for place in range(0, f.sensors * WIDTH, WIDTH):
        store(strip, place, _dots(x.table, y.table, place, dim) * scale)


def mix(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    for column in range(0, dim, WIDTH):
        _mix_column(x.table, block[0], y.table, f.sensors * WIDTH, min(column, dim - WIDTH), scale)


def scatter(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    strip = block[0]
    for lane in range(WIDTH):
        for column in range(0, dim, WIDTH):
            start = min(column, dim - WIDTH)
            own = where(counting_from(start) < column, 0, load(x.table[lane], start) * scale)
            for place in range(lane, f.sensors * WIDTH, WIDTH):
                row = y.table[place]
                store(row, start, fma(own, strip[place], load(row, start)))
