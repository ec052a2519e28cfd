"""What the fused back ends share: when they can run at all, and the layout of their results."""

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
    return like.new_empty_strided(like.shape, feature_strides(like))


def new_rows(like: Tensor, heads: int, nodes: int) -> Tensor:
    """`new_features` for other heads and nodes."""
    batch, _, _, dim = like.shape
    strides = nodes * heads * dim, dim, heads * dim, 1
    return like.new_empty_strided((batch, heads, nodes, dim), strides)


def feature_strides(like: Tensor) -> tuple[int, ...]:
    _, heads, nodes, dim = like.shape
    return nodes * heads * dim, dim, heads * dim, 1
