"""Matrix products and transposes that work in registers.

A matrix is a table of pointers to its rows, so gathered rows of a tensor need no copy. A row is at
least one vector long; where it is not a whole number, the last vector overlaps the one before.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from graphattn.backends.numba.private import cgutils
from graphattn.backends.numba.simd import (
    FLOAT,
    FLOATS,
    LANES,
    VECTOR,
    WIDTH,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    inlined,
    instruction,
    load,
    splat,
    step,
    store,
)

Matrix = Any
MATRIX = types.CPointer(FLOATS)

_INDEX = types.int64
_WIDEST_BLOCK = 2 if WIDTH == 8 else 4  # AVX2 has 16 registers; AVX-512 and NEON have 32


def _plus(b: Any, index: Any, constant: int) -> Any:
    return b.add(index, index.type(constant))


def _row(b: Any, matrix: Any, index: Any) -> Any:
    return b.load(b.gep(matrix, [index]))


def _zeroed_sums(b: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(b, ir.Constant(LANES, None)) for _ in range(count)]


def _without_first(b: Any, lanes: Any, value: Any) -> Any:
    """`value` with zeros in its first `lanes` lanes."""
    count = emit_splat(b, b.sitofp(lanes, FLOAT))
    kept = b.fcmp_ordered(">=", ir.Constant(LANES, list(map(float, range(WIDTH)))), count)
    return b.select(kept, value, ir.Constant(LANES, None))


def _block(rows: int, vectors: int, transposed: bool) -> Any:
    """The instruction for one block of a product, which it sums in `rows × vectors` registers.

    A product with a transposed `x` adds to `out`, except in the `overlap` lanes that are done.
    """

    @instruction(types.none, MATRIX, MATRIX, MATRIX, _INDEX, _INDEX, _INDEX, _INDEX)
    def block(
        b: Any, out: Any, x: Any, y: Any, row: Any, column: Any, depth: Any, overlap: Any
    ) -> None:
        own = [_plus(b, row, i) for i in range(rows)]
        columns = [_plus(b, column, j * WIDTH) for j in range(vectors)]
        sums = [_zeroed_sums(b, vectors) for _ in own]
        x_rows = None if transposed else [_row(b, x, i) for i in own]
        with cgutils.for_range(b, depth) as loop:
            y_row = _row(b, y, loop.index)
            right = [emit_load(b, y_row, j) for j in columns]
            for i, line in enumerate(sums):
                if x_rows is None:
                    place = b.gep(_row(b, x, loop.index), [own[i]])
                else:
                    place = b.gep(x_rows[i], [loop.index])
                left = emit_splat(b, b.load(place))
                for slot, value in zip(line, right, strict=True):
                    b.store(emit_fma(b, left, value, b.load(slot)), slot)
        for i, line in zip(own, sums, strict=True):
            target = _row(b, out, i)
            for j, slot in zip(columns, line, strict=True):
                value = b.load(slot)
                if transposed:
                    value = _without_first(b, overlap, value) if vectors == 1 else value
                    value = b.fadd(value, emit_load(b, target, j))
                emit_store(b, target, j, value)

    return block


def _panel(vectors: int, transposed: bool) -> Callable[..., None]:
    """The step that computes `vectors` vectors of every row of a product."""
    six, four, one = (_block(rows, vectors, transposed) for rows in (6, 4, 1))

    @inlined
    def panel(
        out: Matrix, x: Matrix, y: Matrix, rows: int, column: int, depth: int, overlap: int
    ) -> None:
        row = 0
        while row < rows:
            left = rows - row
            if left >= 6 and left != 8:
                six(out, x, y, row, column, depth, overlap)
                row += 6
            elif left >= 4:
                four(out, x, y, row, column, depth, overlap)
                row += 4
            else:
                one(out, x, y, row, column, depth, overlap)
                row += 1

    return panel


def _product(transposed: bool) -> Callable[[Matrix, Matrix, Matrix, int, int, int], None]:
    single, double = _panel(1, transposed), _panel(2, transposed)
    widest = double if _WIDEST_BLOCK == 2 else _panel(_WIDEST_BLOCK, transposed)

    @step
    def product(out: Matrix, x: Matrix, y: Matrix, rows: int, depth: int, columns: int) -> None:
        column = 0
        while column + _WIDEST_BLOCK * WIDTH <= columns:
            widest(out, x, y, rows, column, depth, 0)
            column += _WIDEST_BLOCK * WIDTH
        if column + 2 * WIDTH <= columns:
            double(out, x, y, rows, column, depth, 0)
            column += 2 * WIDTH
        while column < columns:
            start = min(column, columns - WIDTH)
            single(out, x, y, rows, start, depth, column - start)
            column += WIDTH

    return product


multiply = _product(transposed=False)
"""`multiply(out, x, y, rows, depth, columns)` sets `out = x·y`, for `x` of `rows × depth`."""
add_transposed_product = _product(transposed=True)
"""The same arguments for `out += xᵀ·y`, with `x` of `depth × rows`."""


def _exchange(b: Any, first: Any, second: Any, span: int) -> tuple[Any, Any]:
    """Swap every other run of `span` lanes: a transpose of 2×2 blocks."""
    low = [WIDTH + lane - span if lane & span else lane for lane in range(WIDTH)]
    high = [WIDTH + lane if lane & span else lane + span for lane in range(WIDTH)]
    return emit_shuffle(b, first, second, low), emit_shuffle(b, first, second, high)


_SPANS = [2**power for power in range(WIDTH.bit_length() - 1)]


@instruction(types.none, MATRIX, _INDEX, _INDEX, MATRIX, _INDEX, _INDEX)
def _transpose_square(
    b: Any, out: Any, out_row: Any, out_column: Any, x: Any, row: Any, column: Any
) -> None:
    lines = [emit_load(b, _row(b, x, _plus(b, row, i)), column) for i in range(WIDTH)]
    for span in _SPANS:
        for i in (i for i in range(WIDTH) if not i & span):
            lines[i], lines[i + span] = _exchange(b, lines[i], lines[i + span], span)
    for i, line in enumerate(lines):
        emit_store(b, _row(b, out, _plus(b, out_row, i)), out_column, line)


@step
def transpose(out: Matrix, x: Matrix, rows: int, start: int, stop: int) -> None:
    """`out = x[:rows, start:stop]ᵀ`, in squares of `WIDTH`; less than one square becomes one."""
    last = max(stop - WIDTH, start)
    for row in range(0, rows, WIDTH):
        for column in range(start, stop, WIDTH):
            _transpose_square(out, min(column, last) - start, row, x, row, min(column, last))


@instruction(VECTOR, MATRIX, MATRIX, _INDEX, _INDEX)
def pair_dots(b: Any, x: Any, y: Any, row: Any, length: Any) -> Any:
    """In each lane `i`, the dot product of `x[i]` and `y[row + i]`."""
    sums = _zeroed_sums(b, WIDTH)
    with cgutils.for_range_slice(b, length.type(0), length, length.type(WIDTH)) as (next_, _):
        last = _plus(b, length, -WIDTH)
        column = b.select(b.icmp_signed("<", next_, last), next_, last)
        for i, slot in enumerate(sums):
            left = emit_load(b, _row(b, x, row.type(i)), column)
            left = _without_first(b, b.sub(next_, column), left)
            right = emit_load(b, _row(b, y, _plus(b, row, i)), column)
            b.store(emit_fma(b, left, right, b.load(slot)), slot)
    lines = [b.load(slot) for slot in sums]
    for span in _SPANS:
        pairs = zip(lines[::2], lines[1::2], strict=True)
        lines = [b.fadd(*_exchange(b, first, second, span)) for first, second in pairs]
    return lines[0]


@instruction(types.none, MATRIX, FLOATS, MATRIX, _INDEX, _INDEX)
def mix_lanes(b: Any, out: Any, weights: Any, x: Any, rows: Any, column: Any) -> None:
    """One vector of `out[i] = Σ weights[j]·x[j]`, over the `j < rows` with `j % WIDTH == i`."""
    sums = _zeroed_sums(b, WIDTH)
    with cgutils.for_range_slice(b, rows.type(0), rows, rows.type(WIDTH)) as (row, _):
        for i, slot in enumerate(sums):
            weight = emit_splat(b, b.load(b.gep(weights, [_plus(b, row, i)])))
            value = emit_load(b, _row(b, x, _plus(b, row, i)), column)
            b.store(emit_fma(b, weight, value, b.load(slot)), slot)
    for i, slot in enumerate(sums):
        emit_store(b, _row(b, out, rows.type(i)), column, b.load(slot))


@step
def copy(out: Matrix, x: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        target, source = out[row], x[row]
        for column in range(0, columns, WIDTH):
            start = min(column, columns - WIDTH)
            store(target, start, load(source, start))


@step
def fill(row: Any, length: int, value: float) -> None:
    for column in range(0, length, WIDTH):
        store(row, min(column, length - WIDTH), splat(value))
