"""The kernels of the block layout: for each sample, block and head, score, normalise and mix.

Sizes and options are run-time arguments, so these two serve every graph, head size and operator.
"""

import math
from typing import Any, NamedTuple

from graphattn.core.backends.numba import block_rows, strips
from graphattn.core.backends.numba.attention import (
    NO_SCORE,
    Cells,
    Operands,
    Room,
    Scratches,
    message,
    of_sensors,
    result_rows,
    room_of,
    score,
    score_backward,
    values_backward,
    weights_backward,
)
from graphattn.core.backends.numba.block_rows import Carried, Notes, carried_of
from graphattn.core.backends.numba.block_sums import Sum, clear, gather_sums, owned, reach_of
from graphattn.core.backends.numba.block_terms import (
    EdgeValues,
    Part,
    ScoreMod,
    Table,
    add_table,
    add_table_backward,
    cut_self_loops,
    mask,
    modify,
    move_edges,
    table_rows,
)
from graphattn.core.backends.numba.block_walk import (
    CHUNK,
    Walk,
    arrive,
    cells_of,
    chunk_size,
    warm,
)
from graphattn.core.backends.numba.blocks import LANES_OF_A_BLOCK, Rows, fill
from graphattn.core.backends.numba.job import Scratch, Strided, has_ints, ints_of
from graphattn.core.backends.numba.simd import WIDTH, inlined, load, present, splat, store


class Job(NamedTuple):
    tasks: int
    walk: Walk
    op: Operands
    """Without `v`, the result is the scores themselves, on the edges."""
    self_loops: int
    score_mod: ScoreMod
    bias: Table
    edges: EdgeValues
    key_bias: Strided
    """A zero with no strides if there is none."""
    notes: Notes

    dk: Sum
    dv: Sum
    clears: int
    """Whether those two have yet to be cleared."""
    d_bias: Table
    """Laid out as `bias`. A pattern's has the heads of each task in turn."""

    scratches: Scratches
    lists: Scratch
    numbers: Scratch
    partial: Scratch
    plain: Scratch


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    walk, room = job.walk, room_of(job.scratches, task)
    carried = carried_of(job.numbers, job.partial, job.plain, task)
    first, last = walk.shares[task], walk.shares[task + 1]
    for number in range(first, last):
        visit = arrive(ints_of(job.lists, task), walk, number, first, last)
        for head in range(visit.head, visit.head + walk.together):
            for lane in range(0, visit.sizes[0], LANES_OF_A_BLOCK):
                for key in range(0, visit.sizes[1], chunk_size(visit)):
                    at = cells_of(visit, walk, head, lane, key, room.spare)
                    _attend(job, room, carried, at, Part(visit, lane, key), task)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    walk, room = job.walk, room_of(job.scratches, task)
    carried = carried_of(job.numbers, job.partial, job.plain, task)
    first, last = walk.shares[task], walk.shares[task + 1]
    own_from = own_to = cleared = 0
    for number in range(first, last):
        visit = arrive(ints_of(job.lists, task), walk, number, first, last)
        if number == first or visit.block == 0:
            own_from, own_to = owned(job.dk, walk, task, number)
            cleared = own_from
        if job.clears:  # just before their first use, so that they are in the cache for it
            is_last = number + 1 == last or visit.block + walk.span >= walk.blocks
            reached = own_to if is_last else min(max(reach_of(visit, walk), cleared), own_to)
            clear(job.dk, walk, visit, cleared, reached)
            clear(job.dv, walk, visit, cleared, reached)
            cleared = reached
        for head in range(visit.head, visit.head + walk.together):
            for lane in range(0, visit.sizes[0], LANES_OF_A_BLOCK):
                for key in range(0, visit.sizes[1], chunk_size(visit)):
                    at = cells_of(visit, walk, head, lane, key, room.spare)
                    _attend_backward(job, room, carried, at, Part(visit, lane, key), task, own_from)


@inlined
def _attend(job: Job, room: Room, carried: Carried, at: Cells, part: Part, task: int) -> None:
    op, f, keys = job.op, at.frame, part.visit.sizes[1]
    score(op, room, at)
    if not present(op.v.start):
        move_edges(room.alpha, job.edges, job.walk, at, part, False)
        return
    _add_terms(job, room, carried, at, part, task)
    sunk = present(job.notes.sinks.start)
    sink = job.notes.sinks.start[at.head * job.notes.sinks.head] if sunk else -math.inf
    for lane in range(0, f.lanes, WIDTH):
        warm(op.q, op.key_dim * (part.key + f.sensors == keys), at, part.visit.ahead, lane)
        if op.softmax:
            # A sink is a key that came before all others.
            peak = load(carried.peaks, lane) if part.key else splat(sink)
            total = load(carried.totals, lane) if part.key else splat(sunk)
            alpha = room.alpha[lane]
            peak, total, earlier = strips.softmax(alpha, f.sensors, room.offsets, peak, total)
            store(carried.peaks, lane, peak)
            store(carried.totals, lane, total)
            store(carried.earlier, lane, earlier)
    out, partial = result_rows(room, op.out, at), Rows(carried.partial, carried.partial)
    message(op, room, at, partial if part.key else out)
    if part.key:
        block_rows.join(out, carried, f.lanes, op.value_dim)
    if part.key + f.sensors == keys and present(job.notes.softmax.start):
        copied = op.value_dim * (part.key > 0 and present(job.notes.copy.start))
        block_rows.note(job.notes, carried, op.out, at, copied)


@inlined
def _attend_backward(
    job: Job, room: Room, carried: Carried, at: Cells, part: Part, task: int, own_from: int
) -> None:
    walk, op, f = job.walk, job.op, at.frame
    to_table, to_edges = present(job.d_bias.table.start), present(job.edges.written.start)
    to_scores = op.score != NO_SCORE or to_table or to_edges
    if present(op.v.start):
        score(op, room, at)
        _add_terms(job, room, carried, at, part, task)
        if to_scores or op.softmax:
            weights_backward(op, room, at)
        if op.softmax:
            _softmax_backward(job, room, carried, at, part)
        values_backward(op, room, at, gather_sums(room, job.dv, at, task, own_from))
    else:
        for lane in range(0, f.lanes, WIDTH):
            fill(room.d_alpha[lane], f.sensors, 0.0)
        move_edges(room.d_alpha, job.edges, walk, at, part, True)
    if to_scores and not job.self_loops:
        cut_self_loops(room.d_alpha, walk, at)
    if to_table:
        head = task * walk.heads + at.head if has_ints(job.d_bias.variant) else at.head
        rows = table_rows(room.update_rows, job.d_bias, head, walk, at, part)
        add_table_backward(room.d_alpha, rows, job.d_bias, at, part)
    if to_edges:
        move_edges(room.d_alpha, job.edges, walk, at, part, False)
    if job.score_mod.backward:
        modify(job.score_mod.backward, job.score_mod, room.d_alpha, carried.plain, at, task)
    if op.score != NO_SCORE:
        dk = gather_sums(room, job.dk, at, task, own_from)
        dq, partial = result_rows(room, op.dq, at), Rows(carried.partial, carried.partial)
        score_backward(op, room, at, partial if part.key else dq, dk)
        if part.key:
            block_rows.join(dq, carried, f.lanes, op.key_dim)


@inlined
def _add_terms(job: Job, room: Room, carried: Carried, at: Cells, part: Part, task: int) -> None:
    """Turn the scores in `room.alpha` into logits, less `room.offsets`, or into a sum's weights."""
    walk, visit, softmax = job.walk, part.visit, job.op.softmax
    in_table, on_edges = present(job.bias.table.start), present(job.edges.read.start)
    new_keys = part.lane == 0 and (at.head == visit.head or job.key_bias.head)
    if new_keys or visit.sizes[1] > CHUNK:
        of_sensors(room.offsets, job.key_bias, at, room.never)
    if not (softmax or in_table or on_edges):
        for lane in range(0, at.frame.lanes, WIDTH):
            strips.mark_heard(room.alpha[lane], at.frame.sensors, room.offsets)
    if job.score_mod.forward:
        if has_ints(walk.bits):
            mask(room.alpha, at, part, -math.inf)
        modify(job.score_mod.forward, job.score_mod, room.alpha, carried.plain, at, task)
    if in_table:
        rows = table_rows(room.update_rows, job.bias, at.head, walk, at, part)
        add_table(room.alpha, rows, job.bias, at, part)
    if has_ints(walk.bits) and (in_table or not job.score_mod.forward):
        mask(room.alpha, at, part, -math.inf if softmax else 0.0)
    if on_edges:
        move_edges(room.alpha, job.edges, walk, at, part, True)
    if not job.self_loops:
        cut_self_loops(room.alpha, walk, at)


@inlined
def _softmax_backward(job: Job, room: Room, carried: Carried, at: Cells, part: Part) -> None:
    """Turn the logits into weights, and the weights' gradient into the logits'."""
    f, whole = at.frame, part.visit.sizes[1] <= CHUNK
    if not present(job.notes.softmax.start):
        for lane in range(0, f.lanes, WIDTH):
            strips.softmax_and_backward(
                room.alpha[lane], f.sensors, room.offsets, room.d_alpha[lane]
            )
        return
    if part.key == 0:
        dim = 0 if whole else job.op.value_dim
        block_rows.recall(carried, job.notes, room, job.op.out, at, dim)
    for lane in range(0, f.lanes, WIDTH):
        alpha, d_alpha = room.alpha[lane], room.d_alpha[lane]
        peak, total = load(carried.peaks, lane), load(carried.totals, lane)
        mean = strips.softmax_again(alpha, f.sensors, room.offsets, peak, total, d_alpha)
        if whole:
            store(carried.means, lane, load(carried.means, lane) + mean)
        strips.softmax_backward(d_alpha, f.sensors, alpha, load(carried.means, lane))
    if part.key == 0 and present(job.notes.means.start):
        block_rows.note_means(job.notes, carried, at)
