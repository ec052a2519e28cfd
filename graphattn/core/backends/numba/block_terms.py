"""What a block does to its scores: a mask, a user's function, a table, and values on its edges."""

from typing import Any, NamedTuple

from numba import types

from graphattn.core.backends.numba.attention import Cells
from graphattn.core.backends.numba.block_walk import Visit, Walk, first_entry
from graphattn.core.backends.numba.blocks import Block, add_square, add_square_backward, rest
from graphattn.core.backends.numba.job import INTS, IntsAt, Strided, has_ints, plane, skip
from graphattn.core.backends.numba.launch import caller
from graphattn.core.backends.numba.simd import (
    FLOATS,
    WIDTH,
    Matrix,
    advance,
    bit_set,
    load,
    step,
    store,
    where,
)


class Part(NamedTuple):
    """Where some `Cells` stand in their visit."""

    visit: Visit
    lane: int
    key: int


class Table(NamedTuple):
    table: Strided
    """Null, a pattern's `(variants, heads, query cells, key cells)`, or a mask's
    `(batch, heads, queries, keys)`. A gradient's rows are whole vectors.
    """
    columns: int
    variant: IntsAt
    """Each block's. Null for the second kind of table, whose keys are listed in whole vectors."""


class EdgeValues(NamedTuple):
    """An edge stands at `first[query] + rank[block, key cell]` among all the edges."""

    read: Strided
    """Null, or `(batch, heads, edges)`."""
    written: Strided
    first: IntsAt
    rank: IntsAt
    """Null if the blocks' entries are the edges."""


class ScoreMod(NamedTuple):
    """The addresses of two functions of `scores.writing`, or zeros, and their parameters."""

    forward: int
    backward: int
    parameters: IntsAt


_call = caller(INTS, FLOATS, FLOATS, *[types.int64] * 3, INTS, INTS, types.int64)


@step
def modify(code: int, mod: ScoreMod, block: Block, plain: Block, at: Cells, task: int) -> None:
    for lane in range(0, at.frame.lanes, WIDTH):
        queries, keys, count = skip(at.updates.nodes, lane), at.sensors.nodes, at.frame.sensors
        _call(
            code, mod.parameters, block[lane], plain[lane], count,
            at.sample, at.head, queries, keys, task,
        )  # fmt: skip


@step
def mask(block: Block, at: Cells, part: Part, value: float) -> None:
    """Put `value` on the pairs without a bit."""
    bits, whole = skip(part.visit.bits, part.key), part.visit.sizes[2]
    for cell in range(at.frame.sensors):
        word = bits[cell]
        if word != whole:
            for lane in range(0, at.frame.lanes, WIDTH):
                kept = where(bit_set(word >> lane), load(block[lane], cell * WIDTH), value)
                store(block[lane], cell * WIDTH, kept)


@step
def table_rows(rows: Matrix, t: Table, head: int, walk: Walk, at: Cells, part: Part) -> Matrix:
    """Each lane's row. An absent lane, whose gradient is 0, shares one that its task may write."""
    visit, nodes, last = part.visit, at.updates.nodes, at.frame.lanes - 1
    if not has_ints(t.variant):
        first = plane(t.table, at.sample, head)
        for lane in range(at.updates.listed):
            rows[lane] = advance(first, nodes[lane if nodes[lane] >= 0 else last] * t.table.node)
        return rows
    first = plane(t.table, 0, head)
    for lane in range(at.updates.listed):
        block = min(visit.block + lane, walk.blocks - 1) if walk.span > 1 else visit.block
        cell = visit.cells[part.lane + lane]
        rows[lane] = advance(first, t.variant[block] * t.table.batch + cell * t.table.node)
    return rows


@step
def _column(t: Table, at: Cells, part: Part, cell: int) -> int:
    key = at.sensors.nodes[cell]
    return part.key + cell if has_ints(t.variant) else max(key, ~key)


@step
def add_table(block: Block, rows: Matrix, t: Table, at: Cells, part: Part) -> None:
    for lane in range(0, at.frame.lanes, WIDTH):
        for cell in range(0, at.frame.sensors, WIDTH):
            square = advance(block[lane], cell * WIDTH)
            add_square(square, rest(rows, lane), _column(t, at, part, cell), t.columns)


@step
def add_table_backward(block: Block, rows: Matrix, t: Table, at: Cells, part: Part) -> None:
    for lane in range(0, at.frame.lanes, WIDTH):
        for cell in range(0, at.frame.sensors, WIDTH):
            square = advance(block[lane], cell * WIDTH)
            add_square_backward(square, rest(rows, lane), _column(t, at, part, cell))


@step
def move_edges(block: Block, e: EdgeValues, walk: Walk, at: Cells, part: Part, adds: bool) -> None:
    """Add `e.read` to the block, or else set `e.written` from it."""
    values: Any = plane(e.read if adds else e.written, at.sample, at.head)
    ranked = has_ints(e.rank)
    for lane in range(at.frame.lanes):
        if at.updates.nodes[lane] >= 0:
            own = lane & (walk.span - 1)
            line, row = block[lane], advance(values, e.first[at.updates.nodes[lane]])
            rank = skip(e.rank, first_entry(part.visit, walk, own)[0] + part.key)
            for cell in range(at.frame.sensors):
                if at.sensors.nodes[cell * walk.span + own] >= 0:
                    edge = rank[cell] if ranked else part.key + cell
                    if adds:
                        line[cell * WIDTH] += row[edge]
                    else:
                        row[edge] = line[cell * WIDTH]


@step
def cut_self_loops(block: Block, walk: Walk, at: Cells) -> None:
    for lane in range(at.frame.lanes):
        line, node, own = block[lane], at.updates.nodes[lane], lane & (walk.span - 1)
        for cell in range(at.frame.sensors):
            if at.sensors.nodes[cell * walk.span + own] == node:
                line[cell * WIDTH] = 0
