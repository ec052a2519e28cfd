"""The steps that the kernels share: gathering rows, mixing them and storing them.

`plan` has the fields `chunk` and `precision` of a `launch.Plan`. Every index that meets a stride is
64 bits wide, and every sum is float32.
"""

from typing import Any, NamedTuple, TypeAlias

import triton.language as tl

from graphattn.core.backends.call import NEGATIVE_SLOPE
from graphattn.core.backends.triton.launch import Features, step

NOTHING = tl.constexpr(float("-inf"))
"""The logit of a pair that is no edge."""
SLOPE = tl.constexpr(NEGATIVE_SLOPE)


class Rows(NamedTuple):
    """A block of nodes of one sample and head. Only the `live` ones are read or written."""

    sample: tl.tensor
    head: tl.tensor
    nodes: tl.tensor
    live: tl.tensor


AnyRows: TypeAlias = Any
"""A tuple that has the fields of `Rows`."""


@step
def known(field: tl.tensor) -> tl.tensor:
    """The reverse of `launch.varying`."""
    return (field >> 1) - 1


@step
def exp(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.exp`, which takes care of denormal results."""
    return tl.exp2(x * 1.4426950408889634)


@step
def base_of(peak: tl.tensor) -> tl.tensor:
    """What a softmax takes off its logits: their peak, or 0 while a row has no edge."""
    return tl.where(peak == NOTHING, 0.0, peak)


@step
def inverse_of(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1.0 / total)


@step
def _places(
    x: Features, rows: "AnyRows", chunk: tl.tensor, plan: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    lanes = chunk * plan.chunk + tl.arange(0, plan.chunk)
    plane = rows.sample * known(x.sample_stride) + rows.head * known(x.head_stride)
    start = x.data + plane * x.unit
    pointers = start + rows.nodes[:, None] * known(x.node_stride) * x.unit + lanes[None, :]
    return pointers, rows.live[:, None] & (lanes < x.dim)[None, :]


@step
def gather(x: Features, rows: "AnyRows", chunk: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """One chunk of the rows' features, with zeros where there is nothing to read."""
    pointers, there = _places(x, rows, chunk, plan)
    return tl.load(pointers, there, other=0.0)


@step
def store(
    x: Features, rows: "AnyRows", chunk: tl.tensor, values: tl.tensor, plan: tl.constexpr
) -> None:
    pointers, there = _places(x, rows, chunk, plan)
    tl.store(pointers, values, there)


@step
def mix(
    weights: tl.tensor, x: Features, rows: "AnyRows", chunk: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """`Σⱼ weightsᵢⱼ xⱼ` over `rows`, for one chunk."""
    values = gather(x, rows, chunk, plan)
    return tl.dot(weights.to(values.dtype), values, input_precision=plan.precision)


@step
def mean_d_alpha(
    d_out: Features, out: Features, rows: "AnyRows", chunks: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """`Σⱼ αᵢⱼ dαᵢⱼ`. It takes no pass over the edges, as it equals `d_outᵢ·outᵢ`."""
    sums = tl.full(rows.nodes.shape, 0, tl.float32)
    for chunk in range(chunks):
        left, right = gather(d_out, rows, chunk, plan), gather(out, rows, chunk, plan)
        sums += tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)
    return sums
