"""Which part of a walk a program takes, and where its results go. `plan` is a `tiles.TilePlan`.

A program takes one block's list for one sample and head. So that no hub holds up a launch, the
lists of a skewed walk are cut at multiples of `run`. The block's own program stops at the first
that leaves it a whole run. *Extra* programs, one for each multiple, take the rest and write to
spare rows, which `tile_kernels.join` adds in order.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.core.backends.triton.launch import Features, Numbers, step
from graphattn.core.backends.triton.steps import Rows, known, store


class Lists(NamedTuple):
    """A `blocks.Walk`, with `varying` sizes. `run` is None unless it is skewed."""

    own: Tensor
    begin: Numbers
    end: Numbers
    partners: Numbers
    bits: Numbers | None
    cells: Tensor | None
    heads: int
    blocks: int
    extras: int
    run: int | None


class Task(NamedTuple):
    sample: tl.tensor
    head: tl.tensor
    nodes: tl.tensor
    first: tl.tensor
    """Its first entry."""
    count: tl.tensor
    """How many partners it takes, or less than 1."""
    number: tl.tensor
    extra: tl.tensor
    idle: tl.tensor
    """Whether it is an extra task that no list needs."""
    pieces: tl.tensor
    """For the first extra task of a list, how many that list has. Otherwise less than 1."""


@step
def plane_of(x: Numbers, at: "Task | Rows") -> tl.tensor:
    return x.data + (at.sample * known(x.sample_stride) + at.head * known(x.head_stride))


@step
def take_task(lists: Lists, tasks: tl.tensor, plan: tl.constexpr) -> Task:
    """Heads go first, as they lie in memory, then a sample's `tasks`: extra ones, and blocks."""
    rest, head = tl.program_id(0) // known(lists.heads), tl.program_id(0) % known(lists.heads)
    number, seats = rest % tasks, tl.arange(0, plan.rows)
    plane = Rows((rest // tasks).to(tl.int64), head.to(tl.int64), seats, seats >= 0)
    block, extra = number - known(lists.extras), tl.full((), 0, tl.int1)
    if lists.run is not None:
        extra, run = block < 0, known(lists.run).to(tl.int64)
        if extra:
            block = _block_at(plane_of(lists.begin, plane), known(lists.blocks), number * run)
    first = tl.load(plane_of(lists.begin, plane) + block)
    end, pieces = tl.load(plane_of(lists.end, plane) + block), number * 0
    if lists.run is not None:
        cut = (first + run - 1) // run + 1
        pieces = tl.where(number == cut, (end + run - 1) // run - cut, 0)
        first = tl.where(extra, tl.maximum(number, cut) * run, first)
        end = tl.minimum(end, tl.where(extra, number + 1, cut) * run)
    nodes = tl.load(lists.own + block.to(tl.int64) * plan.rows + seats).to(tl.int64)
    count = ((end - first) * plan.span).to(tl.int32)
    idle = extra & (count <= 0)
    return Task(plane.sample, plane.head, nodes, first, count, number, extra, idle, pieces)


@step
def _block_at(begins: tl.tensor, blocks: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """The last block that begins by `entry`, or else the first."""
    low, high = blocks * 0, blocks
    while high - low > 1:
        middle = (low + high) // 2
        early = tl.load(begins + middle) <= entry
        low, high = tl.where(early, middle, low), tl.where(early, high, middle)
    return low


@step
def partners_at(
    lists: Lists, task: Task, offset: tl.tensor, plan: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """One step's entries, their nodes or −1, and which of them lie within the task."""
    places = offset + tl.arange(0, plan.columns)
    entries, inside = task.first + places // plan.span, places < task.count
    nodes = tl.load(plane_of(lists.partners, task) + entries, inside, other=-1)
    if lists.cells is not None:
        nodes = tl.load(lists.cells + nodes * plan.span + places % plan.span, inside, other=-1)
    return entries, nodes.to(tl.int64), inside


@step
def own_rows(task: Task) -> Rows:
    return Rows(task.sample, task.head, task.nodes, task.nodes >= 0)


@step
def spare_rows(task: Task, number: tl.tensor, plan: tl.constexpr) -> Rows:
    """Those of the extra task `number`."""
    slots = number * plan.rows + tl.arange(0, plan.rows).to(tl.int64)
    return Rows(task.sample, task.head, slots, task.nodes >= 0)


@step
def put(
    task: Task,
    real: Rows,
    whole: Features,
    spare: "Features | None",
    chunk: tl.tensor,
    values: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Store a chunk of the task's sums, with zeros for the nodes that are not `real`."""
    values = tl.where(real.live[:, None], values, 0.0)
    if spare is None:
        store(whole, own_rows(task), chunk, values, plan)
    elif task.extra:
        store(spare, spare_rows(task, task.number, plan), chunk, values, plan)
    else:
        store(whole, own_rows(task), chunk, values, plan)
