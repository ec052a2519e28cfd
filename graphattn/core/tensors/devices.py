"""From the name of a device to one that this machine has, and what that device lacks."""

import platform
import re
from pathlib import Path

import torch

from graphattn.errors import InputError

ON_MPS_SINCE = {
    "training": "2.4",  # the optimisers' operations on lists of tensors
    "float16": "2.5",
    "bfloat16": "2.6",
    "training in float16": "2.8",  # the loss scaler
    "compile": "2.8",
}
"""The first torch that has each on Apple's GPUs."""


def _mkl_is_slow() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    info = Path("/proc/cpuinfo")
    vendor = info.read_text() if info.is_file() else platform.processor()
    return "AuthenticAMD" in vendor and torch.backends.cpu.get_cpu_capability() == "AVX512"


MKL_IS_SLOW = _mkl_is_slow()
"""Torch multiplies matrices with MKL, which runs at half speed on AMD's AVX-512 processors."""


def pick_device(name: str, local_rank: int | None = None) -> torch.device:
    """The device called `name`. `local_rank` numbers the processes when there are several."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", name):
        raise InputError(f"unknown device {name!r}; choose from auto, cpu, cuda, cuda:N, mps")
    alone = local_rank is None
    if name == "auto":
        has_mps = alone and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if not alone and name not in ("cpu", "cuda"):
        raise InputError(f"several processes cannot share device {name}; use cuda or cpu")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("device mps is not available on this machine; use cpu")
    if not name.startswith("cuda"):
        return torch.device(name)
    index, count = int(name.partition(":")[2] or local_rank or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device cuda:{index} is not available: torch finds {count} CUDA devices")
    return torch.device("cuda", index)


def has_bfloat16(device: torch.device) -> bool:
    """Whether a GPU computes in it. torch's own answer counts emulation, as on a T4."""
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8


def check_device_has(device: torch.device, *features: str, dtype_flag: str) -> None:
    """Refuse a dtype, or one of `ON_MPS_SINCE`, that `device` lacks with this torch."""
    for feature in features if device.type == "mps" else ():
        if torch.__version__ < (since := ON_MPS_SINCE.get(feature, "0")):
            raise InputError(
                f"{feature} on mps needs torch {since} or newer, got {torch.__version__}; "
                "upgrade it, or use --device cpu"
            )
    if "bfloat16" in features and device.type != "cpu" and not has_bfloat16(device):
        raise InputError(f"{device} has no bfloat16; use {dtype_flag}float16")
