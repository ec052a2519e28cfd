"""The kernels of patterns, chosen tiles and edge lists, for every kind of score.

Each program finishes the sums of its own block, so nothing is added atomically. A head that is
wider than `plan.chunk` takes a program for each chunk. `plan` is a `tiles.TilePlan`.
"""

# Which fields are None together is settled when a kernel compiles.
# mypy: disable-error-code="arg-type"

from typing import NamedTuple

import triton.language as tl

from graphattn.core.backends.triton.launch import End, Features, Numbers, kernel, step
from graphattn.core.backends.triton.steps import (
    NOTHING,
    SLOPE,
    Rows,
    base_of,
    exp,
    gather,
    inverse_of,
    known,
    mean_d_alpha,
    store,
)
from graphattn.core.backends.triton.tile_pairs import (
    Job,
    dropped,
    load,
    products,
    read,
    scores_of,
    take_step,
    write_pairs,
)
from graphattn.core.backends.triton.tile_tasks import (
    Lists,
    Task,
    own_rows,
    plane_of,
    put,
    spare_rows,
    take_task,
)


class Results(NamedTuple):
    """Sums for a side's nodes, or for the spare rows."""

    features: Features | None
    """The gradient of its features or terms."""
    messages: Features | None
    """The output, or the gradient of `v`."""
    notes: Numbers | None
    """The peak and the total of each node's softmax, side by side.

    The two stay apart, since a large peak would swallow the logarithm of the total.
    """
    end: End = None


class Kept(NamedTuple):
    """What the backward pass has for the update nodes."""

    out: Features
    notes: Numbers
    means: Numbers
    """`Σⱼ αᵢⱼ dαᵢⱼ`, which the pass by update node leaves for the pass by sensor."""
    end: End = None


@step
def _begin(job: Job, plan: tl.constexpr) -> "tuple[Task, tl.tensor]":
    task = take_task(job.lists, known(job.lists.extras) + known(job.lists.blocks), plan)
    return task, tl.program_id(1) % plan.chunks  # which is a constant where there is one chunk


@step
def _mix(weights: tl.tensor, values: tl.tensor, sums: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.dot(weights.to(values.dtype), values, sums, input_precision=plan.precision)


@step
def _on_tensor_cores(x: tl.tensor) -> tl.tensor:
    """`0·0 + x`. Without it the compiler takes a softmax twice, laid out as loaded and as used."""
    left = tl.full((x.shape[0], 16), 0, tl.float16)
    return tl.dot(left, tl.full((16, x.shape[1]), 0, tl.float16), x)


@step
def _read_notes(notes: Numbers, rows: Rows) -> "tuple[tl.tensor, ...]":
    peaks = plane_of(notes, rows) + 2 * rows.nodes
    return tl.load(peaks, rows.live, other=NOTHING), tl.load(peaks + 1, rows.live, other=0.0)


@step
def _write_notes(notes: Numbers, rows: Rows, peak: tl.tensor, total: tl.tensor) -> None:
    peaks = plane_of(notes, rows) + 2 * rows.nodes
    tl.store(peaks, peak, rows.live)
    tl.store(peaks + 1, total, rows.live)


@step
def _attend(
    job: Job, task: Task, chunk: tl.tensor, whole: Results, spare: Results,
    wary: tl.constexpr, plan: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the task's sums, and say whether any is not finite.

    A `wary` pass moves a value that is not finite into its scores, where only edges see it.
    """
    own = load(job.own, task, task.nodes, chunk, plan)
    peak, total = tl.full((plan.rows,), NOTHING, tl.float32), tl.full((plan.rows,), 0, tl.float32)
    mixed = tl.full((plan.rows, plan.chunk), 0, tl.float32)
    for offset in tl.range(0, task.count, plan.columns, num_stages=1 if wary else None):
        at = take_step(job, task, offset, chunk, plan)
        scores, values = scores_of(job, task, own, at, chunk, plan), at.partners.messages
        if wary:
            spoiled = values.to(tl.float32) * 0.0
            scores += tl.sum(spoiled, 1)[None, :]
            values = tl.where(spoiled == 0, values, 0.0).to(values.dtype)
        if plan.softmax:
            if job.on_pairs is not None:
                scores = _on_tensor_cores(scores)
            scores = tl.where(at.edges, scores, NOTHING)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = base_of(new_peak)
            weights, fade = exp(scores - base[:, None]), exp(peak - base)
            peak, total, mixed = new_peak, total * fade + tl.sum(weights, 1), mixed * fade[:, None]
        else:
            weights = tl.where(at.edges, scores, 0.0)
        mixed = _mix(dropped(job, own, at, weights), values, mixed, plan)

    if plan.softmax:
        mixed *= inverse_of(total)[:, None]
        if (chunk == 0) & ~task.extra:
            _write_notes(whole.notes, own_rows(task), peak, total)
        if spare.notes is not None:  # noqa: SIM102
            if (chunk == 0) & task.extra:
                _write_notes(spare.notes, spare_rows(task, task.number, plan), peak, total)
    else:
        mixed *= job.scale
    put(task, own.rows, whole.messages, spare.messages, chunk, mixed, plan)
    return tl.sum(mixed * 0.0) != 0


@kernel()
def forward(job: Job, whole: Results, spare: Results, plan: tl.constexpr) -> None:
    """The weighted sum of the partners' messages, after a softmax or times `job.scale`."""
    task, chunk = _begin(job, plan)
    if task.idle:
        return
    spoiled = _attend(job, task, chunk, whole, spare, False, plan)
    if job.lists.bits is not None:  # noqa: SIM102 (this one is decided when it compiles)
        if spoiled:  # 0·NaN may have reached a node that does not hear it
            tl.debug_barrier()
            _attend(job, task, chunk, whole, spare, True, plan)


@kernel()
def edge_scores(job: Job, out: Numbers, plan: tl.constexpr) -> None:
    """Each edge's score, after any dropout. One program takes all the chunks."""
    task, chunk = _begin(job, plan)
    if task.idle:
        return
    own = load(job.own, task, task.nodes, chunk, plan)
    for offset in range(0, task.count, plan.columns):
        at = take_step(job, task, offset, chunk, plan)
        scores = dropped(job, own, at, scores_of(job, task, own, at, chunk, plan))
        write_pairs(out, task, at, tl.where(at.edges & own.rows.live[:, None], scores, 0.0), plan)


@step
def _softmax_backward(
    job: Job, task: Task, chunk: tl.tensor, whole: Results, spare: Results, kept: Kept,
    d_pairs: "Numbers | None", wants_pairs: tl.tensor, by_sensor: tl.constexpr, plan: tl.constexpr,
) -> None:  # fmt: skip
    own = load(job.own, task, task.nodes, chunk, plan)
    if not by_sensor:
        own_mean = mean_d_alpha(job.own.messages, kept.out, own.rows, plan.chunks, plan)
        noted = own.rows.live & (chunk == 0) & ~task.extra
        tl.store(plane_of(kept.means, task) + task.nodes, own_mean, noted)
        own_peak, own_total = _read_notes(kept.notes, own.rows)
    d_features = tl.full((plan.rows, plan.chunk), 0, tl.float32)
    d_values, d_terms = d_features, tl.full((plan.rows,), 0, tl.float32)

    for offset in range(0, task.count, plan.columns):
        at = take_step(job, task, offset, chunk, plan)
        theirs = at.partners
        if by_sensor:
            peaks, totals = _read_notes(kept.notes, theirs.rows)
            base, inverse = base_of(peaks)[None, :], inverse_of(totals)[None, :]
            mean = read(kept.means, theirs.rows)[None, :]
        else:
            base, inverse = base_of(own_peak)[:, None], inverse_of(own_total)[:, None]
            mean = own_mean[:, None]
        below = scores_of(job, task, own, at, chunk, plan) - base
        # A NaN that the minimum hides still arrives, by way of the total.
        alpha = tl.where(at.edges, exp(tl.minimum(below, 0.0)) * inverse, 0.0)
        if by_sensor:
            d_values = _mix(dropped(job, own, at, alpha), theirs.messages, d_values, plan)
        d_alpha = products(
            job.own.messages, own.messages, own.rows,
            job.partner.messages, theirs.messages, theirs.rows, chunk, plan,
        )  # fmt: skip
        d_scores = tl.where(at.edges, alpha * (dropped(job, own, at, d_alpha) - mean), 0.0)
        if job.own.features is not None:
            d_features = _mix(d_scores, theirs.features, d_features, plan)
        elif job.own.terms is not None:
            rising = own.terms[:, None] + theirs.terms[None, :] > 0
            d_terms += tl.sum(tl.where(rising, d_scores, d_scores * SLOPE), 1)
        if d_pairs is not None:  # noqa: SIM102
            if (known(wants_pairs) != 0) & (chunk == 0):
                write_pairs(d_pairs, task, at, d_scores, plan)

    if job.own.features is not None:
        put(task, own.rows, whole.features, spare.features, chunk, d_features * job.scale, plan)
    elif job.own.terms is not None:
        d_features += d_terms[:, None]
        put(task, own.rows, whole.features, spare.features, chunk, d_features, plan)
    if by_sensor:
        put(task, own.rows, whole.messages, spare.messages, chunk, d_values, plan)


@kernel()
def updates_backward(
    job: Job, whole: Results, spare: Results, kept: Kept,
    d_pairs: "Numbers | None", wants_pairs: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """A softmax's gradients for the update nodes and the pairs. It must run before the next."""
    task, chunk = _begin(job, plan)
    if not task.idle:
        _softmax_backward(job, task, chunk, whole, spare, kept, d_pairs, wants_pairs, False, plan)


@kernel()
def sensors_backward(
    job: Job, whole: Results, spare: Results, kept: Kept, plan: tl.constexpr
) -> None:
    task, chunk = _begin(job, plan)
    if not task.idle:
        _softmax_backward(job, task, chunk, whole, spare, kept, None, 0, True, plan)


@kernel()
def join(
    lists: Lists,
    whole: Features,
    spare: Features,
    notes: "Numbers | None",
    spare_notes: "Numbers | None",
    plan: tl.constexpr,
) -> None:
    """Add the extra tasks' sums to their block's. With notes, each is a share of one softmax."""
    task = take_task(lists, known(lists.extras), plan)
    rows = own_rows(task)
    if task.pieces > 0:
        if notes is not None:
            own_peak, own_total = _read_notes(notes, rows)
            peak, total = own_peak, own_total
            for piece in range(task.pieces):
                piece_rows = spare_rows(task, task.number + piece, plan)
                its_peak, its_total = _read_notes(spare_notes, piece_rows)
                new_peak = tl.maximum(peak, its_peak)
                total = _faded(peak, total, new_peak) + _faded(its_peak, its_total, new_peak)
                peak = new_peak
        for chunk in range(plan.chunks):
            sums = gather(whole, rows, chunk, plan).to(tl.float32)
            if notes is not None:
                sums *= _faded(own_peak, own_total, peak)[:, None]
            for piece in range(task.pieces):
                piece_rows = spare_rows(task, task.number + piece, plan)
                part = gather(spare, piece_rows, chunk, plan)
                if notes is not None:
                    its_peak, its_total = _read_notes(spare_notes, piece_rows)
                    part *= _faded(its_peak, its_total, peak)[:, None]
                sums += part
            if notes is not None:
                sums *= inverse_of(total)[:, None]
            store(whole, rows, chunk, sums, plan)
        if notes is not None:
            tl.debug_barrier()  # every warp has read the notes
            _write_notes(notes, rows, peak, total)


@step
def _faded(peak: tl.tensor, total: tl.tensor, new_peak: tl.tensor) -> tl.tensor:
    return total * exp(peak - base_of(new_peak))
