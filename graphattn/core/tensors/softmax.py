"""Softmaxes in which −∞ removes an entry."""

import math

import torch
from torch import Tensor


def masked_softmax(logits: Tensor, exists: Tensor | None) -> Tensor:
    """A softmax over the last axis where `exists`. A row with nothing in it is zero."""
    if exists is not None:
        logits = torch.where(exists, logits, -math.inf)
    empty = logits.detach().amax(-1, keepdim=True) == -math.inf
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def log_weights(weights: Tensor) -> Tensor:
    """The logarithm, with −∞ and a zero gradient where the weight is zero."""
    zero = weights <= 0
    return weights.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)


def segment_softmax(logits: Tensor, segment: Tensor, segments: int) -> Tensor:
    """A softmax over the entries of the last axis that share a `segment`."""
    index = segment.expand_as(logits)
    lowest = logits.new_full((*logits.shape[:-1], segments), torch.finfo(logits.dtype).min)
    peak = lowest.scatter_reduce(-1, index, logits.detach(), "amax")
    raised = (logits - peak[..., segment]).exp()
    total = torch.zeros_like(lowest).scatter_add(-1, index, raised)
    return raised / total.masked_fill(total == 0, 1)[..., segment]
