"""`flex_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.flex_attention import BlockMask

from graphattn.core.graphs.graph import Graph
from graphattn.core.graphs.masks import MOST_TRACED_PAIRS, Shape
from graphattn.core.operators.arguments import ScoreMod
from graphattn.core.operators.primitives import attention, attention_with_lse
from graphattn.core.tensors.checks import check_features
from graphattn.errors import InputError
from graphattn.fronts.flex.block_masks import blocks_of, graph_of


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch's function of this name. On a CPU it trains, and is fused without `torch.compile`.

    On any other device, or if `return_aux` asks for the largest scores, it is torch's own.

    Args:
        query: `(batch, heads, queries, head_dim)`.
        key: `(batch or 1, heads, keys, head_dim)`.
        value: As `key`; its `head_dim` may differ.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)`: what becomes of each score.
        block_mask: From either `create_block_mask`. By default, every pair counts.
        scale: What to multiply `q·k` by, in place of `1/√d`.
        enable_gqa: Whether `key` and `value` may have fewer heads, each for a group.
        return_lse: Also return the log-sum-exp of each query's scores.
        kernel_options: The tuning of torch's kernels, which ours do not need.
        return_aux: An `AuxRequest`, to get an `AuxOutput` too.

    Examples:
        >>> import torch
        >>> from graphattn.flex import create_block_mask, flex_attention
        >>> causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, 300, 300, "cpu")
        >>> q, k, v = torch.randn(3, 2, 4, 300, 32)
        >>> flex_attention(q, k, v, lambda s, b, h, i, j: s - 0.1 * (i - j), causal).shape
        torch.Size([2, 4, 300, 32])
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_features(name, x)
    if not query.is_cpu or (return_aux is not None and return_aux.max_scores):
        given = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
        aux = {} if return_aux is None else {"return_aux": return_aux}
        return torchs.flex_attention(*given, kernel_options, **aux)
    if return_lse and return_aux is not None:
        raise InputError("give either return_lse or return_aux")
    batch, heads, queries, _ = query.shape
    if heads != key.shape[1] and not enable_gqa:
        raise InputError(f"query has {heads} heads and key {key.shape[1]}, so set enable_gqa=True")
    key, value = (x.expand(batch, -1, -1, -1) if len(x) == 1 else x for x in (key, value))
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    graph, lse = _graph(block_mask, (batch, heads, queries, key.shape[2]), with_lse), None
    if with_lse:
        out, lse = attention_with_lse(query, key, value, graph, scale, score_mod)
    else:
        out = attention(query, key, value, graph, scale=scale, score_mod=score_mod)
    if query.is_contiguous():  # torch's result is laid out as the query is
        out = out.contiguous()
    if return_aux is not None:
        return out, torchs.AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _graph(block_mask: BlockMask | None, shape: Shape, with_lse: bool) -> Graph:
    batch, heads, queries, keys = shape
    if block_mask is None:
        if not with_lse:
            return Graph.full((keys, queries))
        return Graph.from_ranges(0, torch.full((queries,), keys, device="cpu"), keys)
    if not isinstance(block_mask, BlockMask):
        raise InputError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    if block_mask.shape[-2:] != (queries, keys):
        raise InputError(
            f"block_mask is for {block_mask.shape[-2]:,} queries and {block_mask.shape[-1]:,} "
            f"keys, got {queries:,} and {keys:,}"
        )
    if not torch.compiler.is_compiling():
        return graph_of(block_mask, shape)
    if batch * heads * queries * keys > MOST_TRACED_PAIRS:
        graph: Graph = torch.compiler.disable(graph_of)(block_mask, shape)
        return graph
    kept = torchs.create_mask(block_mask.mask_mod, batch, heads, queries, keys, "cpu")
    tall, wide = block_mask.BLOCK_SIZE
    row, column = torch.arange(queries)[:, None] // tall, torch.arange(keys) // wide
    partial, full = (blocks[:, :, row, column] for blocks in blocks_of(block_mask, keys))
    return Graph.from_dense(kept & partial | full)
