"""NATTEN's `flops`. A cell counts as meeting its whole window, and additional keys do not count.

fvcore counts the operations in a trace. There each call is one operation, as NATTEN's are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from graphattn.core.tensors.tracing import aside
from graphattn.fronts.natten.window import Window

Function = TypeVar("Function", bound=Callable[..., Tensor])
Shape = Sequence[int]


class NeighborhoodProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, macs: int, function: Callable[..., Tensor], *args: Any) -> Tensor:
        # The trace does not follow into another thread, but must see its result made.
        return aside(torch.no_grad()(function), *args).clone()


def counted(*places: int) -> Callable[[Function], Function]:
    """For `function(window, *args)`, in which each value of these `args` meets every neighbour."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(window: Window, *args: Any) -> Tensor:
            if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                return function(window, *args)
            macs = window.cells * sum(int(args[place].numel()) for place in places)
            out: Tensor = NeighborhoodProducts.apply(macs, function, window, *args)
            return out

        return cast(Function, call)

    return decorate


def handler(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """The multiply-accumulates of a traced call."""
    return int(outputs[0].node().scalar_args()[0])


def add_natten_handle(flop_ctr: Any) -> Any:
    return flop_ctr.set_op_handle(f"prim::PythonOp.{NeighborhoodProducts.__name__}", handler)


def get_flops(model: torch.nn.Module, input: Any, disable_warnings: bool = False) -> int:
    from fvcore.nn import FlopCountAnalysis

    counter = add_natten_handle(FlopCountAnalysis(model, input))
    return int(counter.unsupported_ops_warnings(not disable_warnings).total())


def na_qk_flop_count(
    q_shape: Shape,
    k_shape: Shape,
    kernel_size: Shape,
    dilation: Shape,
    is_causal: Sequence[bool],
    is_heads_last: bool,
    return_macs: bool = False,
) -> int:
    return math.prod(q_shape) * math.prod(kernel_size) * (1 if return_macs else 2)


def na_av_flop_count(a_shape: Shape, v_shape: Shape, *args: Any, **named: Any) -> int:
    """The other arguments are those of `na_qk_flop_count`."""
    return na_qk_flop_count(v_shape, v_shape, *args, **named)


def fna_flop_count(q_shape: Shape, k_shape: Shape, v_shape: Shape, *args: Any, **named: Any) -> int:
    """The other arguments are those of `na_qk_flop_count`."""
    return sum(na_qk_flop_count(shape, k_shape, *args, **named) for shape in (q_shape, v_shape))
