"""Summing dK and dV from several tasks, without locks and in a fixed order.

Blocks share keys, so tasks that work on the same sample and heads divide its keys: each sums
straight into those that no earlier task reaches. What it has for the others *spills* into memory
of its own, which is added afterwards. For most graphs that is a few rows.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from graphattn.core.backends.numba.attention import Cells, Room, sum_rows
from graphattn.core.backends.numba.block_walk import Visit, Walk
from graphattn.core.backends.numba.blocks import Rows
from graphattn.core.backends.numba.job import IntsAt, Strided, plane
from graphattn.core.backends.numba.pool import new_features
from graphattn.core.backends.numba.simd import advance, present, step
from graphattn.core.forms.packing import Packed


class Sum(NamedTuple):
    total: Strided
    """Null, or with the rows of a run of heads side by side."""
    width: int
    spill: Strided
    """By task, in place of sample."""
    bounds: IntsAt
    """For each task and one more: the first key that it owns where it starts."""


class Spill(NamedTuple):
    task: int
    sample: int
    heads: slice
    keys: slice


def spills_of(blocks: Packed, walk: Walk, shares: Sequence[int]) -> list[Spill]:
    """One for each task that starts in the middle of a sample and run of heads."""
    spills = []
    for task, (first, last) in enumerate(itertools.pairwise(shares)):
        run, done = divmod(first, walk.visits)
        if done:
            sample, head = divmod(run * walk.together, walk.heads)
            starts = blocks.starts.numpy()[sample * walk.by_sample + head * walk.by_head :]
            visits = 0, done, done + last - first
            start, middle, stop = (starts[min(n * walk.span, walk.blocks)] for n in visits)
            keys = blocks.keys.numpy()
            stops = (
                keys[start:middle] + 1
                if blocks.stops is None
                else blocks.stops[start:middle].numpy()
            )
            bound, own = min(int(stops.max(initial=0)), walk.key_count), keys[middle:stop]
            reached = slice(int(own.min(where=own >= 0, initial=bound)), bound)
            spills.append(Spill(task, sample, slice(head, head + walk.together), reached))
    return spills


def new_spill(total: Tensor | None, spills: Sequence[Spill], tasks: int) -> Tensor | None:
    if total is None or not spills:
        return None
    spilled = new_features(tasks, *total.shape[1:])
    for task, _, heads, keys in spills:
        spilled[task, heads, keys].zero_()
    return spilled


def add_spill(total: Tensor | None, spilled: Tensor | None, spills: Sequence[Spill]) -> None:
    if total is not None and spilled is not None:
        for task, sample, heads, keys in spills:
            total[sample, heads, keys].add_(spilled[task, heads, keys])


@step
def owned(sums: Any, walk: Walk, task: int, number: int) -> tuple[int, int]:
    """The keys that belong to a task at visit `number`."""
    done = number % walk.visits
    ends_early = walk.shares[task + 1] < number - done + walk.visits
    return sums.bounds[task] if done else 0, sums.bounds[task + 1] if ends_early else walk.key_count


@step
def reach_of(visit: Visit, walk: Walk) -> int:
    """The key after the visit's last."""
    highest = -1
    for cell in range(visit.sizes[1] * walk.span):
        highest = max(highest, visit.keys[cell])
    return highest + 1


@step
def clear(sums: Sum, walk: Walk, visit: Visit, start: int, stop: int) -> None:
    first, width = plane(sums.total, visit.sample, visit.head), walk.together * sums.width
    nodes = stop - start if present(first) else 0
    rows, width = (1, nodes * width) if width == sums.total.node else (nodes, width)
    for node in range(start, start + rows):
        row = advance(first, node * sums.total.node)
        for column in range(width):
            row[column] = 0


@step
def gather_sums(room: Room, sums: Sum, at: Cells, task: int, first_owned: int) -> Rows:
    """Where each key is summed."""
    rows = sum_rows(room, sums.total, at)
    if first_owned:
        spill = plane(sums.spill, task, at.head)
        for row in range(at.sensors.listed):
            if 0 <= at.sensors.nodes[row] < first_owned:
                rows.table[row] = advance(spill, at.sensors.nodes[row] * sums.spill.node)
    return rows
