"""What the fused back ends share: which calls they cover."""

import torch

from graphattn.backends.call import Additive, Call, Dot
from graphattn.graphs.tiles import TileGraph
from graphattn.graphs.topk import TopKGraph

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def refusal(call: Call) -> str | None:
    """Why no fused kernel covers `call`, or None."""
    graph, scores = call.graph, call.scores
    if not hasattr(torch.library, "custom_op"):
        return f"it needs torch 2.4 or newer, got {torch.__version__}"
    if is_exporting():
        return "its kernels are custom operators, which do not export"
    if _transformed():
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


def is_exporting() -> bool:
    if hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting():
        return True
    return bool(torch.jit.is_tracing())


def _transformed() -> bool:
    if torch.compiler.is_compiling():
        return False
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or bool(torch._C._are_functorch_transforms_active())
