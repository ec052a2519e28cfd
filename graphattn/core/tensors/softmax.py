"""Softmaxes in which −∞ removes an entry."""

import math

import torch
from torch import Tensor


def masked_softmax(logits: Tensor, exists: Tensor | None, sinks: Tensor | None = None) -> Tensor:
    """A softmax over the last axis where `exists`. A row with nothing in it is zero.

    `sinks` is one more logit for each row, whose share is left out.
    """
    if exists is not None:
        logits = torch.where(exists, logits, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], dim=-1)
        return masked_softmax(logits, None)[..., :-1]
    empty = logits.detach().amax(-1, keepdim=True) == -math.inf
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def masked_logsumexp(logits: Tensor, exists: Tensor) -> Tensor:
    """Over the last axis, which is kept. A row with nothing in it is −∞."""
    logits = torch.where(exists, logits, -math.inf)
    empty = logits.detach().amax(-1, keepdim=True) == -math.inf
    return logits.masked_fill(empty, 0).logsumexp(-1, keepdim=True).masked_fill(empty, -math.inf)


def log_weights(weights: Tensor) -> Tensor:
    """The logarithm, with −∞ and a zero gradient where the weight is zero."""
    zero = weights <= 0
    return weights.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)


def segment_softmax(
    logits: Tensor, segment: Tensor, segments: int, sinks: Tensor | None = None
) -> Tensor:
    """A softmax over the entries of the last axis that share a `segment`, and over its sink."""
    index = segment.expand_as(logits)
    lowest = logits.new_full((*logits.shape[:-1], segments), torch.finfo(logits.dtype).min)
    lowest = lowest if sinks is None else torch.maximum(lowest, sinks.detach())
    peak = lowest.scatter_reduce(-1, index, logits.detach(), "amax")
    raised = (logits - peak[..., segment]).exp()
    total = torch.zeros_like(lowest).scatter_add(-1, index, raised)
    total = total if sinks is None else total + (sinks - peak).exp()
    return raised / total.masked_fill(total == 0, 1)[..., segment]
