"""Fused kernels for NVIDIA GPUs. Triton itself loads when the first kernel runs."""

import functools
import importlib.util
import os

import torch
from torch.torch_version import TorchVersion

from graphattn.core.backends import fused
from graphattn.core.backends.call import Call
from graphattn.core.backends.routed import Question
from graphattn.core.backends.table import Table
from graphattn.core.tensors.private import constant
from graphattn.core.tensors.tracing import pinned

_INSTALLED = importlib.util.find_spec("triton") is not None
_OLDEST_GPU = (8, 0)
_OLDEST_TRITON = "3.6"


def refusal(call: Call) -> str | None:
    if reason := _device_problem(call.v.device) or fused.refusal(call.v):
        return reason
    form, primitive, score = call.key
    if form == "mask" or score in ("leaky", "custom"):
        return f"it has no path for {primitive} with the score {score!r} on the form {form!r}"
    return None


def routes(asked: Question) -> bool:
    """Whether `route` can make this choice. In the interpreter, torch is the faster."""
    q = asked.q
    if not q.is_cuda or _device_problem(q.device) or fused.refusal(q):
        return False
    from graphattn.core.backends.triton import check, routing, routing_cases

    (dim,), case = pinned(q.shape[3:]), routing_cases.RoutingCase
    return dim <= routing.WIDEST_HEAD and not check.problem_of(case, q.device, q.dtype, dim)


def route(asked: Question) -> tuple[torch.Tensor, torch.Tensor]:
    from graphattn.core.backends.triton.routing import KERNEL

    members, ranking = KERNEL.results(asked, asked.q)
    return members, ranking


def paths() -> Table:
    from graphattn.core.backends.triton.check import PATHS

    return PATHS


def status() -> str:
    """One line on what works here or why not. With a GPU it runs the first-use check."""
    if not torch.cuda.is_available():
        if not _INSTALLED:
            return "unavailable: there is no CUDA GPU, and Triton is not installed"
        if _interpreting():
            return "no CUDA GPU; TRITON_INTERPRET=1 runs the kernels on the CPU, slowly, for tests"
        return "unavailable: there is no CUDA GPU"
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := _device_problem(device) or fused.torch_problem():
        return f"unavailable: {reason}"
    from graphattn.core.backends.triton import check

    name = torch.cuda.get_device_name(device)
    if failures := check.survey(device):
        return f"failed its check on {name}, so auto uses torch instead: {'; '.join(failures)}"
    return f"works on {name}: the presets' kernels agree with torch"


@constant
def _device_problem(device: torch.device) -> str | None:
    if not _INSTALLED:
        return "Triton is not installed (it comes with torch's CUDA builds for Linux)"
    if device.type != "cuda" and not (device.type == "cpu" and _interpreting()):
        return f"it runs on CUDA, or on the CPU with TRITON_INTERPRET=1, got tensors on {device}"
    if (reason := _version_problem()) or device.type == "cpu":
        return reason
    if torch.version.hip or not torch.cuda.is_available():
        return "it needs an NVIDIA GPU"
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
        return f"it needs compute capability 8.0 or newer, got {capability[0]}.{capability[1]}"
    return None


@functools.cache
def _version_problem() -> str | None:
    import triton

    if TorchVersion(triton.__version__) < _OLDEST_TRITON:
        return f"it needs Triton {_OLDEST_TRITON} or newer, got {triton.__version__}"
    return None


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
