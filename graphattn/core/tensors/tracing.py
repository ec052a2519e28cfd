"""Telling a plain call from one that is compiled, exported or transformed."""

import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from graphattn.core.tensors.private import is_transformed, watched
from graphattn.errors import InputError

Result = TypeVar("Result")


def is_exporting() -> bool:
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def is_eager(tensor: Tensor | None = None) -> bool:
    """Whether operations simply run, on real tensors, with nothing looking on."""
    if torch.compiler.is_compiling() or watched() or is_transformed():
        return False
    return tensor is None or type(tensor) in (Tensor, nn.Parameter)


def pinned(sizes: Iterable[int]) -> tuple[int, ...]:
    """Sizes as plain numbers, where a trace made them symbolic. Index tables need real ones.

    `torch.compile` compiles again for other sizes. A trace or an ONNX file would not notice them,
    and would use these tables, so both are refused.
    """
    plain, compiling = [], torch.compiler.is_compiling()
    for size in sizes:
        if compiling or type(size) is not int:
            _check_fixed(size)
        plain.append(operator.index(size))
    return tuple(plain)


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise InputError(
            "torch.jit.trace is not supported; use torch.export, torch.compile or "
            "torch.onnx.export(..., dynamo=True)"
        )


def _check_fixed(size: Any) -> None:
    refuse_jit_trace()
    if is_exporting() and not torch.fx.experimental.symbolic_shapes.has_static_value(size):
        raise InputError(
            "attention is planned for its sizes, so only the batch can be dynamic in an export; "
            "export once for each height, width or length"
        )


def aside(function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` in a new thread.

    Autocast, inference mode, the default device, checkpointing, tracing and `torch.func` all
    belong to a thread, so a new one neither feels the caller's nor disturbs them.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()
