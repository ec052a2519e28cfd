"""NATTEN's description of a neighbourhood, checked, and the pattern that it stands for."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Grid
from graphattn.core.forms.blocks import Blocks, lay_out
from graphattn.core.tensors.caching import cached
from graphattn.core.tensors.checks import check_floating
from graphattn.core.tensors.private import constant
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, by, check_count
from graphattn.patterns import neighbourhood_1d

Sizes = int | Sequence[int]
Flags = bool | Sequence[bool] | None

HEADS_LAST = "batch, {}, heads, head_dim"
HEADS_FIRST = "batch, heads, {}, head_dim"
"""Layouts, as messages write them. The braces stand for the axes of the grid."""

_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class Window(NamedTuple):
    """Each field has one value for each axis."""

    kernel_size: Grid
    stride: Grid
    dilation: Grid
    is_causal: tuple[bool, ...]

    @property
    def ndim(self) -> int:
        return len(self.kernel_size)

    @property
    def cells(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def extent(self) -> Grid:
        """The smallest grid that it fits."""
        return tuple([k * d for k, d in zip(self.kernel_size, self.dilation, strict=True)])

    @property
    def rpb_shape(self) -> Grid:
        return tuple([2 * size - 1 for size in self.kernel_size])

    def grid_of(self, name: str, tensor: object, layout: str) -> Grid:
        """The grid of `tensor`, which must have `layout`."""
        axes = layout.format(_AXES[self.ndim])
        shape = check_layout(name, tensor, axes)
        start = layout.split(", ").index("{}")
        sizes = shape[start : start + self.ndim]  # tensors, in the trace that fvcore counts
        return pinned([int(size) if isinstance(size, Tensor) else size for size in sizes])

    def check_fits(self, layout: str, **tensors: object) -> Grid:
        """The grid that `tensors` share, which the window must fit."""
        (first, grid), *others = [(n, self.grid_of(n, x, layout)) for n, x in tensors.items()]
        read_as = f"read as ({layout.format(_AXES[self.ndim])})"
        for name, other in others:
            if other != grid:
                raise InputError(
                    f"{name} and {first} must have one grid, got {by(other)} and {by(grid)}, "
                    f"{read_as}"
                )
        for axis, size in enumerate(grid):
            if self.extent[axis] > size:
                rule, given = "kernel_size", str(self.kernel_size[axis])
                if self.kernel_size[axis] <= size:
                    rule, given = "kernel_size × dilation", f"{given} × {self.dilation[axis]}"
                raise InputError(
                    f"{rule} must be at most the input's size on each axis, got {given} on axis "
                    f"{axis} of the {by(grid)} grid of {first}, {read_as}"
                )
        return grid

    def on(self, grid: Grid, global_tokens: int = 0) -> Blocks:
        pattern = _pattern(self.kernel_size, self.stride, self.dilation, self.is_causal)
        return lay_out(pattern, grid, None, global_tokens)

    def bias(self, form: Blocks, rpb: object, heads: int) -> Tensor:
        """`rpb` as the pattern's bias, `(heads, variants, 1, cells)`. The stride must be 1."""
        expected = (heads, *self.rpb_shape)
        if not isinstance(rpb, Tensor) or pinned(rpb.shape) != expected:
            raise InputError(
                f"rpb must have shape (heads, then 2 × kernel_size − 1 for each axis) = "
                f"{expected}, got {_shape(rpb)}"
            )
        (index,) = tables.offset_index(form.laid, rpb.device)
        return rpb.flatten(1).index_select(1, index.flatten()).view(heads, *index.size())


def make_window(
    ndim: int, kernel_size: Sizes, stride: Sizes | None, dilation: Sizes | None, is_causal: Flags
) -> Window:
    """Each argument is one value, or one for each axis. None is the default."""
    flags = _for_each_axis("is_causal", False if is_causal is None else is_causal, ndim)
    if not all(isinstance(flag, bool) for flag in flags):
        raise InputError(f"is_causal must be True or False on each axis, got {is_causal!r}")
    window = Window(
        _sizes("kernel_size", kernel_size, ndim),
        _sizes("stride", 1 if stride is None else stride, ndim),
        _sizes("dilation", 1 if dilation is None else dilation, ndim),
        flags,
    )
    if any(step > size for step, size in zip(window.stride, window.kernel_size, strict=True)):
        raise InputError(
            f"stride must be at most kernel_size on each axis, got {window.stride} and "
            f"{window.kernel_size}"
        )
    return window


def check_layout(name: str, tensor: object, axes: str) -> Sequence[int]:
    """The shape of `tensor`, which must have a size for each of `axes`."""
    if isinstance(tensor, Tensor) and tensor.is_nested:
        raise InputError(f"{name} must be an ordinary tensor, got a nested one; pass each in turn")
    if not isinstance(tensor, Tensor) or tensor.ndim != len(axes.split(", ")):
        raise InputError(f"{name} must have shape ({axes}), got {_shape(tensor)}")
    check_floating(name, tensor)
    return tensor.shape


def check_additional(name: str, extra: object, own: Tensor, tokens_axis: int) -> None:
    """`extra` holds more tokens like those of `own`, which has them all on `tokens_axis`."""
    axes = (HEADS_LAST if tokens_axis == 1 else HEADS_FIRST).format("tokens")
    shape = check_layout(name, extra, axes)
    if any(shape[axis] != own.shape[axis] for axis in range(4) if axis != tokens_axis):
        sizes = ["any" if axis == tokens_axis else str(own.shape[axis]) for axis in range(4)]
        raise InputError(
            f"{name} must have shape ({axes}) = ({', '.join(sizes)}), got {tuple(shape)}"
        )


def _shape(given: object) -> object:
    return tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__


def _for_each_axis(name: str, value: Any, ndim: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * ndim
    if len(values) != ndim:
        raise InputError(f"{name} takes one value, or one for each axis of {ndim}, got {value!r}")
    return values


def _sizes(name: str, value: Sizes, ndim: int) -> Grid:
    return pinned([check_count(name, size) for size in _for_each_axis(name, value, ndim)])


@constant
def _pattern(kernel_size: Grid, stride: Grid, dilation: Grid, is_causal: tuple[bool, ...]) -> str:
    return _product(kernel_size, stride, dilation, is_causal)


@cached
def _product(kernel_size: Grid, stride: Grid, dilation: Grid, is_causal: tuple[bool, ...]) -> str:
    axes = [
        neighbourhood_1d(size, spacing, step, border="causal" if causal else "slide")
        for size, step, spacing, causal in zip(
            kernel_size, stride, dilation, is_causal, strict=True
        )
    ]
    return functools.reduce(operator.mul, axes)._json
