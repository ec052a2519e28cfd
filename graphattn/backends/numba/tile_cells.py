"""Walking over the tiles: which is next, which rows it reads, and fetching those early."""

import math
from typing import Any, NamedTuple

from graphattn.backends.numba.job import IntsAt, Scratch, Strided, matrix_of, plane
from graphattn.backends.numba.matrix import Matrix, fill
from graphattn.backends.numba.simd import Floats, advance, prefetch, step


class Sizes(NamedTuple):
    batch: int
    heads: int
    nodes: int
    tiles: int
    updates: int
    sensors: int
    lanes: int
    """The sensors, rounded up to whole vectors."""
    key_dim: int
    value_dim: int


class Tables(NamedTuple):
    update: IntsAt
    sensor: IntsAt
    variant: IntsAt
    masked: int
    mask: IntsAt
    """`(batch, nodes)`, 0 for padding; read only if `masked`."""


@step
def share(n: Sizes, task: int, tasks: int) -> tuple[int, int]:
    items = n.batch * n.tiles * n.heads
    return items * task // tasks, items * (task + 1) // tasks


@step
def place_of(n: Sizes, item: int) -> tuple[int, int, int]:
    return item // (n.tiles * n.heads), item // n.heads % n.tiles, item % n.heads


@step
def next_place(n: Sizes, sample: int, tile: int, head: int) -> tuple[int, int, int]:
    if head + 1 < n.heads:
        return sample, tile, head + 1
    return (sample, tile + 1, 0) if tile + 1 < n.tiles else (sample + 1, 0, 0)


@step
def blank_rows(blank: Scratch, task: int) -> tuple[Floats, Floats]:
    rows = matrix_of(blank, task)
    fill(rows[0], 2 * blank.stride, 0.0)
    return rows[0], rows[1]


@step
def find_cells(nodes: Any, deaf: Floats, tables: Any, n: Sizes, sample: int, tile: int) -> None:
    """List the tile's sensors and then its update cells, with −1 for absent and padded ones."""
    for cell in range(n.sensors):
        nodes[cell] = tables.sensor[tile * n.sensors + cell]
    for cell in range(n.sensors, n.lanes):
        nodes[cell] = -1
    for cell in range(n.updates):
        nodes[n.lanes + cell] = tables.update[tile * n.updates + cell]
    if tables.masked:
        for cell in range(n.lanes + n.updates):
            if nodes[cell] >= 0 and not tables.mask[sample * n.nodes + nodes[cell]]:
                nodes[cell] = -1
    for cell in range(n.lanes):
        deaf[cell] = 0.0 if nodes[cell] >= 0 else -math.inf


@step
def gather(
    rows: Matrix,
    tensor: Strided,
    sample: int,
    head: int,
    nodes: Any,
    start: int,
    count: int,
    absent: Floats,
) -> None:
    first = plane(tensor, sample, head)
    for row in range(count):
        node = nodes[start + row]
        rows[row] = advance(first, node * tensor.node) if node >= 0 else absent


class _Cells(NamedTuple):
    """A run of entries of an index table, for one sample and head."""

    table: Any
    start: int
    stop: int
    sample: int
    head: int


@step
def ahead(tables: Any, n: Sizes, place: tuple[int, int, int]) -> tuple[_Cells, _Cells]:
    """The update and sensor cells to prefetch."""
    sample, tile, head = place
    end = tile + 1 if sample < n.batch else tile
    return (
        _Cells(tables.update, tile * n.updates, end * n.updates, sample, head),
        _Cells(tables.sensor, tile * n.sensors, end * n.sensors, sample, head),
    )


@step
def part(cells: _Cells, start: int, count: int) -> _Cells:
    stop = min(cells.start + start + count, cells.stop)
    return _Cells(cells.table, cells.start + start, stop, cells.sample, cells.head)


@step
def warm(tensor: Strided, cells: _Cells, dim: int) -> None:
    """Prefetch rows for the next tile. Calls are spread out, as only so many can be under way."""
    first = plane(tensor, cells.sample, cells.head)
    for cell in range(cells.start, cells.stop):
        row = max(cells.table[cell], 0) * tensor.node
        for column in range(0, dim, 16):
            prefetch(first, row + column)
