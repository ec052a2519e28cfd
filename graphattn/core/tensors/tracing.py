"""Telling a plain call from one that is compiled, exported or transformed."""

import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from graphattn.core.tensors.private import is_transformed, watched

Result = TypeVar("Result")


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is at work. Sizes are then tensors."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_exporting() -> bool:
    if hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting():
        return True
    return is_tracing()


def is_eager(tensor: Tensor | None = None) -> bool:
    """Whether operations simply run, on real tensors, with nothing looking on."""
    if torch.compiler.is_compiling() or watched() or is_transformed() or is_tracing():
        return False
    return tensor is None or type(tensor) in (Tensor, nn.Parameter)


def pinned(sizes: Iterable[int]) -> tuple[int, ...]:
    """Sizes as plain numbers, where a trace made them symbolic. Index tables need real ones."""
    return tuple([operator.index(size) for size in sizes])


def aside(function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` in a new thread.

    Autocast, inference mode, the default device, checkpointing, tracing and `torch.func` all
    belong to a thread, so a new one neither feels the caller's nor disturbs them.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()
