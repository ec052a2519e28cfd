"""Walking over the tiles: which is next, and which nodes it holds."""

from typing import Any, NamedTuple

from graphattn.core.backends.numba.attention import Cells, Side
from graphattn.core.backends.numba.blocks import DEPTH, LANES_OF_A_BLOCK, POINTERS, Block
from graphattn.core.backends.numba.job import IntsAt, Strided, plane, skip
from graphattn.core.backends.numba.products import Frame
from graphattn.core.backends.numba.simd import LINE, WIDTH, prefetch, present, step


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
    lanes: Any
    """Points at the number of lanes: a tile's real update cells, or `WIDTH` for a bundle."""
    updates: Any
    """Each lane's node, and −1 up to a whole strip."""
    cells: Any
    """Each lane's update cell."""
    sensors: Any
    ahead: int
    """How far from these four the next visit's are."""


def room_for_lists(walk: Walk) -> int:
    """How many integers `arrive` needs, with some for `gather` to read ahead."""
    return 2 * ((2 * walk.updates + walk.sensors) * walk.span + 2 * WIDTH + 1) + DEPTH + POINTERS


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
    length = walk.updates * walk.span + WIDTH
    half, turn = 1 + 2 * length + walk.sensors * walk.span, number & 1
    run, stop = divmod(min(number, last - 1), walk.stops)
    sample, head = divmod(run * walk.together, walk.heads)
    own = skip(lists, turn * half)
    updates, cells, sensors = skip(own, 1), skip(own, 1 + length), skip(own, 1 + 2 * length)
    ahead = -half if turn else half
    return Visit(sample, head, stop * walk.span, own, updates, cells, sensors, ahead)


@step
def _list_nodes(visit: Visit, walk: Walk) -> None:
    """Padding is absent, and so is a sensor that only padding hears."""
    first, lanes = visit.sample * walk.table_batch + visit.head * walk.table_head, 0
    for own in range(walk.span):
        tile = visit.tile + own
        for cell in range(walk.updates if tile < walk.tiles else 0):
            node = walk.update_table[tile * walk.updates + cell]
            visit.updates[lanes], visit.cells[lanes] = node, cell
            lanes += node >= 0 and _is_real(walk.update_mask, visit, node)
        hears = lanes > own
        if walk.span > 1 and not hears:
            visit.updates[own], visit.cells[own] = -1, 0
            lanes += 1
        for cell in range(walk.sensors):
            node = walk.sensor_table[first + tile * walk.sensors + cell] if hears else -1
            real = 0 <= node < walk.sensor_nodes and _is_real(walk.sensor_mask, visit, node)
            visit.sensors[cell * walk.span + own] = node if real else -1
    visit.lanes[0] = lanes
    for lane in range(lanes, lanes + WIDTH):
        visit.updates[lane], visit.cells[lane] = -1, 0


@step
def _is_real(mask: Strided, visit: Visit, node: int) -> bool:
    place = visit.sample * mask.batch + visit.head * mask.head + node * mask.node
    return not present(mask.start) or mask.start[place] != 0


@step
def cells_of(visit: Visit, walk: Walk, head: int, start: int, spare: Block) -> Cells:
    """The block of the lanes from `start` on."""
    lanes = min(visit.lanes[0] - start, LANES_OF_A_BLOCK)
    own_ahead = sensors_ahead = visit.ahead
    if walk.span == 1 and walk.sensors > DEPTH:  # the next visit is too far off
        own_ahead, sensors_ahead = 0, DEPTH
    updates = Side(skip(visit.updates, start), lanes + -lanes % WIDTH, own_ahead)
    sensors = Side(visit.sensors, walk.sensors * walk.span, sensors_ahead)
    return Cells(visit.sample, head, updates, sensors, Frame(lanes, walk.sensors, spare))


@step
def warm(tensor: Strided, dim: int, at: Cells, ahead: int, lane: int) -> None:
    """Prefetch the next visit's update rows for the strip at `lane`."""
    first, nodes = plane(tensor, at.sample, at.head), skip(at.updates.nodes, ahead + lane)
    for column in range(0, dim, LINE):
        for own in range(WIDTH):
            prefetch(first, max(nodes[own], 0) * tensor.node + column)
