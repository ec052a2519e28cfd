"""The steps that the kernels share: gathering rows, multiplying them, and a running softmax.

`plan` is a `launch.Plan`. Every index that meets a stride is 64 bits wide, and every sum is
float32.
"""

from typing import NamedTuple

import triton.language as tl

from graphattn.backends.triton.launch import Features, step

NOTHING = tl.constexpr(float("-inf"))
"""The logit of a pair that is no edge."""


class Rows(NamedTuple):
    """A block of nodes of one sample and head. Only the `live` ones are read or written."""

    sample: tl.tensor
    head: tl.tensor
    nodes: tl.tensor
    live: tl.tensor


class Block(NamedTuple):
    """`Rows` that are the `index`-th run of consecutive nodes."""

    sample: tl.tensor
    head: tl.tensor
    nodes: tl.tensor
    live: tl.tensor
    plane: tl.tensor
    index: tl.tensor


@step
def known(field: tl.tensor) -> tl.tensor:
    """The reverse of `launch.varying`."""
    return (field >> 1) - 1


@step
def _places(
    x: Features, rows: "Rows | Block", chunk: tl.tensor, plan: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    lanes = chunk * plan.chunk + tl.arange(0, plan.chunk)
    plane = rows.sample * known(x.sample_stride) + rows.head * known(x.head_stride)
    start = x.data + plane * x.unit
    pointers = start + rows.nodes[:, None] * known(x.node_stride) * x.unit + lanes[None, :]
    return pointers, rows.live[:, None] & (lanes < x.dim)[None, :]


@step
def gather(x: Features, rows: "Rows | Block", chunk: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """One chunk of the rows' features, with zeros where there is nothing to read."""
    pointers, there = _places(x, rows, chunk, plan)
    return tl.load(pointers, there, other=0.0)


@step
def store(
    x: Features, rows: "Rows | Block", chunk: tl.tensor, values: tl.tensor, plan: tl.constexpr
) -> None:
    pointers, there = _places(x, rows, chunk, plan)
    tl.store(pointers, values, there)


@step
def add(
    x: Features, rows: "Rows | Block", chunk: tl.tensor, values: tl.tensor, plan: tl.constexpr
) -> None:
    pointers, there = _places(x, rows, chunk, plan)
    tl.atomic_add(pointers, values, there, sem="relaxed")


@step
def mix(
    weights: tl.tensor, x: Features, rows: "Rows | Block", chunk: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """`Σⱼ weightsᵢⱼ xⱼ` over `rows`, for one chunk."""
    values = gather(x, rows, chunk, plan)
    return tl.dot(weights.to(values.dtype), values, input_precision=plan.precision)


@step
def products(
    x: Features,
    rows: "Rows | Block",
    y: Features,
    columns: "Rows | Block",
    chunks: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    """`xᵢ·yⱼ` for every pair."""
    sums = tl.full((rows.nodes.shape[0], columns.nodes.shape[0]), 0.0, tl.float32)
    for chunk in range(chunks):
        left, right = gather(x, rows, chunk, plan), gather(y, columns, chunk, plan)
        sums = tl.dot(left, tl.trans(right), sums, input_precision=plan.precision)
    return sums


@step
def mean_d_alpha(
    d_out: Features, out: Features, rows: "Rows | Block", plan: tl.constexpr
) -> tl.tensor:
    """`Σⱼ αᵢⱼ dαᵢⱼ` without a pass over the edges: it equals `d_outᵢ·outᵢ`."""
    sums = tl.full(rows.nodes.shape, 0.0, tl.float32)
    for chunk in range(plan.value_chunks):
        left, right = gather(d_out, rows, chunk, plan), gather(out, rows, chunk, plan)
        sums += tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)
    return sums


@step
def start_softmax(size: tl.constexpr, plan: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """Each row's largest logit, its sum of exponentials, and its unnormalised output."""
    peak, total = tl.full((size,), NOTHING, tl.float32), tl.full((size,), 0.0, tl.float32)
    return peak, total, tl.full((size, plan.chunk), 0.0, tl.float32)


@step
def extend_softmax(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    logits: tl.tensor,
    v: Features,
    columns: "Rows | Block",
    chunk: tl.tensor,
    plan: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """Take in one more block of columns."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    base = tl.where(new_peak == NOTHING, 0.0, new_peak)
    raised, fade = tl.exp(logits - base[:, None]), tl.exp(peak - base)
    mixed = mixed * fade[:, None] + mix(raised, v, columns, chunk, plan)
    return new_peak, total * fade + tl.sum(raised, 1), mixed


@step
def finish_softmax(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    notes: tl.tensor,
    nodes: tl.tensor,
    noted: tl.tensor,
) -> tl.tensor:
    """The output, zero in an empty row. The rows that are `noted` leave what `recall` needs."""
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    tl.store(notes, tl.where(empty, 0.0, peak), noted)
    tl.store(notes + nodes, total, noted)
    return tl.where(empty[:, None], 0.0, mixed / total[:, None])


@step
def recall(
    logits: tl.tensor, notes: tl.tensor, nodes: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """`softmax(scale · logits)` of one block, from its rows' peaks and totals.

    The two stay apart, since a large peak would swallow the logarithm of the total.
    """
    peak, total = tl.load(notes, live, other=0.0), tl.load(notes + nodes, live, other=1.0)
    below = tl.minimum(logits - peak[:, None], 0.0)  # a NaN still arrives, by way of the total
    return tl.exp(below * scale) * (1.0 / total)[:, None]
