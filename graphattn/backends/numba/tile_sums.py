"""Summing dK and dV from several tasks, without locks and in a fixed order.

Tiles share sensors, so tasks that work inside one sample divide its nodes: each sums straight into
the nodes that no earlier task reaches. What it has for the others *spills* into memory of its own,
which is added afterwards. For most patterns that is a few rows of the grid.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.backends.numba.job import IntsAt, Strided, ints_at, plane, strided
from graphattn.backends.numba.matrix import Matrix, fill
from graphattn.backends.numba.pool import new_features
from graphattn.backends.numba.simd import Floats, advance, step
from graphattn.backends.numba.tile_cells import Sizes, gather


class Sum(NamedTuple):
    total: Strided
    spill: Strided
    """By task, in place of sample."""
    bounds: IntsAt
    """For each task and one more: the first node that it owns of the sample that it starts in."""


class Spills:
    """The `Sum`s of one launch, and their memory."""

    def __init__(self, tasks: int, n: Sizes, sensor: Tensor, *totals: Tensor) -> None:
        table, per_sample = sensor.numpy(), n.tiles * n.heads
        items, bounds = n.batch * per_sample, [0] * (tasks + 1)
        self.spans = []
        for task in range(1, tasks):
            first, last = items * task // tasks, items * (task + 1) // tasks
            sample, start = divmod(first, per_sample)
            if start:
                bounds[task] = int(table[: -(-start // n.heads)].max()) + 1
                own = table[start // n.heads : -(-(start + last - first) // n.heads)]
                low = int(own.min(where=own >= 0, initial=bounds[task]))
                self.spans.append((task, sample, slice(low, bounds[task])))
        self.totals, self.bounds = totals, torch.tensor(bounds, device="cpu")
        self.spills = [new_features(total, batch=tasks if self.spans else 0) for total in totals]
        for task, _, span in self.spans:
            for spill in self.spills:
                spill[task, :, span].zero_()

    def sums(self) -> list[Sum]:
        pairs = zip(self.totals, self.spills, strict=True)
        return [Sum(strided(total), strided(spill), ints_at(self.bounds)) for total, spill in pairs]

    def add(self) -> None:
        for task, sample, span in self.spans:
            for total, spill in zip(self.totals, self.spills, strict=True):
                total[sample, :, span].add_(spill[task, :, span])


@step
def owned(sums: Any, n: Sizes, task: int, sample: int, first: int, last: int) -> tuple[int, int]:
    """The range of a sample's nodes that belongs to the task of the items `first` to `last`."""
    per_sample = n.tiles * n.heads
    start = sums.bounds[task] if first > sample * per_sample else 0
    return start, sums.bounds[task + 1] if last < (sample + 1) * per_sample else n.nodes


@step
def clear(total: Strided, sample: int, start: int, stop: int) -> None:
    fill(advance(plane(total, sample, 0), start * total.node), (stop - start) * total.node, 0.0)


@step
def gather_sums(
    rows: Matrix,
    sums: Sum,
    place: tuple[int, int, int],
    nodes: Any,
    count: int,
    first_owned: int,
    absent: Floats,
) -> None:
    """Point `rows` at where each sensor is summed. `place` is the task, sample and head."""
    task, sample, head = place
    gather(rows, sums.total, sample, head, nodes, 0, count, absent)
    if first_owned:
        for row in range(count):
            if 0 <= nodes[row] < first_owned:
                rows[row] = advance(plane(sums.spill, task, head), nodes[row] * sums.spill.node)
