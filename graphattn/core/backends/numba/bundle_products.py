"""`products` where each lane has sensors of its own, as in neighbourhood attention and k-NN.

A tile that updates one cell cannot fill a vector, so a *bundle* of `WIDTH` tiles shares a strip.
Their sensors' rows are listed as the strip is: every lane's first, then every lane's second.
"""

from typing import Any

from numba import types

from graphattn.core.backends.numba.blocks import Block, Rows, row_at
from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.products import Frame
from graphattn.core.backends.numba.simd import (
    FLOATS,
    LINE,
    MATRIX,
    VECTOR,
    WIDTH,
    Floats,
    Vector,
    counting_from,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    emit_totals,
    emit_zeroed_sums,
    fma,
    inlined,
    instruction,
    load,
    prefetch,
    store,
    where,
)


@inlined
def _vector_of(row: Floats, column: int, dim: int) -> Vector:
    """A row's last vector may overlap the one before; the lanes that they share are zeros."""
    start = min(column, dim - WIDTH)
    return where(counting_from(start) < column, 0, load(row, start))


@instruction(VECTOR, FLOATS, MATRIX, types.int64, types.int64)
def _dots(b: Any, x: Any, y: Any, place: Any, dim: Any) -> Any:
    """In each lane `i`, that lane's row of `x`, which `pair` packed, times `y[place + i]`."""
    sums, last = emit_zeroed_sums(b, WIDTH), b.sub(dim, dim.type(WIDTH))
    rows = [row_at(b, y, place, i) for i in range(WIDTH)]
    with cgutils.for_range_slice(b, dim.type(0), dim, dim.type(WIDTH)) as (column, _):
        start = b.select(b.icmp_signed("<", column, last), column, last)
        square = b.gep(x, [b.mul(column, dim.type(WIDTH))])
        for i, (row, slot) in enumerate(zip(rows, sums, strict=True)):
            own = emit_load(b, square, dim.type(i * WIDTH))
            b.store(emit_fma(b, own, emit_load(b, row, start), b.load(slot)), slot)
    return emit_totals(b, [b.load(slot) for slot in sums])


def _mix_patch(vectors: int) -> Any:
    """`vectors` vectors of the rows of as many lanes as keep eight sums going."""
    count = min(8 // vectors, WIDTH)

    @instruction(types.none, MATRIX, FLOATS, MATRIX, types.int64, types.int64, types.float32)
    def patch(b: Any, out: Any, strip: Any, y: Any, length: Any, column: Any, scale: Any) -> None:
        columns = [b.add(column, column.type(j * WIDTH)) for j in range(vectors)]
        with cgutils.for_range_slice(b, *map(length.type, (0, WIDTH, count))) as (lane, _):
            sums = [emit_zeroed_sums(b, vectors) for _ in range(count)]
            with cgutils.for_range_slice(b, lane, length, length.type(WIDTH)) as (place, _):
                for i, line in enumerate(sums):
                    weight = emit_splat(b, b.load(b.gep(strip, [b.add(place, place.type(i))])))
                    for j, slot in zip(columns, line, strict=True):
                        value = emit_load(b, row_at(b, y, place, i), j)
                        b.store(emit_fma(b, weight, value, b.load(slot)), slot)
            for i, line in enumerate(sums):
                for j, slot in zip(columns, line, strict=True):
                    value = b.fmul(b.load(slot), emit_splat(b, scale))
                    emit_store(b, row_at(b, out, lane, i), j, value)

    return patch


_mix_four, _mix_one = _mix_patch(4), _mix_patch(1)


@instruction(types.none, MATRIX, FLOATS, FLOATS, *[types.int64] * 3, types.float32)
def _scatter_four(
    b: Any, y: Any, strip: Any, row: Any, lane: Any, length: Any, column: Any, scale: Any
) -> None:
    """Add four vectors of one lane's `row`, weighted, to the rows of its sensors."""
    columns = [b.add(column, column.type(j * WIDTH)) for j in range(4)]
    own = [b.fmul(emit_load(b, row, j), emit_splat(b, scale)) for j in columns]
    with cgutils.for_range_slice(b, lane, length, length.type(WIDTH)) as (place, _):
        target, weight = row_at(b, y, place), emit_splat(b, b.load(b.gep(strip, [place])))
        for j, value in zip(columns, own, strict=True):
            emit_store(b, target, j, emit_fma(b, value, weight, emit_load(b, target, j)))


@inlined
def _warm(rows: Rows, first: int, dim: int) -> None:
    """Prefetch `WIDTH` rows. Of a pattern's sensors, the last are those that are new."""
    for column in range(0, dim, LINE):
        for lane in range(WIDTH):
            prefetch(rows.upcoming[first + lane], column)


def pair(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    strip, packed = block[0], f.spare[0]
    for column in range(0, dim, WIDTH):
        for lane in range(WIDTH):
            store(packed, (column + lane) * WIDTH, _vector_of(x.table[lane], column, dim))
    _warm(y, (f.sensors - 1) * WIDTH, dim)
    for place in range(0, f.sensors * WIDTH, WIDTH):
        store(strip, place, _dots(packed, y.table, place, dim) * scale)
    _warm(x, 0, dim)


def mix(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    length, wide = f.sensors * WIDTH, dim - dim % (4 * WIDTH)
    _warm(y, length - WIDTH, dim)
    for column in range(0, wide, 4 * WIDTH):
        _mix_four(x.table, block[0], y.table, length, column, scale)
    for column in range(wide, dim, WIDTH):
        _mix_one(x.table, block[0], y.table, length, min(column, dim - WIDTH), scale)
    _warm(x, 0, dim)


def scatter(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    strip, length, wide = block[0], f.sensors * WIDTH, dim - dim % (4 * WIDTH)
    _warm(y, length - WIDTH, dim)
    for lane in range(WIDTH):
        for column in range(0, wide, 4 * WIDTH):
            _scatter_four(y.table, strip, x.table[lane], lane, length, column, scale)
        for column in range(wide, dim, WIDTH):
            start, own = min(column, dim - WIDTH), _vector_of(x.table[lane], column, dim) * scale
            for place in range(lane, length, WIDTH):
                row = y.table[place]
                store(row, start, fma(own, strip[place], load(row, start)))
