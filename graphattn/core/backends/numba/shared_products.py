"""`products` where the lanes share their sensors: matrix products, a patch at a time in registers.

A row is at least one vector long; where it is not a whole number, its last vector overlaps the one
before. Each patch prefetches a few of the upcoming rows, since a CPU drops prefetches that come in
bursts.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from graphattn.core.backends.numba.blocks import DEPTH, Block, Rows, copy_square, rest, row_at
from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.products import ROWS, Frame
from graphattn.core.backends.numba.simd import (
    LINE,
    MATRIX,
    WIDTH,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_without_first,
    emit_zeroed_sums,
    inlined,
    instruction,
)

_INDEX = types.int64
_WIDEST = 2 if WIDTH == 8 else 4  # AVX2 has 16 registers; AVX-512 and NEON have 32
_TABLE, _UPCOMING = range(2)


def _row(b: Any, rows: Any, field: int, index: Any) -> Any:
    return row_at(b, b.extract_value(rows, field), index)


def _has_upcoming(b: Any, rows: Any) -> Any:
    return b.icmp_unsigned("!=", b.extract_value(rows, _TABLE), b.extract_value(rows, _UPCOMING))


def _six_rows(b: Any, first: Any, stop: Any) -> list[Any]:
    """The rows of a patch. Those that hang over the end repeat the last."""
    last = b.sub(stop, stop.type(1))
    rows = [b.add(first, first.type(i)) for i in range(6)]
    return [b.select(b.icmp_signed("<", row, last), row, last) for row in rows]


def _sums(
    b: Any, depth: Any, vectors: int, lefts: Callable[[Any], Any], rights: Callable[[Any], Any]
) -> list[list[Any]]:
    """`Σ lefts(d)[i] · rights(d)[j]` over `d < depth`, for six places of floats and `vectors`."""
    sums = [emit_zeroed_sums(b, vectors) for _ in range(6)]
    with cgutils.for_range(b, depth) as loop:
        loaded = rights(loop.index)
        for place, line in zip(lefts(loop.index), sums, strict=True):
            factor = emit_splat(b, b.load(place))
            for slot, vector in zip(line, loaded, strict=True):
                b.store(emit_fma(b, factor, vector, b.load(slot)), slot)
    return [[b.load(slot) for slot in line] for line in sums]


def _place(b: Any, sensor: Any) -> Any:
    return b.mul(sensor, sensor.type(WIDTH))


def _pair_patch(vectors: int) -> Any:
    """Six sensors from `row` on, by `vectors` strips from `lane` on. `x` is transposed."""

    @instruction(types.none, _INDEX, _INDEX, MATRIX, MATRIX, ROWS, _INDEX, _INDEX, types.float32)
    def patch(
        b: Any, row: Any, stop: Any, block: Any, x: Any, y: Any, lane: Any, dim: Any, scale: Any
    ) -> None:
        own = _six_rows(b, row, stop)
        sensors = [_row(b, y, _TABLE, i) for i in own]
        strips = [row_at(b, x, lane, j * WIDTH) for j in range(vectors)]
        with b.if_then(b.and_(b.icmp_signed("==", lane, lane.type(0)), _has_upcoming(b, y))):
            upcoming = [_row(b, y, _UPCOMING, i) for i in own]
            with cgutils.for_range_slice(b, dim.type(0), dim, dim.type(LINE)) as (column, _):
                for sensor in upcoming:
                    emit_prefetch(b, sensor, column)
        sums = _sums(
            b,
            dim,
            vectors,
            lambda d: [b.gep(sensor, [d]) for sensor in sensors],
            lambda d: [emit_load(b, strip, _place(b, d)) for strip in strips],
        )
        for j in range(vectors):
            target = row_at(b, block, lane, j * WIDTH)
            for i, line in zip(own, sums, strict=True):
                emit_store(b, target, _place(b, i), b.fmul(line[j], emit_splat(b, scale)))

    return patch


def _sum_patch(vectors: int, scattering: bool) -> Any:
    """Six rows of `out` by `vectors` vectors, from the rows `start` to `start + depth` of `source`.

    It sets `out` in the first round of a `mix`, and otherwise adds, except in `overlap` lanes.
    """

    @instruction(types.none, _INDEX, _INDEX, MATRIX, ROWS, ROWS, *[_INDEX] * 4, types.float32)
    def patch(b: Any, row: Any, stop: Any, block: Any, out: Any, source: Any, *others: Any) -> None:
        column, overlap, start, depth, scale = others
        own, factor = _six_rows(b, row, stop), emit_splat(b, scale)
        columns = [b.add(column, column.type(j * WIDTH)) for j in range(vectors)]
        lanes = [] if scattering else [row_at(b, block, i) for i in own]

        def weights(d: Any) -> list[Any]:
            if scattering:
                return [b.gep(row_at(b, block, d), [_place(b, i)]) for i in own]
            return [b.gep(lane, [_place(b, b.add(start, d))]) for lane in lanes]

        def warm(rows: Any, index: Any) -> None:
            with b.if_then(_has_upcoming(b, rows)):
                for j in columns[:: LINE // WIDTH]:
                    emit_prefetch(b, _row(b, rows, _UPCOMING, index), j)

        def features(d: Any) -> list[Any]:
            if not scattering:
                warm(source, b.add(start, d))
            return [emit_load(b, _row(b, source, _TABLE, b.add(start, d)), j) for j in columns]

        def write(adding: bool) -> None:
            for i, line in enumerate(sums):
                with b.if_then(b.icmp_signed("<", b.add(row, row.type(i)), stop)):
                    warm(out, own[i])
                    target = _row(b, out, _TABLE, own[i])
                    for j, value in zip(columns, line, strict=True):
                        if adding:
                            new = emit_without_first(b, overlap, value) if vectors == 1 else value
                            value = emit_fma(b, new, factor, emit_load(b, target, j))
                        emit_store(b, target, j, value if adding else b.fmul(value, factor))

        if scattering:
            turn, turns = (b.udiv(x, x.type(6)) for x in (row, b.add(stop, stop.type(5))))
            with cgutils.for_range_slice(b, turn, depth, turns) as (d, _):
                warm(source, d)
        sums = _sums(b, depth, vectors, weights, features)
        adds = b.icmp_signed(">", start, start.type(-1 if scattering else 0))
        with b.if_else(adds) as cases:
            for case, adding in zip(cases, (True, False), strict=True):
                with case:
                    write(adding)

    return patch


def _across_columns(scattering: bool) -> Callable[..., None]:
    widest, double, single = (_sum_patch(count, scattering) for count in (_WIDEST, 2, 1))

    @inlined
    def six_rows(
        row: int,
        stop: int,
        block: Block,
        out: Rows,
        source: Rows,
        dim: int,
        span: Any,
        scale: float,
    ) -> None:
        start, depth = span
        column = 0
        while column + _WIDEST * WIDTH <= dim:
            widest(row, stop, block, out, source, column, 0, start, depth, scale)
            column += _WIDEST * WIDTH
        if _WIDEST > 2 and column + 2 * WIDTH <= dim:
            double(row, stop, block, out, source, column, 0, start, depth, scale)
            column += 2 * WIDTH
        while column < dim:
            begin = min(column, dim - WIDTH)
            single(row, stop, block, out, source, begin, column - begin, start, depth, scale)
            column += WIDTH

    return six_rows


_pair_widest, _pair_double, _pair_single = map(_pair_patch, (_WIDEST, 2, 1))
_mix_rows, _scatter_rows = _across_columns(scattering=False), _across_columns(scattering=True)


def pair(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    for lane in range(0, f.lanes, WIDTH):
        for column in range(0, dim, WIDTH):
            copy_square(f.spare[lane], rest(x.table, lane), min(column, dim - WIDTH))
    for row in range(0, f.sensors, 6):
        lane = 0
        while lane + (_WIDEST - 1) * WIDTH < f.lanes:
            _pair_widest(row, f.sensors, block, f.spare, y, lane, dim, scale)
            lane += _WIDEST * WIDTH
        if _WIDEST > 2 and lane + WIDTH < f.lanes:
            _pair_double(row, f.sensors, block, f.spare, y, lane, dim, scale)
            lane += 2 * WIDTH
        if lane < f.lanes:
            _pair_single(row, f.sensors, block, f.spare, y, lane, dim, scale)


def mix(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    for start in range(0, f.sensors, DEPTH):
        span = start, min(DEPTH, f.sensors - start)
        for row in range(0, f.lanes, 6):
            # Prefetching twice makes up for what is dropped; more often evicts the rows in use.
            source = y if row < 12 else Rows(y.table, y.table)
            _mix_rows(row, f.lanes, block, x, source, dim, span, scale)


def scatter(f: Frame, block: Block, x: Rows, y: Rows, dim: int, scale: float) -> None:
    for row in range(0, f.sensors, 6):
        _scatter_rows(row, f.sensors, block, y, x, dim, (0, f.lanes), scale)
