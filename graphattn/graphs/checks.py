"""Checks on the tensors that users hand to builders and primitives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphattn.errors import InputError
from graphattn.graphs.numerics import autocasting
from graphattn.patterns.limits import check_grid

_AXES = ("batch", "heads", "nodes", "head_dim")


def check_features(name: str, tensor: object, ndim: int = 4) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.ndim != ndim or 0 in tensor.shape[1:]:
        raise InputError(
            f"{name} must have shape ({', '.join(_AXES[:ndim])}), in which only batch may be 0, "
            f"got {tuple(tensor.shape)}"
        )
    check_floating(name, tensor)


def check_floating(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise InputError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


def as_grid(grid: int | Sequence[int]) -> tuple[int, ...]:
    """`check_grid`, which here lets through the symbolic sizes of a traced tensor's shape."""
    if isinstance(grid, tuple) and grid and not any(isinstance(n, float | str) for n in grid):
        return tuple(grid)
    return check_grid(grid)


def check_mask(mask: object, nodes: Sequence[int]) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"a padding mask is a boolean tensor, True for real nodes, got {given}")
    if tuple(mask.shape[1:]) != tuple(nodes):
        sizes = ", ".join(map(str, nodes))
        raise InputError(
            f"the padding mask must have shape (batch, {sizes}), got {tuple(mask.shape)}"
        )


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise InputError(f"{name} is on {tensor.device} but {other_name} is on {other.device}")


def check_alike(name: str, tensor: Tensor, other_name: str, other: Tensor, axes: int) -> None:
    """Refuse another device, other sizes on the first `axes` and, without autocast, dtype."""
    check_device(name, tensor, other_name, other)
    if tensor.shape[:axes] != other.shape[:axes]:
        raise InputError(
            f"{name} and {other_name} must agree in ({', '.join(_AXES[:axes])}), "
            f"got {tuple(tensor.shape)} and {tuple(other.shape)}"
        )
    if tensor.ndim == 4 and tensor.dtype != other.dtype and not autocasting(tensor.device):
        raise InputError(f"{name} is {tensor.dtype} but {other_name} is {other.dtype}")
