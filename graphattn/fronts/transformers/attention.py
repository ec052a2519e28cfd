"""The function for transformers' `AttentionInterface`: what eager attention gives, faster."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import attention
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.precision import widened
from graphattn.core.tensors.softmax import masked_softmax
from graphattn.core.tensors.tracing import refuse_jit_trace
from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Grid, adding, additive
from graphattn.fronts.sdpa import scaled_dot_product_attention
from graphattn.fronts.transformers.masks import LazyMask, Rule

LEAST_QUERIES, LEAST_PAIRS = 64, 512**2
"""Below either, there is too little to skip."""

NOT_FOR_ATTENTION = frozenset(
    {
        *("sliding_window", "position_ids", "cache_position", "seq_idx"),  # the mask has these
        *("deterministic", "max_length_q", "max_length_k"),  # hints for flash attention
        *("use_cache", "return_dict", "labels", "shift_labels", "num_items_in_batch"),
        *("logits_to_keep", "token_type_ids", "interpolate_pos_encoding"),
    }
)
"""Keywords that models pass down, as they do all that begin with `output_`."""


class InImage(NamedTuple):
    """What a converted ViT's layers get as their mask. No other keyword matters to those."""

    mask: Tensor | None
    grid: Grid
    output_attentions: bool | None


class Scores(NamedTuple):
    """What is done to `q·k`, in this order."""

    scale: float
    softcap: float | None
    bias: Tensor | None
    sinks: Tensor | None

    @property
    def suit_sdpa(self) -> bool:
        return self.softcap is None and self.sinks is None


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | InImage | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `(batch, heads, tokens, dim)` to `(batch, queries, heads, dim)` and any weights."""
    refuse_jit_trace()
    q, k, v, grid = query, key, value, None
    if isinstance(attention_mask, InImage):
        attention_mask, grid, output_attentions = attention_mask
    else:
        _refuse_unknown(module, others)
    scores = Scores(
        q.shape[3] ** -0.5 if scaling is None else scaling, softcap, position_bias, s_aux
    )
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask = _rule_or_tensor(attention_mask, is_causal, q, k)
    if cu_seq_lens_q is not None and isinstance(mask, Rule):
        mask = mask.packed(cu_seq_lens_q, cu_seq_lens_k)

    diversion = getattr(module, "graphattn", None)
    if not scores.suit_sdpa or scores.bias is not None or not _may_be_full(mask, is_causal):
        diversion = None
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    dense = torch.compiler.is_compiling() or _is_short(q.shape[2], k.shape[2])

    weights = None
    if output_attentions or (dense and not scores.suit_sdpa):
        if diversion is None:
            weights = _weights(q, k, _matrix(mask), scores)
        else:
            weights = diversion.weights(q, k, v, grid, _for_sdpa(mask), scores.scale)
        weights = F.dropout(weights.to(v.dtype), dropout)
        out = weights @ with_heads(v, q.shape[1])
    elif diversion is not None:
        out = diversion.attend(q, k, v, _for_sdpa(mask), dropout, scale=scores.scale, grid=grid)
    elif scores.suit_sdpa and (dense or not q.is_cpu or not _can_skip(mask, scores)):
        causal = isinstance(mask, Rule) and mask.allow_is_causal_skip
        out, _ = sdpa_attention_forward(
            module, q, k, v, _for_sdpa(mask), dropout, scaling, causal, scores.bias
        )
        return out, None
    elif scores.suit_sdpa and (not isinstance(mask, Rule) or mask.is_full):
        out = scaled_dot_product_attention(
            q, k, v, _for_sdpa(mask), dropout, scale=scaling, enable_gqa=k.shape[1] != q.shape[1]
        )
    else:
        out = _on_graph(q, k, v, mask, scores, dropout)
    return out.transpose(1, 2).contiguous(), weights if output_attentions else None


def _is_short(queries: int, keys: int) -> bool:
    return queries < LEAST_QUERIES or queries * keys < LEAST_PAIRS


def _refuse_unknown(module: object, keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in NOT_FOR_ATTENTION and not name.startswith("output_"):
            raise InputError(
                f"{type(module).__name__} passes the keyword {name!r} to its attention, and "
                "graphattn does not know what it does. Leave it out of the model's arguments, or "
                "use the model's default attn_implementation"
            )


def _rule_or_tensor(mask: object, is_causal: bool, q: Tensor, k: Tensor) -> Rule | Tensor:
    shape = batch, _, queries, keys = q.shape[0], 1, q.shape[2], k.shape[2]
    if isinstance(mask, LazyMask):
        return mask.rule if mask.built is None and mask.rule.shape == shape else mask.build()
    if isinstance(mask, Tensor):
        return mask[:, None, None].bool() if mask.ndim == 2 else mask  # flash attention's form
    if mask is not None:
        raise InputError(f"an attention mask must be a tensor, got {type(mask).__name__}")
    causal = bool(is_causal and queries > 1)
    functions = masking_utils.bidirectional_mask_function, masking_utils.causal_mask_function
    return Rule(
        batch_size=batch,
        q_length=queries,
        kv_length=keys,
        device=q.device,
        mask_function=functions[causal],
        allow_is_causal_skip=causal,
        allow_is_bidirectional_skip=not causal,
    )


def _may_be_full(mask: Rule | Tensor, is_causal: bool) -> bool:
    """Whether a converted layer's graph applies. The graph itself looks into a tensor."""
    return mask.is_full if isinstance(mask, Rule) else not is_causal


def _can_skip(mask: Rule | Tensor, scores: Scores) -> bool:
    if not isinstance(mask, Rule) or mask.is_full:
        return scores.bias is None and _for_sdpa(mask) is not None
    return scores.bias is not None or not mask.needs_no_matrix()


def _for_sdpa(mask: Rule | Tensor) -> Tensor | None:
    return mask.for_sdpa() if isinstance(mask, Rule) else mask


def _matrix(mask: Rule | Tensor) -> Tensor | None:
    return mask.additive() if isinstance(mask, Rule) else mask


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    """`(batch, heads, queries, keys)`: the definition."""
    logits = widened(q @ with_heads(k, q.shape[1]).mT) * scores.scale
    if scores.softcap is not None:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    if scores.bias is not None:
        logits = logits + scores.bias
    if mask is not None:
        logits = logits + additive(mask, q, k)
    if scores.sinks is None:
        return masked_softmax(logits, None)
    sinks = scores.sinks.to(logits.dtype).view(-1, 1, 1).expand(*logits.shape[:3], 1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


def _on_graph(
    q: Tensor, k: Tensor, v: Tensor, mask: Rule | Tensor, scores: Scores, dropout: float
) -> Tensor:
    softcap, bias = scores.softcap, scores.bias
    if isinstance(mask, Rule):
        graph = mask.graph()
    else:
        terms = additive(mask, q, k)
        seen = terms != -math.inf
        graph = Graph.from_dense(seen.expand(-1, -1, q.shape[2], k.shape[2]))
        if terms.requires_grad or terms.where(seen, 0).any():
            bias = terms if bias is None else bias + terms
    biased = adding(bias)

    def capped(score: Tensor, *indices: Tensor) -> Tensor:
        assert softcap is not None
        score = softcap * torch.tanh(score / softcap)
        return score if biased is None else biased(score, *indices)

    return attention(
        *(q, k, v, graph),
        dropout=dropout,
        scale=scores.scale,
        score_mod=biased if softcap is None else capped,
        sinks=scores.sinks,
    )
