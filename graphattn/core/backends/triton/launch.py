"""Handing tensors to a kernel, and starting it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from graphattn.core.backends.fused import new_features
from graphattn.core.tensors.precision import tf32_allowed

Function = TypeVar("Function", bound=Callable[..., Any])

INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)

STAGES = 1
"""No prefetching: the loops are short, and shared memory stays small at any head size."""
_SMALLEST_BLOCK = 16  # of a tensor-core product
_LARGEST_BLOCK = 64
_WIDEST_VECTOR = 8


End: TypeAlias = None
"""The last field of a tuple that holds `Features`. Without it, Triton 3.6 forgets their constants
inside a loop: it renews a tuple's type only when it sets one of that tuple's own fields."""


class Features(NamedTuple):
    """A `(batch, heads, nodes, dim)` tensor whose last stride is 1.

    The strides are `varying`, and count in `unit`s of elements, which load as one vector.
    """

    data: Tensor
    sample_stride: int
    head_stride: int
    node_stride: int
    unit: tl.constexpr
    dim: tl.constexpr


class Numbers(NamedTuple):
    """A `(batch or 1, heads or 1, count, …)` tensor. The strides are `varying`, and count items."""

    data: Tensor
    sample_stride: int
    head_stride: int


@dataclass(frozen=True)
class Plan:
    """What a kernel is compiled for. A head of any size is walked in chunks of `chunk`."""

    chunk: int
    key_chunks: int
    value_chunks: int
    precision: str


def step(function: Function) -> Function:
    """Make a function that kernels can call."""
    jitted: Function = triton.jit(function)
    return jitted


def kernel(*sizes: str) -> Callable[[Callable[..., None]], Any]:
    """Make a kernel for `launch`. A new value of one of the `sizes` does not compile it anew."""
    return lambda function: triton.jit(function, do_not_specialize=list(sizes))


def plan_fields(q: Tensor, v: Tensor) -> tuple[int, int, int, str]:
    chunk = block_size(max(q.shape[-1], v.shape[-1]))
    return chunk, blocks(q.shape[-1], chunk), blocks(v.shape[-1], chunk), precision(v.dtype)


def precision(dtype: torch.dtype) -> str:
    """Three TF32 products make one of nearly float32's precision. Narrower types ignore this."""
    return "tf32x3" if dtype == torch.float32 and not tf32_allowed() else "tf32"


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """The interpreter would multiply the bits of bfloat16 as integers."""
    return torch.float32 if INTERPRETED and dtype == torch.bfloat16 else dtype


def features(x: Tensor) -> Features:
    if x.stride(-1) != 1:
        x = new_features(x).copy_(x)
    strides = [x.stride(axis) * (x.shape[axis] > 1) for axis in range(3)]
    unit = math.gcd(_WIDEST_VECTOR, x.shape[3], *strides)
    sample, head, node = (varying(stride // unit) for stride in strides)
    return Features(x, sample, head, node, tl.constexpr(unit), tl.constexpr(x.shape[3]))


def numbers(x: Tensor) -> Numbers:
    if not x.is_contiguous() or x.data_ptr() % 16:  # Triton compiles apart for an odd address
        x = x.clone(memory_format=torch.contiguous_format)
    batch, heads, count, *_ = x.shape
    return Numbers(x, varying(heads * count * (batch > 1)), varying(count * (heads > 1)))


def varying(number: int) -> int:
    """`number` as a field of a tuple, for `steps.known` to read, so that no value compiles anew.

    Triton compiles apart for a 1 and for a multiple of 16, and in a tuple cannot be told not to.
    """
    return 2 * number + 3


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def block_size(count: int, largest: int = _LARGEST_BLOCK) -> int:
    return min(max(power_of_two(count), _SMALLEST_BLOCK), largest)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def launch(
    program: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *args: Any,
    warps: int,
    **options: int,
) -> None:
    """Only the grid's first axis may be long: CUDA ends the others at 65,535.

    `options` are Triton's, such as `maxnreg`.
    """
    if 0 in grid:
        return
    # Triton launches on the current device, wherever the tensors are. Its interpreter computes
    # with NumPy, which warns of the infinities that masked lanes hold.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device.index):
        program[grid](*args, num_warps=warps, **{"num_stages": STAGES, **options})
