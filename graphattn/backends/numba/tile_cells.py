"""Walking over the tiles: which is next, and which nodes it holds."""

from typing import Any, NamedTuple

from graphattn.backends.numba.attention import Cells, Side
from graphattn.backends.numba.blocks import DEPTH, LANES_OF_A_BLOCK, Block
from graphattn.backends.numba.job import IntsAt, Strided, plane, skip
from graphattn.backends.numba.products import Frame
from graphattn.backends.numba.simd import LINE, WIDTH, prefetch, present, step


class Walk(NamedTuple):
    """The work is a list of *visits*: by sample, then run of heads, then tile or bundle."""

    tasks: int
    batch: int
    heads: int
    together: int
    """How many heads one visit serves."""
    stops: int
    """How many visits each sample and run of heads takes."""
    span: int
    """How many tiles one visit serves: 1, or `WIDTH` for a bundle."""
    tiles: int
    updates: int
    sensors: int
    sensor_nodes: int
    update_table: IntsAt
    sensor_table: IntsAt
    table_batch: int
    table_head: int
    """With `table_batch`, the strides of the sensor table."""
    update_mask: Strided
    sensor_mask: Strided
    """Null, or 0 for padding."""


class Visit(NamedTuple):
    sample: int
    head: int
    tile: int
    """The first of each."""
    nodes: Any
    """The update nodes, a strip of absent ones, and the sensors."""
    ahead: int
    """How far from these the next visit's are listed."""


@step
def share(walk: Walk, task: int) -> tuple[int, int]:
    visits = walk.batch * (walk.heads // walk.together) * walk.stops
    return visits * task // walk.tasks, visits * (task + 1) // walk.tasks


@step
def arrive(lists: Any, walk: Walk, number: int, first: int, last: int) -> Visit:
    """Visit `number`. The nodes are listed one visit early, in the halves of `lists` by turns."""
    for upcoming in range(number + (number > first), number + 2):
        _list_nodes(_visit(lists, walk, upcoming, last), walk)
    return _visit(lists, walk, number, last)


@step
def _visit(lists: Any, walk: Walk, number: int, last: int) -> Visit:
    half, turn = (walk.updates + walk.sensors) * walk.span + WIDTH, number & 1
    run, stop = divmod(min(number, last - 1), walk.stops)
    sample, head = divmod(run * walk.together, walk.heads)
    return Visit(sample, head, stop * walk.span, skip(lists, turn * half), -half if turn else half)


@step
def _list_nodes(visit: Visit, walk: Walk) -> None:
    """Padding is absent, and so is a sensor that only padding hears."""
    updates, sensors = visit.nodes, skip(visit.nodes, walk.updates * walk.span + WIDTH)
    first = visit.sample * walk.table_batch + visit.head * walk.table_head
    for cell in range(walk.updates * walk.span + WIDTH):
        updates[cell] = -1
    for own in range(walk.span):
        tile, hears = visit.tile + own, False
        for cell in range(walk.updates if tile < walk.tiles else 0):
            node = walk.update_table[tile * walk.updates + cell]
            if node >= 0 and _is_real(walk.update_mask, visit.sample, node):
                updates[own + cell], hears = node, True
        for cell in range(walk.sensors):
            node = walk.sensor_table[first + tile * walk.sensors + cell] if hears else -1
            real = 0 <= node < walk.sensor_nodes and _is_real(walk.sensor_mask, visit.sample, node)
            sensors[cell * walk.span + own] = node if real else -1


@step
def cells_of(visit: Visit, walk: Walk, head: int, start: int, spare: Block) -> Cells:
    """The block of the update cells from `start` on."""
    updates, own_ahead, sensors_ahead = walk.updates * walk.span, visit.ahead, visit.ahead
    if walk.span == 1 and walk.sensors > DEPTH:  # the next visit is too far off
        own_ahead, sensors_ahead = 0, DEPTH
    lanes = min(updates - start, LANES_OF_A_BLOCK)
    return Cells(
        visit.sample,
        head,
        Side(skip(visit.nodes, start), lanes + -lanes % WIDTH, own_ahead),
        Side(skip(visit.nodes, updates + WIDTH), walk.sensors * walk.span, sensors_ahead),
        Frame(lanes, walk.sensors, spare),
    )


@step
def _is_real(mask: Strided, sample: int, node: int) -> bool:
    return not present(mask.start) or mask.start[sample * mask.batch + node * mask.node] != 0


@step
def warm(tensor: Strided, dim: int, at: Cells, ahead: int, lane: int) -> None:
    """Prefetch the next visit's update rows for the strip at `lane`."""
    first, nodes = plane(tensor, at.sample, at.head), skip(at.updates.nodes, ahead + lane)
    for column in range(0, dim, LINE):
        for own in range(WIDTH):
            prefetch(first, max(nodes[own], 0) * tensor.node + column)
