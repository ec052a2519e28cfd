"""Checks on the tensors that users hand to builders and primitives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphattn.core.tensors.precision import autocasting
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError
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
    """`check_grid`, which here pins the symbolic sizes of a traced tensor's shape."""
    sizes: Any = grid if isinstance(grid, tuple | list) else [grid]
    if torch.compiler.is_compiling() or any(isinstance(size, torch.SymInt) for size in sizes):
        return pinned(sizes)
    return check_grid(grid)


def check_mask(mask: object, nodes: Sequence[int], name: str = "the padding mask") -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"a padding mask is a boolean tensor, True for real nodes, got {given}")
    if tuple(mask.shape[1:]) != tuple(nodes):
        sizes = ", ".join(map(str, nodes))
        raise InputError(f"{name} must have shape (batch, {sizes}), got {tuple(mask.shape)}")
    return mask


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise InputError(f"{name} is on {tensor.device} but {other_name} is on {other.device}")


def check_alike(name: str, tensor: Tensor, other_name: str, other: Tensor, *axes: str) -> None:
    """Refuse another device, other sizes on the named `axes` and, without autocast, dtype."""
    check_device(name, tensor, other_name, other)
    for axis in axes:
        if tensor.shape[_AXES.index(axis)] != other.shape[_AXES.index(axis)]:
            raise InputError(
                f"{name} and {other_name} must agree in ({', '.join(axes)}), "
                f"got {tuple(tensor.shape)} and {tuple(other.shape)}"
            )
    features = tensor.ndim == other.ndim == 4
    if features and tensor.dtype != other.dtype and not autocasting(tensor.device):
        raise InputError(f"{name} is {tensor.dtype} but {other_name} is {other.dtype}")


def check_groups(name: str, tensor: Tensor, other_name: str, heads: int) -> None:
    """Refuse heads that cannot each serve an equal group of `heads`."""
    if heads % tensor.shape[1]:
        raise InputError(
            f"the number of heads of {name} must divide that of {other_name}, "
            f"got {tensor.shape[1]} and {heads}"
        )


def check_planes(tensors: dict[str, Tensor], v: Tensor, heads: int) -> None:
    """Each of `tensors` is for the batch of `v` and for `heads` heads, or the same for all."""
    for name, tensor in tensors.items():
        if any(
            tensor.shape[axis] != 1 and tensor.shape[axis] != size
            for axis, size in enumerate((v.shape[0], heads))
        ):
            raise InputError(
                f"{name} is for (batch, heads) = {tuple(tensor.shape[:2])} "
                f"but v has {(v.shape[0], heads)}"
            )
