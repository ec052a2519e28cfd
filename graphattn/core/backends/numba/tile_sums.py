"""Summing dK and dV from several tasks, without locks and in a fixed order.

Tiles share sensors, so tasks that work on the same sample and heads divide its nodes: each sums
straight into the nodes that no earlier task reaches. What it has for the others *spills* into
memory of its own, which is added afterwards. For most patterns that is a few rows of the grid.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.numba.attention import Cells, Room, sum_rows
from graphattn.core.backends.numba.blocks import Rows
from graphattn.core.backends.numba.job import NOWHERE, IntsAt, Strided, ints_at, plane, strided
from graphattn.core.backends.numba.pool import new_features
from graphattn.core.backends.numba.simd import advance, present, step
from graphattn.core.backends.numba.tile_cells import Visit, Walk


class Sum(NamedTuple):
    total: Strided
    """Null, or laid out as `new_features` are."""
    width: int
    spill: Strided
    """By task, in place of sample."""
    bounds: IntsAt
    """For each task and one more: the first node that it owns where it starts."""


NO_SUM = Sum(NOWHERE, 0, NOWHERE, ints_at(None))


class Spills:
    """The `Sum`s of one launch, and their memory."""

    def __init__(self, walk: Walk, sensor: Tensor, *totals: Tensor | None) -> None:
        """`sensor` is the table, `(batch or 1, heads or 1, tiles, sensor cells)`."""
        visits = walk.batch * walk.heads // walk.together * walk.stops
        bounds, self.spans = [0] * (walk.tasks + 1), []
        for task in range(1, walk.tasks):
            first, last = visits * task // walk.tasks, visits * (task + 1) // walk.tasks
            run, stop = divmod(first, walk.stops)
            if stop:
                sample, head = divmod(run * walk.together, walk.heads)
                table = sensor.expand(walk.batch, walk.heads, -1, -1)[sample, head].numpy()
                bound = min(int(table[: stop * walk.span].max()) + 1, walk.sensor_nodes)
                own = table[stop * walk.span : (stop + last - first) * walk.span]
                bounds[task] = bound = max(bound, 0)
                nodes = slice(int(own.min(where=own >= 0, initial=bound)), bound)
                self.spans.append((task, sample, slice(head, head + walk.together), nodes))
        self.bounds = torch.tensor(bounds, device="cpu") if self.spans else None
        self.totals = [(total, self._spill(total, walk.tasks)) for total in totals]

    def _spill(self, total: Tensor | None, tasks: int) -> Tensor | None:
        if total is None or not self.spans:
            return None
        spill = new_features(total, batch=tasks)
        for task, _, heads, nodes in self.spans:
            spill[task, heads, nodes].zero_()
        return spill

    def sums(self) -> list[Sum]:
        bounds = ints_at(self.bounds)
        return [
            Sum(strided(total), 0 if total is None else total.shape[-1], strided(spill), bounds)
            for total, spill in self.totals
        ]

    def add(self) -> None:
        for total, spill in self.totals:
            if total is not None and spill is not None:
                for task, sample, heads, nodes in self.spans:
                    total[sample, heads, nodes].add_(spill[task, heads, nodes])


@step
def owned(sums: Any, walk: Walk, task: int, number: int, last: int) -> tuple[int, int]:
    """The nodes that belong to a task at visit `number`, whose share ends before `last`."""
    stop = number % walk.stops
    start = sums.bounds[task] if stop else 0
    return start, sums.bounds[task + 1] if last < number - stop + walk.stops else walk.sensor_nodes


@step
def clear(sums: Sum, walk: Walk, visit: Visit, start: int, stop: int) -> None:
    first = plane(sums.total, visit.sample, visit.head)
    for node in range(start, stop if present(first) else 0):
        row = advance(first, node * sums.total.node)
        for column in range(walk.together * sums.width):
            row[column] = 0


@step
def gather_sums(room: Room, sums: Sum, at: Cells, task: int, first_owned: int) -> Rows:
    """Where each sensor is summed."""
    rows = sum_rows(room, sums.total, at)
    if first_owned:
        spill = plane(sums.spill, task, at.head)
        for row in range(at.sensors.listed):
            if 0 <= at.sensors.nodes[row] < first_owned:
                rows.table[row] = advance(spill, at.sensors.nodes[row] * sums.spill.node)
    return rows
