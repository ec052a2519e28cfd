"""What the fused back ends share: when they can run at all, and the layout of their results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphattn.core.tensors import private
from graphattn.core.tensors.tracing import is_exporting

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def refusal(v: Tensor) -> str | None:
    if problem := torch_problem():
        return problem
    if is_exporting():
        return "its kernels are custom operators, which do not export"
    if private.is_transformed():
        return "its kernels do not support forward-mode derivatives or torch.func transforms"
    if v.dtype not in DTYPES:
        return f"it takes float32, bfloat16 and float16, got {v.dtype}"
    return None


def torch_problem() -> str | None:
    if hasattr(torch.library, "custom_op"):
        return private.problem()
    return f"it needs torch 2.4 or newer, got {torch.__version__}"


def new_features(like: Tensor) -> Tensor:
    """An empty `(batch, heads, nodes, dim)` whose heads join without a copy."""
    return like.new_empty_strided(like.shape, row_strides(like.shape))


def new_rows(like: Tensor, heads: int, nodes: int) -> Tensor:
    """`new_features` for other heads and nodes."""
    shape = like.shape[0], heads, nodes, like.shape[3]
    return like.new_empty_strided(shape, row_strides(shape))


def row_strides(shape: Sequence[int]) -> tuple[int, ...]:
    _, heads, nodes, dim = shape
    return nodes * heads * dim, dim, heads * dim, 1
