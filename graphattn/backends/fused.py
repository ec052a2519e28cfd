"""What the fused back ends share: which calls they cover, and how a kernel becomes an operator."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, Dot
from graphattn.graphs.tiles import TileGraph
from graphattn.graphs.topk import TopKGraph

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class TopKSettings(NamedTuple):
    picks: int
    symmetrize: str
    self_loops: bool
    binary: bool


def refusal(call: Call) -> str | None:
    """Why no fused kernel covers `call`, or None."""
    graph, scores = call.graph, call.scores
    if problem := torch_problem():
        return problem
    if is_exporting():
        return "its kernels are custom operators, which do not export"
    if is_transformed():
        return "its kernels do not support forward-mode derivatives or torch.func transforms"
    if call.v.dtype not in DTYPES:
        return f"it takes float32, bfloat16 and float16, got {call.v.dtype}"
    if call.dropout:
        return "it has no attention dropout"
    if isinstance(graph, TileGraph) and isinstance(scores, Dot):
        return None
    if not (isinstance(graph, TopKGraph) and isinstance(scores, Additive)):
        return "it fuses only pattern + dot and Top-k + gat"
    if not graph.plain:
        return "its Top-k has no pattern, padding mask, global tokens or dilation"
    if graph.q.shape[:2] != call.v.shape[:2] or graph.q.dtype not in DTYPES:
        return "its Top-k needs a q for each sample and head of v, in float32 or a narrower type"
    return None


def torch_problem() -> str | None:
    if hasattr(torch.library, "custom_op"):
        return None
    return f"it needs torch 2.4 or newer, got {torch.__version__}"


def tf32_allowed() -> bool:
    """Whether the user lets float32 products on CUDA round their inputs to TF32."""
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):  # reading the old switch can then raise
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def watched() -> bool:
    """Whether a tool such as a FLOP counter follows the operations. It cannot see into ours."""
    return not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack() > 0


def is_exporting() -> bool:
    if hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting():
        return True
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def new_features(like: Tensor, batch: int | None = None) -> Tensor:
    """An empty `(batch, heads, nodes, dim)` whose heads join without a copy."""
    size = like.shape if batch is None else (batch, *like.shape[1:])
    return like.new_empty_strided(size, feature_strides(like))


def feature_strides(like: Tensor) -> tuple[int, ...]:
    _, heads, nodes, dim = like.shape
    return nodes * heads * dim, dim, heads * dim, 1


def define_op(
    name: str,
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    keep: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> None:
    """Define `torch.ops.graphattn.<name>`. Without `backward`, differentiating it raises.

    `torch.library.custom_op` would do, but its first call spends seconds importing the compiler.
    """
    qualified = f"graphattn::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(
        qualified, backward or _no_second_derivative, setup_context=keep
    )


def _no_second_derivative(*args: object) -> NoReturn:
    raise RuntimeError('the fused kernels have no second derivative; use backend="torch"')


def is_transformed() -> bool:
    if torch.compiler.is_compiling():
        return False
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or bool(torch._C._are_functorch_transforms_active())
