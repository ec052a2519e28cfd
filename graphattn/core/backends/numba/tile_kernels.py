"""The kernels of the tile forms: for each sample, tile and head, score, normalise and mix.

Sizes and options are run-time arguments, so these two serve every pattern, head size and operator.
"""

from typing import Any, NamedTuple

from graphattn.core.backends.numba import strips
from graphattn.core.backends.numba.attention import (
    NO_SCORE,
    Cells,
    Operands,
    Room,
    Scratches,
    message,
    message_backward,
    of_sensors,
    room_of,
    score,
    score_backward,
)
from graphattn.core.backends.numba.blocks import LANES_OF_A_BLOCK, fill
from graphattn.core.backends.numba.job import Scratch, Strided, ints_of
from graphattn.core.backends.numba.simd import WIDTH, inlined, present
from graphattn.core.backends.numba.tile_cells import Visit, Walk, arrive, cells_of, share, warm
from graphattn.core.backends.numba.tile_sums import Sum, clear, gather_sums, owned
from graphattn.core.backends.numba.tile_terms import (
    EdgeValues,
    Table,
    add_edges,
    add_table,
    add_table_backward,
    cut_self_loops,
    table_rows,
    write_edges,
)


class Sums(NamedTuple):
    """The gradients to which many tiles add."""

    dk: Sum
    dv: Sum
    first_group: int
    """Whether dK and dV have yet to be cleared."""
    d_table: Strided
    """Null, or laid out as the table; for each task in turn unless that is by sample."""


class Job(NamedTuple):
    tasks: int
    walk: Walk
    op: Operands
    """Without `v`, the result is the scores themselves, on the edges."""
    self_loops: int
    table: Table
    edges: EdgeValues
    sensor_bias: Strided
    """A zero with no strides if there is none."""
    sums: Sums
    scratches: Scratches
    lists: Scratch


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    walk, op, room = job.walk, job.op, room_of(job.scratches, task)
    first, last = share(walk, task)
    for number in range(first, last):
        visit = arrive(ints_of(job.lists, task), walk, number, first, last)
        for head in range(visit.head, visit.head + walk.together):
            for start in range(0, visit.lanes[0], LANES_OF_A_BLOCK):
                at = cells_of(visit, walk, head, start, room.spare)
                score(op, room, at)
                if not present(op.v.start):
                    write_edges(room.alpha, job.edges, walk, at, visit.tile)
                    continue
                _normalise(job, room, at, visit, start)
                message(op, room, at)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    walk, op, room = job.walk, job.op, room_of(job.scratches, task)
    sums = job.sums
    to_table, to_edges = present(sums.d_table.start), present(job.edges.results.start)
    to_scores = op.score != NO_SCORE or to_table or to_edges
    first, last = share(walk, task)
    own_from = 0
    for number in range(first, last):
        visit = arrive(ints_of(job.lists, task), walk, number, first, last)
        if number == first or visit.tile == 0:
            own_from, own_to = owned(sums.dk, walk, task, number, last)
            if sums.first_group:
                clear(sums.dk, walk, visit, own_from, own_to)
                clear(sums.dv, walk, visit, own_from, own_to)
        for head in range(visit.head, visit.head + walk.together):
            for start in range(0, visit.lanes[0], LANES_OF_A_BLOCK):
                at = cells_of(visit, walk, head, start, room.spare)
                if present(op.v.start):
                    score(op, room, at)
                    _normalise(job, room, at, visit, start)
                    dv = gather_sums(room, sums.dv, at, task, own_from)
                    message_backward(op, room, at, dv, to_scores)
                else:
                    for lane in range(0, at.frame.lanes, WIDTH):
                        fill(room.d_alpha[lane], walk.sensors, 0.0)
                    add_edges(room.d_alpha, job.edges, walk, at, visit.tile)
                if to_scores and not job.self_loops:
                    cut_self_loops(room.d_alpha, walk, at)
                if to_table:
                    own = head if job.table.by_sample else task * walk.heads + head
                    rows = table_rows(
                        room.update_rows, sums.d_table, own, job.table, walk, visit, at, start
                    )
                    add_table_backward(room.d_alpha, rows, at.frame)
                if to_edges:
                    write_edges(room.d_alpha, job.edges, walk, at, visit.tile)
                if op.score != NO_SCORE:
                    dk = gather_sums(room, sums.dk, at, task, own_from)
                    score_backward(op, room, at, dk)


@inlined
def _normalise(job: Job, room: Room, at: Cells, visit: Visit, start: int) -> None:
    """Turn the scores in `room.alpha` into the weights of the sum."""
    walk = job.walk
    in_table, on_edges = present(job.table.values.start), present(job.edges.values.start)
    if start == 0 and (at.head == visit.head or job.sensor_bias.head):
        of_sensors(room.offsets, job.sensor_bias, at, room.never)
    if in_table:
        rows = table_rows(
            room.update_rows, job.table.values, at.head, job.table, walk, visit, at, start
        )
        add_table(room.alpha, rows, at.frame)
    if on_edges:
        add_edges(room.alpha, job.edges, walk, at, visit.tile)
    for lane in range(0, at.frame.lanes, WIDTH):
        if not present(job.op.dq.start):
            warm(job.op.q, job.op.key_dim, at, visit.ahead, lane)
        if job.op.softmax:
            strips.softmax(room.alpha[lane], walk.sensors, room.offsets)
        elif not (in_table or on_edges):
            strips.mark_heard(room.alpha[lane], walk.sensors, room.offsets)
    if not job.self_loops:
        cut_self_loops(room.alpha, walk, at)
