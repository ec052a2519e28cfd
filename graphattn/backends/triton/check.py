"""The first-use check: no kernel serves a GPU before it has agreed with `torch` there."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from graphattn.backends import torch as plain_torch
from graphattn.backends.call import Call
from graphattn.backends.fused import tf32_allowed
from graphattn.backends.triton.cases import PRESET_CASES, Case, TileCase, TopKCase, fields_like
from graphattn.graphs.caching import constant
from graphattn.graphs.tiles import TileGraph

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""How far a result may be from float64's, relative to its norm. TF32 gets float16's."""

_outcomes: dict[tuple[object, ...], str | None] = {}


def problem(call: Call, dtype: torch.dtype) -> str | None:
    """Why the kernels for `call` cannot be trusted on its device, or None."""
    for fields in fields_like(call):
        if reason := _problem(isinstance(call.graph, TileGraph), call.v.device, dtype, *fields):
            return reason
    return None


def survey(device: torch.device) -> list[str]:
    """What goes wrong with the kernels of the presets, in mixed and in full precision."""
    dtypes = (torch.bfloat16, torch.float32)
    reasons = (_outcome(case, device, dtype) for case in PRESET_CASES for dtype in dtypes)
    return [reason for reason in reasons if reason]


@constant
def _problem(tiled: bool, device: torch.device, dtype: torch.dtype, *fields: Any) -> str | None:
    return _outcome(TileCase(*fields) if tiled else TopKCase(*fields), device, dtype)


def _outcome(case: Case, device: torch.device, dtype: torch.dtype) -> str | None:
    tf32 = dtype == torch.float32 and tf32_allowed()
    key = (case, device, dtype, tf32)
    if key not in _outcomes:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its first-use check cannot run while a CUDA graph is captured; warm up first"
        # Autocast, inference mode, checkpointing's hooks and tracing all belong to a thread, so a
        # new one neither feels the caller's nor disturbs them.
        tolerance = _TOLERANCES[torch.float16 if tf32 else dtype]
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(_fault, case, device, dtype, tolerance).result()
        _outcomes[key] = reason = fault and f"{case.title()} in {dtype} on {device} {fault}"
        if reason:
            message = f'the Triton kernel for {reason}; backend="auto" uses torch instead'
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _outcomes[key]


def _fault(case: Case, device: torch.device, dtype: torch.dtype, tolerance: float) -> str | None:
    try:
        from graphattn.backends.triton import ops

        found = _results(lambda call: ops.run(call, dtype), case, device, dtype, torch.float32)
        expected = _results(plain_torch.run, case, device, torch.float64, torch.float64)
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
    run: Callable[[Call], Tensor],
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

    out = run(case.call(draw))
    inputs, d_out = list(leaves), draw(*out.shape).detach().to(out.dtype)
    with torch.autograd.set_multithreading_enabled(False):  # the device's thread may be the caller
        gradients = torch.autograd.grad(out, inputs, d_out, materialize_grads=True)
    return [x.detach().double() for x in (out, *gradients)]
