"""A converted layer's attention as one operator that `torch.compile` does not look into.

Index tables need the real grid, and routing reads its budgets from the data. Traced, they would
compile again for every image size. The backward pass runs the forward pass once more.
"""

import json
from typing import Any

import torch
from torch import Tensor

from graphattn.core.tensors.caching import cached
from graphattn.core.tensors.tracing import aside
from graphattn.fronts.conversion.diversion import Diversion

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, SymInt[] grid, "
    "str recipe, str backend"
)


@cached
def _diversion(recipe: str, backend: str) -> Diversion:
    return Diversion.on(json.loads(recipe), backend)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    causal, scale, grid, recipe, backend = settings
    diversion = _diversion(recipe, backend)
    out = diversion.attend(q, k, v, mask, 0.0, causal, scale, grid=tuple(grid) or None)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def _new_output(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


def _gradients(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    stream = torch.cuda.current_stream(q.device) if q.is_cuda else None

    def replay() -> list[Tensor]:
        with torch.cuda.stream(stream):
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            found = torch.autograd.grad(_attend(*leaves, *rest), leaves, d_out)
            return [gradient.contiguous() for gradient in found]

    return aside(replay)  # inside an operator, this thread's autograd is off


def _new_gradients(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    return *_opaque_backward(d_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6


def _operator(name: str, schema: str, run: Any, fake: Any) -> Any:
    tags = [torch.Tag.cudagraph_unsafe]
    made = torch.library.custom_op(name, run, mutates_args=(), schema=schema, tags=tags)
    made.register_fake(fake)
    return made


opaque = _operator("graphattn::converted", f"({_ARGUMENTS}) -> Tensor", _attend, _new_output)
_opaque_backward = _operator(
    "graphattn::converted_backward",
    f"(Tensor d_out, {_ARGUMENTS}) -> Tensor[]",
    _gradients,
    _new_gradients,
)
opaque.register_autograd(_backward, setup_context=_keep)
