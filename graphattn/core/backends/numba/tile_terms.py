"""What a tile adds to its scores: a table of position bias, and values given for its edges."""

from typing import NamedTuple

from graphattn.core.backends.numba.attention import Cells
from graphattn.core.backends.numba.blocks import Block, add_square, add_square_backward, rest
from graphattn.core.backends.numba.job import IntsAt, Strided, plane, skip
from graphattn.core.backends.numba.products import Frame
from graphattn.core.backends.numba.simd import WIDTH, Matrix, advance, step
from graphattn.core.backends.numba.tile_cells import Visit, Walk


class Table(NamedTuple):
    values: Strided
    """Null, or `(heads, variants, update cells, sensor cells)` with rows of whole vectors."""
    variant: IntsAt
    """Each tile's."""
    by_sample: int
    """Whether each sample has a variant of its own instead, as a dense graph does."""


class EdgeValues(NamedTuple):
    """An edge stands at `first[update node] + rank[tile, sensor cell]` among all the edges."""

    values: Strided
    """Null, or `(batch, heads, edges)`: what is read."""
    results: Strided
    """The same for what is written."""
    first: IntsAt
    rank: IntsAt


@step
def table_rows(
    rows: Matrix,
    tensor: Strided,
    own: int,
    table: Table,
    walk: Walk,
    visit: Visit,
    at: Cells,
    start: int,
) -> Matrix:
    """Each lane's row in `tensor[own]`, which is laid out as a head's table."""
    for lane in range(at.updates.listed):
        tile = min(visit.tile + lane, walk.tiles - 1) if walk.span > 1 else visit.tile
        variant = at.sample if table.by_sample else table.variant[tile]
        place = own * tensor.batch + variant * tensor.head + visit.cells[start + lane] * tensor.node
        rows[lane] = advance(tensor.start, place)
    return rows


@step
def add_table(block: Block, rows: Matrix, f: Frame) -> None:
    for lane in range(0, f.lanes, WIDTH):
        for sensor in range(0, f.sensors, WIDTH):
            add_square(block[lane], rest(rows, lane), sensor)


@step
def add_table_backward(block: Block, rows: Matrix, f: Frame) -> None:
    for lane in range(0, f.lanes, WIDTH):
        for sensor in range(0, f.sensors, WIDTH):
            add_square_backward(block[lane], rest(rows, lane), sensor)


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
