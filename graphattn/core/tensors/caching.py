"""Plan once, then reuse: caches that keep nothing of a trace, a transform or inference mode."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from graphattn.core.tensors.private import constant, uncompiled_on_old_torch
from graphattn.core.tensors.tracing import aside, is_eager, is_exporting

P = ParamSpec("P")
Plan = TypeVar("Plan")

CACHE_SIZE = 32
_MISSING: Any = object()

EMPTIERS: list[Callable[[], None]] = []
"""What `empty_cache` calls."""

_captured: dict[int, object] = {}
"""The plans whose addresses a CUDA graph holds. Nothing tells when it is gone, so they stay."""


def empty_cache() -> None:
    """Free the index tables of the patterns used so far, and the CPU kernels' idle memory.

    Nothing else changes: what is needed again is made again, and tables that a captured CUDA graph
    reads are kept.

    Examples:
        >>> import graphattn as ga
        >>> ga.empty_cache()
    """
    for empty in EMPTIERS:
        empty()


def cached(function: Callable[P, Plan]) -> Callable[P, Plan]:
    """Cache a function of hashable, positional arguments, until `empty_cache`.

    To `torch.compile`, its result is a constant.
    """
    kept = functools.lru_cache(CACHE_SIZE)(function)
    EMPTIERS.append(kept.cache_clear)

    @constant
    def plan(*args: Any) -> Plan:
        return kept(*args)

    return cast(Callable[P, Plan], plan)


def planned(function: Callable[P, Plan]) -> Callable[P, Plan]:
    """`cached`, for a function that returns tensors."""
    build: Callable[..., Plan] = function
    kept = cached(lambda *args: aside(build, *args))

    @constant
    def plan(*args: Any) -> tuple[Plan]:
        # Fake tensors must not outlive their trace. An export takes real ones, as constants.
        if type(torch.empty(0)) is not torch.Tensor and not is_exporting():
            return (build(*args),)
        return (outlive_capture(kept(*args)),)

    @uncompiled_on_old_torch
    def unpacked(*args: Any) -> Plan:
        """After a break in its graph, `torch.compile` takes a bare tensor for another constant."""
        return plan(*args)[0]

    return cast(Callable[P, Plan], unpacked)


def outlive_capture(plan: Plan) -> Plan:
    """`plan`, which is kept for good if a CUDA graph is being captured, as each replay reads it."""
    on_cuda = not torch.compiler.is_compiling() and torch.cuda.is_initialized()
    if on_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(plan)] = plan
    return plan


def lasting(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy that a training step can keep if it was made in inference mode."""
    if torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


class Plans:
    """The latest things that were derived from one graph. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, ()

    def get(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """`make()`, which must carry no gradient, made once for each `key`."""
        plan: Plan = self._kept.get(key, _MISSING)
        if plan is _MISSING:
            if not is_eager():
                return make()
            with torch.inference_mode(False):  # or a training step could not save the tensors
                self._kept[key] = plan = make()
            for oldest in list(self._kept)[:-CACHE_SIZE]:
                self._kept.pop(oldest, None)
        return outlive_capture(plan)
