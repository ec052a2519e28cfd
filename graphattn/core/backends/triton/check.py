"""The first-use check: no kernel serves a GPU before it has agreed with `torch` there."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends import reference
from graphattn.core.backends import torch as plain_torch
from graphattn.core.backends.call import Call
from graphattn.core.backends.table import Path, Table
from graphattn.core.backends.triton import tile_paths, topk_paths
from graphattn.core.backends.triton.cases import PRESET_CASES, TileCase, TopKCase
from graphattn.core.backends.triton.routing_cases import RoutingCase
from graphattn.core.tensors.precision import tf32_allowed
from graphattn.core.tensors.private import constant
from graphattn.core.tensors.tracing import aside

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""How far a result may be from float64's, relative to its norm. TF32 gets float16's."""

Case = TileCase | TopKCase

_UNCHECKED = tile_paths.PATHS | topk_paths.PATHS
_outcomes: dict[tuple[object, ...], str | None] = {}


def problem(call: Call) -> str | None:
    """Why the kernels for `call` cannot be trusted on its device."""
    if call.form.kind == "ranked":
        dtype = topk_paths.dtypes(call)[0]
        return problem_of(TopKCase, call.v.device, dtype, *TopKCase.fields_like(call))
    return problem_of(TileCase, call.v.device, call.v.dtype, *TileCase.fields_like(call))


def _refusal(path: Path, call: Call) -> str | None:
    return path.refusal(call) or (problem(call) if call.v.is_cuda else None)


PATHS: Table = {
    key: path._replace(refusal=functools.partial(_refusal, path))
    for key, path in _UNCHECKED.items()
}
"""The kernels' paths, each of which refuses a GPU on which it fails the check."""


def survey(device: torch.device) -> list[str]:
    """What goes wrong with the kernels of the presets, in mixed and in full precision."""
    dtypes = (torch.bfloat16, torch.float32)
    reasons = (_outcome(case, device, dtype) for case in PRESET_CASES for dtype in dtypes)
    return [reason for reason in reasons if reason]


@constant
def problem_of(kind: Any, device: torch.device, dtype: torch.dtype, *fields: Any) -> str | None:
    """What goes wrong with the case `kind(*fields)`."""
    return _outcome(kind(*fields), device, dtype)


def _outcome(case: Case | RoutingCase, device: torch.device, dtype: torch.dtype) -> str | None:
    tf32 = dtype == torch.float32 and tf32_allowed()
    key = (case, device, dtype, tf32)
    if key not in _outcomes:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its first-use check cannot run while a CUDA graph is captured; warm up first"
        tolerance = _TOLERANCES[torch.float16 if tf32 else dtype]
        fault = aside(_fault, case, device, dtype, tolerance)
        _outcomes[key] = reason = fault and f"{case.title()} in {dtype} on {device} {fault}"
        if reason:
            message = f'the Triton kernel for {reason}; backend="auto" uses torch instead'
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _outcomes[key]


def _fault(
    case: Case | RoutingCase, device: torch.device, dtype: torch.dtype, tolerance: float
) -> str | None:
    try:
        if isinstance(case, RoutingCase):
            found, expected = case.choices(device)
        else:
            # Dense matrices stay small for any pattern, and follow dropout's rule, unlike SDPA.
            of_pattern = isinstance(case, TileCase) and case.graph == "pattern"
            trusted = reference.paths() if of_pattern else plain_torch.paths()
            found = _results(_UNCHECKED, case, device, dtype, torch.float32)
            expected = _results(trusted, case, device, torch.float64, torch.float64)
        # A norm below 1 counts as 1, since a gradient can be exactly zero.
        errors = [
            (a - b).norm() / b.norm().clamp(min=1) for a, b in zip(found, expected, strict=True)
        ]
        worst = torch.stack(errors).max().item()
    except Exception as error:
        cause = (str(error).strip().splitlines() or [""])[-1]
        return f"fails to run ({type(error).__name__}: {cause})"
    if worst <= tolerance:
        return None
    return f"differs from torch (relative error {worst:.2g}, allowed {tolerance:g})"


def _results(
    paths: Table,
    case: Case,
    device: torch.device,
    feature_dtype: torch.dtype,
    other_dtype: torch.dtype,
) -> list[Tensor]:
    """The output and all gradients."""
    generator, leaves = torch.Generator().manual_seed(0), []

    def draw(*shape: int, features: bool = False) -> Tensor:
        # Quarters are exact in every dtype and so are their dot products: both sides see the same
        # ties, and Top-k must choose alike.
        values = torch.randint(-4, 5, shape, generator=generator, device="cpu") / 4
        leaf = values.to(device, feature_dtype if features else other_dtype).requires_grad_()
        leaves.append(leaf)
        return leaf

    call = case.call(draw)._replace(forced=True)
    out = paths[call.form.layout].run(call)
    inputs, d_out = list(leaves), draw(*out.shape).detach().to(out.dtype)
    with torch.autograd.set_multithreading_enabled(False):  # the device's thread may be the caller
        gradients = torch.autograd.grad(out, inputs, d_out, materialize_grads=True)
    return [x.detach().double() for x in (out, *gradients)]
