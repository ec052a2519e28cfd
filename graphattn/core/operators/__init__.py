"""Operators: modules that pass messages on a graph by calling the two primitives."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from graphattn.core.operators.base import Operator
from graphattn.core.operators.dot import Dot
from graphattn.core.operators.gat import GAT
from graphattn.core.operators.gatv2 import GATv2
from graphattn.core.operators.gcn import GCN
from graphattn.core.operators.gin import GIN
from graphattn.errors import InputError
from graphattn.support.registry import Named, Registry

__all__ = ["OPERATORS", "Operator", "as_operator", "register_operator"]

Maker = TypeVar("Maker", bound=Callable[..., nn.Module])

OPERATORS: Registry[nn.Module] = Registry(
    "operator", {"dot": Dot, "gat": GAT, "gatv2": GATv2, "gcn": GCN, "gin": GIN}
)


def as_operator(op: Named | nn.Module, heads: int, head_dim: int) -> Operator:
    """The operator for anything that `op=` takes."""
    made = op if isinstance(op, nn.Module) else OPERATORS.create(op, heads, head_dim)
    if not isinstance(made, Operator):
        raise InputError(
            f"an operator must be a subclass of graphattn.Operator, got {type(made).__name__}"
        )
    return made


def register_operator(name: str) -> Callable[[Maker], Maker]:
    """A decorator that names an `Operator` class, for `op=` in layers, models and stored runs.

    Give it as `op="name"`, or as `op={"name": "name", "argument": value}`. The class is called
    with the number of heads and the head size, and then those arguments.

    Examples:
        >>> import graphattn as ga
        >>> @ga.register_operator("sum")
        ... class Sum(ga.Operator):
        ...     reads_qk = False
        ...     def forward(self, graph, q, k, v):
        ...         return ga.weighted_sum(graph, v)
        >>> layer = ga.GraphAttention(32, heads=2, graph="octagon", op="sum")
    """

    def register(maker: Maker) -> Maker:
        OPERATORS.add(name, maker)
        return maker

    return register
