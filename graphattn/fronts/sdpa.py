"""torch's `scaled_dot_product_attention`, without the work that its mask removes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends import numba
from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import attention
from graphattn.core.tensors.precision import autocast
from graphattn.core.tensors.private import uncompiled_on_old_torch

_FEWEST_QUERIES = 128
"""With fewer, reading the mask costs more than skipping saves."""
_MOST_KEPT = 0.75
"""The share of the pairs above which there is too little to skip."""
_UNDERFLOW = 104
"""A logit so far below another has no weight in float32."""


@uncompiled_on_old_torch
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name, which here skips the pairs that the mask removes.

    The mask is read on each call; to read it once, make a `Graph`. With little to skip, or off the
    CPU, this is torch's own function.

    Args:
        query: `(…, heads, queries, head_dim)`.
        key: `(…, heads, keys, head_dim)`.
        value: As `key`; its `head_dim` may differ.
        attn_mask: True where a query attends to a key, or numbers to add to the scores. A number
            removes its pair if it is so low that no score could make up for it.
        dropout_p: The probability of dropping each pair's attention.
        is_causal: Whether query `i` attends only to the keys up to `i`.
        scale: What to multiply `q·k` by, in place of `1/√d`.
        enable_gqa: Whether `key` and `value` may have fewer heads, each for a group.

    Examples:
        >>> import torch, graphattn as ga
        >>> q, k, v = torch.randn(3, 1, 4, 512, 32)
        >>> near = (torch.arange(512)[:, None] - torch.arange(512)).abs() <= 16
        >>> ga.scaled_dot_product_attention(q, k, v, attn_mask=near).shape
        torch.Size([1, 4, 512, 32])
    """
    q, k, v = autocast(query), autocast(key), autocast(value)
    if attn_mask is not None and not is_causal and 0 <= dropout_p < 1:
        mask = autocast(attn_mask)
        if _is_usual(q, k, v, enable_gqa) and _fits(mask, q, k):
            batch = q.shape[:-3]
            q, k, v, mask = (_with_one_batch_axis(x, batch) for x in (q, k, v, mask))
            if (found := _graph_and_bias(mask, q, k, scale)) is not None:
                out = attention(q, k, v, *found, dropout=dropout_p, scale=scale)
                return out.reshape(*query.shape[:-1], -1)
    grouped = {"enable_gqa": True} if enable_gqa else {}
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **grouped
    )


def _is_usual(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """False for whatever torch should broadcast, or refuse in its own words."""
    if any(x.is_nested or x.ndim != q.ndim or x.ndim < 2 or 0 in x.shape for x in (q, k, v)):
        return False
    if q.shape[-2] < _FEWEST_QUERIES or numba.refusal_for(v) or not q.dtype == k.dtype == v.dtype:
        return False
    grouped = enable_gqa and q.ndim > 2 and q.shape[-3] % k.shape[-3] == 0
    alike = q.shape[: -2 - grouped] == k.shape[: -2 - grouped] and q.shape[-1] == k.shape[-1]
    return alike and k.shape[:-1] == v.shape[:-1]


def _fits(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    sizes = zip(mask.shape[::-1], (k.shape[-2], *q.shape[-2::-1]), strict=False)
    typed = mask.dtype in (torch.bool, torch.float32, q.dtype) and mask.device == q.device
    return typed and 2 <= mask.ndim <= q.ndim and all(own in (1, size) for own, size in sizes)


def _with_one_batch_axis(x: Tensor, batch: torch.Size) -> Tensor:
    if math.prod(x.shape[:-3]) > 1:
        return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)
    return x.reshape(1, -1, *x.shape[-2:])


def _graph_and_bias(
    mask: Tensor, q: Tensor, k: Tensor, scale: float | None
) -> tuple[Graph, Tensor | None] | None:
    """None if torch's function is as fast. A trace cannot tell, and takes the graph."""
    queries, keys, tracing = q.shape[2], k.shape[2], torch.compiler.is_compiling()
    kept, bias = mask, None
    if mask.dtype != torch.bool:
        kept = _matters(mask.detach(), q.detach(), k.detach(), scale)
        if tracing or mask.requires_grad or not torch.equal(kept, mask == 0):
            bias = mask.expand(-1, -1, queries, keys)
    if not tracing and kept.count_nonzero() > _MOST_KEPT * kept.numel():
        return None
    if mask.shape[2] > 1:
        return Graph.from_dense(kept.expand(-1, -1, queries, keys)), bias
    if bias is not None or mask.shape[1] > 1:  # torch needs no matrix for one row a sample
        return None
    everything = Graph.from_ranges(0, torch.full((queries,), keys, device=q.device), keys)
    return everything.masked(None, kept[:, 0, 0].expand(-1, keys)), None


def _matters(mask: Tensor, q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """Where an additive mask leaves a pair any weight, even if its score were the highest."""
    largest = q.norm(dim=3).amax().float() * k.norm(dim=3).amax().float()
    reach = 2 * largest * abs(q.shape[3] ** -0.5 if scale is None else scale) + _UNDERFLOW
    lowest = (mask.amax(3, keepdim=True) - reach.view(1)).clamp(min=torch.finfo(torch.float32).min)
    return torch.lt(mask, lowest).logical_not_()
