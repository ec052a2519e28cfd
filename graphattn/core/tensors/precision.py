"""Dtypes, autocast and TF32."""

import contextlib

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are taken: float32 or better."""
    return dtype if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def autocasting(device: torch.device) -> bool:
    if (kind := device.type) not in ("cpu", "cuda", "mps"):
        return False
    if hasattr(torch, "get_autocast_dtype"):
        return bool(torch.is_autocast_enabled(kind))
    on_cuda = kind == "cuda" and torch.is_autocast_enabled()  # torch 2.3
    return bool(torch.is_autocast_cpu_enabled() if kind == "cpu" else on_cuda)


def autocast(x: Tensor) -> Tensor:
    """`x` as autocast hands it to `scaled_dot_product_attention`: narrowed, unless float64."""
    castable = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    if not castable or not autocasting(x.device):
        return x
    if hasattr(torch, "get_autocast_dtype"):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x.to(torch.get_autocast_cpu_dtype() if x.is_cpu else torch.get_autocast_gpu_dtype())


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def tf32_allowed() -> bool:
    """Whether the user lets float32 products on CUDA round their inputs to TF32."""
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):  # reading the old switch can then raise
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)
