"""Hiding what padded tokens hold."""

import torch
from torch import Tensor


def zeroed(x: Tensor, mask: Tensor | None) -> Tensor:
    """`(batch, heads, nodes, …)` with zeros where `mask`, `(batch, nodes)`, is False.

    Multiplying by the mask would let a NaN through.
    """
    if mask is None:
        return x
    return torch.where(mask[:, None, :, None] if x.ndim == 4 else mask[:, None], x, 0)
