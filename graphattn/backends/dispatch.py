"""Choosing the back end for a call."""

import logging
from types import ModuleType

import torch
from torch import Tensor

from graphattn.backends import dgl, numba, reference, triton
from graphattn.backends import torch as plain_torch
from graphattn.backends.call import Call
from graphattn.errors import InputError, check_choice
from graphattn.graphs.edges import EdgeGraph
from graphattn.graphs.numerics import no_autocast

BACKENDS: dict[str, ModuleType] = {
    "reference": reference,
    "torch": plain_torch,
    "dgl": dgl,
    "numba": numba,
    "triton": triton,
}

_log = logging.getLogger("graphattn")


def check_backend(name: str) -> None:
    check_choice("back end", name, ("auto", *BACKENDS))


def run(call: Call, backend: str) -> Tensor:
    name = choose(call, backend)
    if call.v.shape[0] == 0:  # no kernel has anything to do; torch links the empty gradients
        name = "torch"
    with no_autocast(call.v.device):
        out: Tensor = BACKENDS[name].run(call)
    return out.to(call.v.dtype)


def choose(call: Call, backend: str) -> str:
    """`backend` if it can run the call; for `auto`, the fastest that can."""
    check_backend(backend)
    if backend != "auto":
        if reason := BACKENDS[backend].refusal(call):
            raise InputError(f"the {backend!r} back end cannot run this call: {reason}")
        return backend
    for name in _faster_than_torch(call):
        if not (reason := BACKENDS[name].refusal(call)):
            return name
        if not torch.compiler.is_compiling():
            _log.debug("auto passes over %s: %s", name, reason)
    return "torch"


def _faster_than_torch(call: Call) -> tuple[str, ...]:
    if isinstance(call.graph, EdgeGraph):
        return ("dgl",)
    if call.v.device.type == "cpu" and numba.pays_off(call):
        return ("numba",)
    if call.v.is_cuda and triton.pays_off(call):
        return ("triton",)
    return ()
