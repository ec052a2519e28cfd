"""Choosing the back end for a call."""

from types import ModuleType

import torch

from graphattn.core.backends import choices, dgl, numba, reference, triton
from graphattn.core.backends import torch as plain_torch
from graphattn.core.backends.call import Call
from graphattn.core.backends.table import Path
from graphattn.core.tensors.private import watched
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError, check_choice

BACKENDS: dict[str, ModuleType] = {
    "reference": reference,
    "torch": plain_torch,
    "dgl": dgl,
    "numba": numba,
    "triton": triton,
}
FUSED = {"cpu": "numba", "cuda": "triton"}
"""The back end that `auto` tries first on each kind of device. Then come DGL and torch."""

LARGE = 2**20
"""From so many values on, `auto` says once that a call is not fused."""


def check_backend(name: str) -> None:
    check_choice("back end", name, ("auto", *BACKENDS))


def choose(call: Call, backend: str) -> str:
    """`backend` if it can run the call; for `auto`, the fastest that can."""
    check_backend(backend)
    passed_over: dict[str, str] = {}
    if backend == "auto":
        backend = _fastest(call, passed_over)
    elif reason := refusal(call, backend):
        raise InputError(f"the {backend!r} back end cannot run this call: {reason}")
    if not torch.compiler.is_compiling():
        slow = bool(passed_over) and is_eager(call.v) and call.v.numel() >= LARGE
        slow = slow and not plain_torch.is_ordinary(call)
        choices.note(choices.Choice(backend, "/".join(call.key), passed_over), slow)
    return backend


def refusal(call: Call, backend: str) -> str | None:
    """Why `backend` cannot run `call`, or None."""
    reason: str | None = BACKENDS[backend].refusal(call)
    return reason or path_of(call, backend).refusal(call)


def fused(call: Call, backend: str) -> str | None:
    """The fused back end that `backend` stands for, if it can run `call`."""
    name = FUSED.get(call.v.device.type, "") if backend == "auto" else backend
    idle = name not in FUSED.values() or call.v.shape[0] == 0 or (watched() and not call.forced)
    return None if idle or refusal(call, name) else name


def _fastest(call: Call, passed_over: dict[str, str]) -> str:
    if call.v.device.type not in FUSED or watched():  # a FLOP counter cannot see into a kernel
        return "torch"
    for name in (FUSED[call.v.device.type], "dgl"):
        reason = BACKENDS[name].refusal(call)
        if not reason and not path_of(call, name).pays_off(call):
            continue
        if not (reason := reason or path_of(call, name).refusal(call)):
            return name
        passed_over[name] = reason
    return "torch"


def path_of(call: Call, backend: str) -> Path:
    path: Path = BACKENDS[backend].paths()[call.form.layout]
    return path
