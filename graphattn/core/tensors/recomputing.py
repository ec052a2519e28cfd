"""Work whose intermediate tensors are too large to keep, or to hold for a whole batch at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from graphattn.core.tensors.tracing import is_eager

BLOCK_ON_CPU, BLOCK_ELSEWHERE = 2**19, 2**23
"""The values in an intermediate tensor: few enough for a CPU's cache, enough to occupy a GPU."""


def in_blocks(work: Callable[..., Tensor], tensors: Sequence[Tensor], size: int) -> Tensor:
    """`work(*tensors)` for a few samples and heads at a time, and again in the backward pass.

    A trace or a transform gets the plain `work`. `torch.func` cannot follow a checkpoint, and with
    dynamic shapes the compiler fails on one that reads a float; it plans what to keep by itself.

    Args:
        work: It must draw no random numbers.
        tensors: Each is `(batch or 1, heads or 1, …)`. Only they are kept for the backward pass.
        size: The values in `work`'s largest tensor, for each sample and head.
    """
    if not is_eager(tensors[0]):
        return work(*tensors)
    planes = max((BLOCK_ON_CPU if tensors[0].is_cpu else BLOCK_ELSEWHERE) // max(size, 1), 1)
    samples = max(planes // max(tensor.shape[1] for tensor in tensors), 1)
    return _joined(
        [
            _joined([_recomputed(work, block) for block in _split(rows, planes, 1)], 1)
            for rows in _split(tensors, samples, 0)
        ],
        0,
    )


def _recomputed(work: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    # Before torch 2.5, a checkpoint fails on tensors without data.
    if not torch.is_grad_enabled() or (tensors[0].is_meta and torch.__version__ < "2.5"):
        return work(*tensors)
    out: Tensor = checkpoint(work, *tensors, use_reentrant=False, preserve_rng_state=False)
    return out


def _split(tensors: Sequence[Tensor], step: int, axis: int) -> list[Sequence[Tensor]]:
    if (length := max(tensor.shape[axis] for tensor in tensors)) <= step:
        return [tensors]
    count = -(-length // step)
    parts = [[x] * count if x.shape[axis] == 1 else x.split(step, axis) for x in tensors]
    return list(zip(*parts, strict=True))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
