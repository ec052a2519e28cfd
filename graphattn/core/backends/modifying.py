"""A call's `score_mod` in plain torch, and on a call whose nodes or heads are numbered anew."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call
from graphattn.core.scores.traced import Traced, on_pairs
from graphattn.core.scores.tracing import trace_score


def modified(call: Call, scores: Tensor, live: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """`(batch, heads, …)` scores after the call's `score_mod`. The rest broadcast to them."""
    if call.score_mod is None:
        return scores
    ones = (1,) * (scores.ndim - 2)
    sample, head = (torch.arange(count, device=scores.device) for count in scores.shape[:2])
    indices = sample.view(-1, 1, *ones), head.view(-1, *ones), query, key
    return on_pairs(call.score_mod, scores, live, *indices)


def sinks_of(call: Call, ndim: int) -> Tensor | None:
    """The call's sinks, to broadcast against `(batch, heads, …)` of `ndim` axes."""
    return None if call.sinks is None else call.sinks.view(call.heads, -1, *(1,) * (ndim - 3))


def renumbered(call: Call, former: Callable[[Any, Any, Any], tuple[Any, ...]]) -> Traced | None:
    """The call's `score_mod` for new numbers. `former(h, q_idx, kv_idx)` gives the old ones."""
    if (mod := call.score_mod) is None:
        return None
    return trace_score(lambda score, b, h, i, j: mod(score, b, *former(h, i, j)), call.v)
