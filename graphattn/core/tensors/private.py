"""Every private name of torch that graphattn uses. Each is probed, and may be missing."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_missing: list[str] = []


def _find(path: str, *, fusion_needs_it: bool = False) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except (AttributeError, RuntimeError):
        if fusion_needs_it:
            _missing.append(f"torch.{path}")
        return None


_dispatch_modes = _find("_C._len_torch_dispatch_stack", fusion_needs_it=True)
_transforms_active = _find("_C._are_functorch_transforms_active", fusion_needs_it=True)
_has_levels = _find("autograd.forward_ad._current_level", fusion_needs_it=True) is not None
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_next_node_number = _find("_C._autograd._get_sequence_nr")
_running_node = _find("_C._current_autograd_node")
_running_pass = _find("_C._current_graph_task_id")
_unguarded_vmap = _find("_functorch.vmap._flat_vmap.__wrapped__")

onednn_linear = _find("ops.mkldnn._linear_pointwise")


def problem() -> str | None:
    """Why fused kernels cannot tell when they are safe to run on this torch, or None."""
    return f"this torch lacks {', '.join(_missing)}" if _missing else None


def watched() -> bool:
    """Whether a tool such as a FLOP counter follows the operations. It cannot see into ours."""
    if torch.compiler.is_compiling():
        return False
    return _dispatch_modes is None or _dispatch_modes() > 0


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode derivatives are at work, or may be."""
    if torch.compiler.is_compiling():
        return False
    if _transforms_active is None or not _has_levels:
        return True
    return torch.autograd.forward_ad._current_level >= 0 or bool(_transforms_active())


def all_true(truths: torch.Tensor, rule: str) -> bool:
    """`truths.all()`, also under `vmap`. A trace gets True, and fails with `rule` when it runs."""
    if torch.compiler.is_compiling() or truths.is_meta or type(truths) is not torch.Tensor:
        torch._assert_async(truths.all(), rule)
        return True
    return bool(torch._is_all_true(truths))


def vmap(function: Callable[..., Any], in_dims: Any = 0) -> Callable[..., Any]:
    """`torch.vmap`. Before torch 2.5, that needlessly refuses to run inside a checkpoint."""
    if _unguarded_vmap is None:
        return torch.vmap(function, in_dims)
    internals = _find("_functorch.vmap")
    internals.lazy_load_decompositions()

    def mapped(*args: Any) -> Any:
        inputs = internals._process_batched_inputs(in_dims, args, function)
        return _unguarded_vmap(function, *inputs, 0, "error")

    return mapped


def as_subclass(tensor: torch.Tensor, kind: type[torch.Tensor]) -> Any:
    """`Tensor.as_subclass` gives a view, whose base `torch.compile` would try to read."""
    return torch.Tensor._make_subclass(kind, tensor)


def is_profiling() -> bool:
    return bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", False))


def constant(function: Function) -> Function:
    """Have `torch.compile` call `function` while tracing and keep the result.

    This is `torch.compiler.assume_constant_result`, less the seconds it takes to import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled_on_old_torch(function: Function) -> Function:
    """Before 2.11, `torch.compile` misreads a named tuple's properties, so it must step around us.

    This is `torch.compiler.disable`, less the seconds it takes to import.
    """
    return function if torch.__version__ >= "2.11" else _find("_disable_dynamo")(function)


def saving_mode() -> object:
    """A value that changes on entering a checkpoint, of either kind."""
    hooks = object() if _saved_tensor_hooks is None else _saved_tensor_hooks(True)
    return hooks, torch.is_grad_enabled()


def next_node_number() -> int:
    """The number of the next node that autograd records. Its backward pass counts them down."""
    return 0 if _next_node_number is None else int(_next_node_number())


def backward_place() -> tuple[int, int] | None:
    """The numbers of the backward pass that is running and of its node, if there is one."""
    if None in (_running_node, _running_pass, _next_node_number):
        return None
    number = getattr(_running_node(), "_sequence_nr", None)
    return None if number is None else (_running_pass(), number())
