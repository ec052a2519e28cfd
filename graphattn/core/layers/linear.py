"""`nn.Linear` on the faster of torch's two matrix libraries.

Where MKL is slow, `quickly` sends a module's linear maps to oneDNN, which torch also ships. The
modules stay plain, so they can be quantised, wrapped or hooked.
`torch.backends.mkldnn.enabled = False` turns this off.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphattn.core.tensors import private
from graphattn.core.tensors.devices import MKL_IS_SLOW
from graphattn.core.tensors.precision import autocasting
from graphattn.core.tensors.tracing import is_eager, is_exporting

_LEAST_MULTIPLY_ADDS = 2**22  # below this, oneDNN's set-up costs more than it saves


PREFER_ONEDNN = private.onednn_linear is not None and MKL_IS_SLOW


def quickly(module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`module(x)`."""
    if PREFER_ONEDNN and is_eager(x) and not is_exporting() and torch.backends.mkldnn.enabled:
        with _OnOneDNN():
            return module(x)
    return module(x)


class _OnOneDNN(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and len(args) == 3 and _suits_onednn(*args):
            return _OneDNNLinear.apply(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        type(x) is Tensor
        and type(weight) is nn.Parameter
        and x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.ndim > 1
        and weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and x.numel() * weight.shape[0] >= _LEAST_MULTIPLY_ADDS
        and weight.is_contiguous()
        and not autocasting(x.device)
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = private.onednn_linear(x, weight, bias, "none", [], "")
    return out


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # For a second derivative, the backward pass must itself be differentiable.
        product = F.linear if torch.is_grad_enabled() else _product
        rows, inputs = d_out.reshape(-1, len(weight)).contiguous(), x.flatten(0, -2).contiguous()
        wanted = ctx.needs_input_grad
        return (
            product(rows, weight.T).view(x.shape) if wanted[0] else None,
            product(rows.T, inputs.T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
