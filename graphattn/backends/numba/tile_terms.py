"""What a tile adds to its scores: a table of position bias, and values given for its edges."""

from typing import NamedTuple

from graphattn.backends.numba.attention import Cells
from graphattn.backends.numba.blocks import Block, add_square, add_square_backward, rest
from graphattn.backends.numba.job import IntsAt, Strided, plane, skip
from graphattn.backends.numba.simd import WIDTH, Matrix, advance, step
from graphattn.backends.numba.tile_cells import Walk


class Table(NamedTuple):
    values: Strided
    """Null, or `(heads, variants, update cells, sensor cells)` with rows of whole vectors."""
    gradient: Strided
    """Null, or the same for each task in turn."""
    variant: IntsAt
    """Each tile's."""


class EdgeValues(NamedTuple):
    """An edge stands at `first[update node] + rank[tile, sensor cell]` among all the edges."""

    values: Strided
    """Null, or `(batch, heads, edges)`: what is read."""
    results: Strided
    """The same for what is written."""
    first: IntsAt
    rank: IntsAt


@step
def add_table(
    block: Block, rows: Matrix, table: Table, walk: Walk, at: Cells, tile: int, start: int
) -> None:
    _find_rows(rows, table.values, at.head, table.variant, walk, at.frame.lanes, tile, start)
    for lane in range(0, at.frame.lanes, WIDTH):
        for sensor in range(0, walk.sensors, WIDTH):
            add_square(block[lane], rest(rows, lane), sensor)


@step
def add_table_backward(
    block: Block,
    rows: Matrix,
    table: Table,
    walk: Walk,
    at: Cells,
    tile: int,
    start: int,
    task: int,
) -> None:
    own = task * walk.heads + at.head
    _find_rows(rows, table.gradient, own, table.variant, walk, at.frame.lanes, tile, start)
    for lane in range(0, at.frame.lanes, WIDTH):
        for sensor in range(0, walk.sensors, WIDTH):
            add_square_backward(block[lane], rest(rows, lane), sensor)


@step
def _find_rows(
    rows: Matrix,
    tables: Strided,
    index: int,
    variant: IntsAt,
    walk: Walk,
    lanes: int,
    tile: int,
    start: int,
) -> None:
    """Each lane's row of table number `index`. Spare lanes, which hold zeros, repeat the last."""
    first, bundled = advance(tables.start, index * tables.batch), walk.span > 1
    for lane in range(lanes + -lanes % WIDTH):
        own_tile = min(tile + lane, walk.tiles - 1) if bundled else tile
        cell = min(start + lane, walk.updates - 1)
        rows[lane] = advance(first, variant[own_tile] * tables.head + cell * tables.node)


@step
def add_edges(block: Block, edges: EdgeValues, walk: Walk, at: Cells, tile: int) -> None:
    values = plane(edges.values, at.sample, at.head)
    for lane in range(at.frame.lanes):
        if at.updates.nodes[lane] >= 0:
            own = lane % walk.span
            line, row = block[lane], advance(values, edges.first[at.updates.nodes[lane]])
            rank = skip(edges.rank, (tile + own) * walk.sensors)
            for cell in range(walk.sensors):
                if at.sensors.nodes[cell * walk.span + own] >= 0:
                    line[cell * WIDTH] += row[rank[cell]]


@step
def write_edges(block: Block, edges: EdgeValues, walk: Walk, at: Cells, tile: int) -> None:
    results = plane(edges.results, at.sample, at.head)
    for lane in range(at.frame.lanes):
        if at.updates.nodes[lane] >= 0:
            own = lane % walk.span
            line, row = block[lane], advance(results, edges.first[at.updates.nodes[lane]])
            rank = skip(edges.rank, (tile + own) * walk.sensors)
            for cell in range(walk.sensors):
                if at.sensors.nodes[cell * walk.span + own] >= 0:
                    row[rank[cell]] = line[cell * WIDTH]


@step
def cut_self_loops(block: Block, walk: Walk, at: Cells) -> None:
    for lane in range(at.frame.lanes):
        line, node, own = block[lane], at.updates.nodes[lane], lane % walk.span
        for cell in range(walk.sensors):
            if at.sensors.nodes[cell * walk.span + own] == node:
                line[cell * WIDTH] = 0
