"""`nn.Linear`, on the faster of torch's two matrix libraries.

Torch multiplies float32 matrices with MKL, which runs at half speed on AMD's AVX-512 processors.
There this layer uses oneDNN, which torch also ships. `torch.backends.mkldnn.enabled = False`
turns that off.
"""

import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.backends.fused import is_exporting, is_transformed, watched
from graphattn.graphs.numerics import autocasting

_LEAST_MULTIPLY_ADDS = 2**22  # below this, oneDNN's set-up costs more than it saves


def _mkl_is_slow() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    info = Path("/proc/cpuinfo")
    vendor = info.read_text() if info.is_file() else platform.processor()
    return "AuthenticAMD" in vendor and torch.backends.cpu.get_cpu_capability() == "AVX512"


PREFER_ONEDNN = _mkl_is_slow()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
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
        product = nn.functional.linear if torch.is_grad_enabled() else _product
        rows, inputs = d_out.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        wanted = ctx.needs_input_grad
        return (
            product(rows, weight.T).view(x.shape) if wanted[0] else None,
            product(rows.T, inputs.T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if PREFER_ONEDNN and self._suits_onednn(input):
            out: Tensor = _OneDNNLinear.apply(input, self.weight, self.bias)
            return out
        return super().forward(input)

    def _suits_onednn(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or is_exporting() or is_transformed():
            return False
        plain = type(x) is Tensor and type(self.weight) is nn.Parameter
        return (
            plain
            and not watched()
            and x.is_cpu
            and self.weight.is_cpu
            and x.dtype == self.weight.dtype == torch.float32
            and x.ndim > 1
            and x.shape[-1] == self.in_features
            and x.numel() * self.out_features >= _LEAST_MULTIPLY_ADDS
            and self.weight.is_contiguous()
            and bool(torch.backends.mkldnn.enabled)
            and not autocasting(x.device)
        )
