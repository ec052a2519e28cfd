"""What a layer asks of every primitive that its operator calls, on whatever graph.

The scope belongs to the thread. `torch.compile` can follow that, and a checkpoint around the layer
enters it again by itself. A checkpoint inside the operator does not. There the graph that the
operator was given brings the scope along, and for any other graph the backward pass recalls it.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.tensors import private
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError


class EdgeBias(NamedTuple):
    values: Tensor
    """`(edges as they were given, batch or 1, heads)`."""
    origin: object
    """That of the graph which it was made for."""


class Scope:
    """The layer's wishes, and what the primitives tell it in return."""

    def __init__(
        self,
        backend: str = "auto",
        dropout: float = 0.0,
        update_mask: Tensor | None = None,
        sensor_mask: Tensor | None = None,
        apart: bool = False,
        edge_bias: EdgeBias | None = None,
        wants_weights: bool = False,
        planes: tuple[int, int] = (-1, -1),
        device: torch.device | None = None,
    ) -> None:
        self.backend, self.dropout, self.edge_bias = backend, dropout, edge_bias
        self.update_mask, self.sensor_mask, self.apart = update_mask, sensor_mask, apart
        self.wants_weights = wants_weights
        self.planes = planes
        """The layer's batch and heads, as sizes for `expand`."""
        self.device = device
        self.weights: Form | None = None
        """The graph of the latest sum, weighted as that sum was."""
        self.used: list[str] = []
        """Which of `"dropout"` and `"edge_bias"` some primitive could apply."""
        self.saving_mode: object = None
        self.checkpointed = False

    def applied_to(self, form: Form) -> Form:
        """`form` with the layer's padding, and with two node sets if the layer has a context."""
        sides = (
            ("update", self.update_mask, form.updates),
            ("sensor", self.sensor_mask, form.sensors),
        )
        for side, mask, nodes in sides:
            if mask is not None and mask.shape[1] != nodes:
                raise InputError(
                    f"the layer's padding mask is for {mask.shape[1]:,} {side} nodes, so each "
                    f"graph that its operator uses must have as many, got {nodes:,}"
                )
        if self.apart and form.one_set:
            form = dataclasses.replace(form, apart=True)
        return form.with_masks(self.update_mask, self.sensor_mask)

    def bias_on(self, form: Form) -> Tensor | None:
        """The layer's bias for each edge of `form`, as `(batch or 1, heads, edges)`."""
        if self.edge_bias is None:
            return None
        if not form.shared or form.origin != self.edge_bias.origin:
            raise InputError(
                "the layer has a bias for each edge of its own graph, so its operator must take "
                "the softmax on that graph, or on that graph's with_self_loops()"
            )
        self.used.append("edge_bias")
        return form.arrange(self.edge_bias.values).permute(1, 2, 0)


class _Recalled(NamedTuple):
    scope: Scope
    backward_pass: int
    first_node: int


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.recalled: _Recalled | None = None


_thread = _Thread()


def current(brought: Scope | None = None) -> Scope:
    """The running operator's scope, or that which a graph `brought`, or one that asks nothing."""
    scope = _thread.scope
    if torch.compiler.is_compiling():
        return Scope() if scope is None else scope
    if scope is None:
        return brought or _recalled() or Scope()
    if brought is not scope and private.saving_mode() != scope.saving_mode:
        scope.checkpointed = True
    return scope


def asks_nothing(brought: Scope | None) -> bool:
    return brought is None and _thread.scope is None and _thread.recalled is None


def within(scope: Scope, operator: Callable[[], Tensor]) -> Tensor:
    """The result of `operator()`, run in `scope`."""
    first_node = 0
    if not torch.compiler.is_compiling():
        scope.saving_mode, first_node = private.saving_mode(), private.next_node_number()
    outer, _thread.scope = _thread.scope, scope
    try:
        out = operator()
    finally:
        _thread.scope = outer
    if scope.checkpointed and out.requires_grad and is_eager(out):
        out = _Recall.apply(out, scope, first_node)
    return out


class _Recall(torch.autograd.Function):
    """The identity. Its backward pass is the last thing before the operator's."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, scope: Scope, first_node: int) -> Tensor:
        ctx.scope, ctx.first_node = scope, first_node
        ctx.save_for_backward(out.new_empty(0))
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors  # a checkpoint around the layer recomputes now, outside the scope
        if (place := private.backward_place()) is None:
            raise RuntimeError(
                f"with torch {torch.__version__}, the layer's mask and dropout cannot follow a "
                "graph that its operator makes into a checkpoint; use the graph that the operator "
                "is given, or put the checkpoint around the layer"
            )
        _thread.recalled = _Recalled(ctx.scope, place[0], ctx.first_node)
        return d_out, None, None


def _recalled() -> Scope | None:
    """The scope whose operator the backward pass is still working through."""
    if (recalled := _thread.recalled) is None:
        return None
    place = private.backward_place()
    if place is not None and place[0] == recalled.backward_pass and place[1] >= recalled.first_node:
        return recalled.scope
    _thread.recalled = None
    return None
