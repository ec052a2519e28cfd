"""Plan once, then reuse: a bounded cache that is safe under tracing and inference mode."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
Plan = TypeVar("Plan")

CACHE_SIZE = 32


def constant(function: Callable[P, Plan]) -> Callable[P, Plan]:
    """Have `torch.compile` call `function` while tracing and keep the result.

    This is `torch.compiler.assume_constant_result`, less the seconds it takes to import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def planned(function: Callable[P, Plan]) -> Callable[P, Plan]:
    """Cache a function of hashable, positional arguments that returns tensors."""
    build: Callable[..., Plan] = function

    @functools.lru_cache(CACHE_SIZE)
    def cached(*args: Hashable) -> Plan:
        with torch.inference_mode(False):  # or a later training step could not save the tensors
            return build(*args)

    @constant
    def plan(*args: Any) -> Plan:
        if type(torch.empty(0)) is not torch.Tensor:  # fake tensors must not outlive their trace
            return build(*args)
        return cached(*args)

    plan.__doc__ = function.__doc__
    return cast(Callable[P, Plan], plan)
