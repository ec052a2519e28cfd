"""Small numerical steps that graphs and back ends share."""

import contextlib
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or better."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def autocasting(device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda", "mps"):
        return False
    if hasattr(torch, "get_autocast_dtype"):
        return bool(torch.is_autocast_enabled(device.type))
    on_cuda = device.type == "cuda" and torch.is_autocast_enabled()  # torch 2.3
    return bool(torch.is_autocast_cpu_enabled() if device.type == "cpu" else on_cuda)


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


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


def resample(table: Tensor, old: Sequence[int], new: Sequence[int], axis: int = -1) -> Tensor:
    """Interpolate, linearly on each of its axes, a grid that is flattened into `axis`."""
    if tuple(old) == tuple(new):
        return table
    table = table.movedim(axis, -1).unflatten(-1, tuple(old))
    for size in reversed(new):
        lines = table.reshape(-1, 1, table.shape[-1])
        table = F.interpolate(lines, size, mode="linear").reshape(*table.shape[:-1], size)
        table = table.movedim(-1, -len(new))
    return table.flatten(-len(new)).movedim(-1, axis)


def resample_pairs(table: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """`resample` for a table `(…, cells, cells)`, along both of its grids."""
    return resample(resample(table, old, new, -1), old, new, -2)
