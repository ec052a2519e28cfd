"""The pairs of one step: a block's own nodes as rows, and some of their partners as columns.

Nothing here asks which of the two sides is the sensors'. What a call lacks is None, and compiles to
nothing. `plan` is a `tiles.TilePlan`.
"""

# Which fields are None together is settled when a kernel compiles.
# mypy: disable-error-code="arg-type"

from typing import NamedTuple

import triton.language as tl

from graphattn.core.backends.triton.launch import End, Features, Numbers, step
from graphattn.core.backends.triton.steps import SLOPE, Rows, gather, known
from graphattn.core.backends.triton.tile_tasks import Lists, Task, partners_at, plane_of


class Side(NamedTuple):
    """What the update nodes have, or the sensors."""

    features: Features | None
    """`q` or `k`."""
    messages: Features | None
    """`v`, or the gradient of the output."""
    terms: Numbers | None
    """Those of an additive score. Beside `features`, what is added to all of a node's scores."""
    mask: Numbers | None
    keys: Numbers | None
    """Dropout's."""
    group: int
    """How many heads share each of this side's; `varying`."""
    end: End = None


class Job(NamedTuple):
    own: Side
    partner: Side
    lists: Lists
    on_pairs: Numbers | None
    """Weights, or what is added to the scores. Each entry has `plan.width`: one, or one a seat."""
    scale: float
    self_loops: int
    """1 or 0, `varying`."""
    threshold: int
    """Dropout's, `varying` and raised by 2³² so that it always has 64 bits."""
    gain: float
    end: End = None


class Nodes(NamedTuple):
    """What a side holds for some of its nodes, with the program's chunk of each vector."""

    rows: Rows
    features: tl.tensor
    messages: tl.tensor
    terms: tl.tensor
    keys: tl.tensor


class Step(NamedTuple):
    partners: Nodes
    edges: tl.tensor
    """Which pairs are edges, if none of the block's own nodes is padding."""
    entries: tl.tensor
    inside: tl.tensor


@step
def read(x: Numbers, rows: Rows) -> tl.tensor:
    return tl.load(plane_of(x, rows) + rows.nodes, rows.live, other=0)


@step
def load(side: Side, task: Task, nodes: tl.tensor, chunk: tl.tensor, plan: tl.constexpr) -> Nodes:
    """Padding reads as zeros."""
    head = (task.head.to(tl.int32) // known(side.group)).to(tl.int64)
    rows = Rows(task.sample, head, nodes, nodes >= 0)
    if side.mask is not None:
        rows = Rows(task.sample, head, nodes, read(side.mask, rows) != 0)
    features, values, terms, keys = head, head, head, head  # never used where they stay so
    if side.features is not None:
        features = gather(side.features, rows, chunk, plan)
    if side.messages is not None:
        values = gather(side.messages, rows, chunk, plan)
    if side.terms is not None:
        terms = read(side.terms, rows)
    if side.keys is not None:
        keys = read(side.keys, rows)
    return Nodes(rows, features, values, terms, keys)


@step
def take_step(
    job: Job, task: Task, offset: tl.tensor, chunk: tl.tensor, plan: tl.constexpr
) -> Step:
    entries, nodes, inside = partners_at(job.lists, task, offset, plan)
    partners = load(job.partner, task, nodes, chunk, plan)
    # From one vector, the compiler makes this where the tensor cores hold the scores.
    if job.lists.bits is None:
        edges = tl.broadcast_to(partners.rows.live[None, :], (plan.rows, plan.columns))
    else:
        bits = tl.load(plane_of(job.lists.bits, task) + entries, inside, other=0)
        bits = tl.where(partners.rows.live, bits, 0)
        seats = tl.full((plan.rows,), 1, bits.dtype) << tl.arange(0, plan.rows).to(bits.dtype)
        edges = (seats[:, None] & bits[None, :]) != 0
    if not plan.softmax:
        edges &= (task.nodes[:, None] != nodes[None, :]) | (known(job.self_loops) != 0)
    return Step(partners, edges, entries, inside)


@step
def products(
    x: Features,
    x_chunk: tl.tensor,
    rows: Rows,
    y: Features,
    y_chunk: tl.tensor,
    columns: Rows,
    chunk: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """`xᵢ·yⱼ` for every pair, given the program's own chunk of each."""
    sums = tl.dot(x_chunk, tl.trans(y_chunk), input_precision=plan.precision)
    if plan.chunks > 1:
        for turn in range(1, plan.chunks):
            other = (chunk + turn) % plan.chunks
            left, right = gather(x, rows, other, plan), gather(y, columns, other, plan)
            sums = tl.dot(left, tl.trans(right), sums, input_precision=plan.precision)
    return sums


@step
def scores_of(
    job: Job, task: Task, own: Nodes, at: Step, chunk: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Each pair's score or weight, whether it is an edge or not."""
    theirs = at.partners
    if job.own.features is not None:
        scores = job.scale * products(
            job.own.features, own.features, own.rows,
            job.partner.features, theirs.features, theirs.rows, chunk, plan,
        )  # fmt: skip
        if job.own.terms is not None:
            scores += own.terms[:, None]
        if job.partner.terms is not None:
            scores += theirs.terms[None, :]
    elif job.own.terms is not None:
        scores = own.terms[:, None] + theirs.terms[None, :]
        scores = tl.where(scores > 0, scores, scores * SLOPE)
    else:
        scores = tl.full(at.edges.shape, 1.0 if job.on_pairs is None else 0.0, tl.float32)
    if job.on_pairs is not None:
        scores += tl.load(_pairs(job.on_pairs, task, at, plan), at.inside[None, :], other=0.0)
    return scores


@step
def dropped(job: Job, own: Nodes, at: Step, weights: tl.tensor) -> tl.tensor:
    """The rule of `call.Dropout`."""
    if job.own.keys is not None:
        draws = tl.mul(own.keys[:, None], at.partners.keys[None, :], sanitize_overflow=False)
        weights = tl.where(draws >= known(job.threshold).to(tl.int32), weights * job.gain, 0.0)
    return weights


@step
def write_pairs(x: Numbers, task: Task, at: Step, values: tl.tensor, plan: tl.constexpr) -> None:
    """Store `values`, which are zero off the edges, as `Job.on_pairs` is laid out."""
    if plan.width == 1:
        values = tl.sum(values, 0)[None, :]
    tl.store(_pairs(x, task, at, plan), values, at.inside[None, :])


@step
def _pairs(x: Numbers, task: Task, at: Step, plan: tl.constexpr) -> tl.tensor:
    plane = task.sample * known(x.sample_stride) + task.head * known(x.head_stride)
    return x.data + ((plane + at.entries) * plan.width)[None, :] + tl.arange(0, plan.width)[:, None]
