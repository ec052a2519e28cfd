"""From the name of a device to one that this machine has."""

import re

import torch

from graphattn.errors import InputError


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
