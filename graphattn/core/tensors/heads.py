"""Tensors whose second axis is the heads, of which there may be fewer than asked for."""

from torch import Tensor


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """`tensor` with each of its heads repeated for the group of `heads` that shares it."""
    if tensor.shape[1] == heads:
        return tensor
    sizes = (-1, -1, heads // tensor.shape[1], *tensor.shape[2:])
    return tensor[:, :, None].expand(sizes).flatten(1, 2)


def one_head(tensor: Tensor, head: int, heads: int) -> Tensor:
    """What `head` of `heads` reads, with its axis kept."""
    own = head * tensor.shape[1] // heads
    return tensor[:, own : own + 1]
