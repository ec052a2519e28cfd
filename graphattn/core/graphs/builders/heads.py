"""A builder for each head, and how a layer calls any builder."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphattn.core.forms.base import Form, Grid
from graphattn.core.forms.heads import PerHead
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.core.tensors.private import constant
from graphattn.errors import InputError, check_choice
from graphattn.patterns.loading import as_pattern

READS = ("input", "ranks", "qk")
"""What a builder may ask for, from the least to the most."""


class Tokens(NamedTuple):
    """All that a builder may be given. Features are `(batch, heads, nodes, dim)`."""

    q: Tensor
    k: Tensor
    updates: Tensor
    """The input of the update nodes, for a builder that reads no projections."""
    sensors: Tensor
    grid: Grid
    sensor_grid: Grid | None = None
    """None unless the sensors are another node set."""
    mask: Tensor | None = None
    sensor_mask: Tensor | None = None


class Heads(nn.ModuleList):
    """Each head takes its own graph from its own builder, which sees all the heads."""

    def __init__(self, builders: Sequence[nn.Module]) -> None:
        if not builders or any(isinstance(builder, Heads) for builder in builders):
            raise InputError("a list of graphs needs one graph for each head, and no list in it")
        super().__init__(builders)
        self.reads = max(map(reads_of, builders), key=READS.index)

    def check(self, heads: int) -> None:
        if len(self) != heads:
            raise InputError(
                f"a list of graphs needs one for each of {heads} heads, got {len(self)}"
            )


def reads_of(builder: nn.Module) -> str:
    reads = getattr(builder, "reads", "qk")
    check_choice("value of a builder's `reads`", reads, READS)
    return str(reads)


def reads_grid(builder: nn.Module) -> bool:
    return bool(getattr(builder, "reads_grid", True))


def laid_by(builder: nn.Module) -> str | None:
    """The JSON of the pattern that `builder` says it lays, "" for all pairs, or None."""
    lays = getattr(builder, "lays", None)
    if lays is None:
        return None
    return "" if lays == "full" else as_pattern(lays)._json


def by_head(builder: nn.Module) -> list[nn.Module]:
    """The builder of each head, or the one of all."""
    return list(builder) if isinstance(builder, Heads) else [builder]


def build(builder: nn.Module, tokens: Tokens) -> Form:
    """The graph of `builder`, which is given what it asks for."""
    if isinstance(builder, Heads):
        forms = [build(own, tokens).of_head(head, len(builder)) for head, own in enumerate(builder)]
        sizes = [(form.sensors, form.updates) for form in forms]
        if any(size != sizes[0] for size in sizes):
            raise InputError(f"the heads' graphs must agree in (sensors, updates), got {sizes}")
        return PerHead(sensors=sizes[0][0], updates=sizes[0][1], forms=tuple(forms))
    plain = getattr(builder, "reads", "qk") == "input"
    features = (tokens.updates, tokens.sensors) if plain else (tokens.q, tokens.k)
    asked = {name: getattr(tokens, name) for name in _asked_by(type(builder))}
    graph = builder(*features, tokens.grid, **asked)
    if not isinstance(graph, Graph):
        raise InputError(f"a builder must return a Graph, got {type(graph).__name__}")
    return form_of(graph)


@constant
def _asked_by(kind: type[nn.Module]) -> tuple[str, ...]:
    return _optional_arguments(kind.forward)


@functools.lru_cache(256)
def _optional_arguments(forward: Any) -> tuple[str, ...]:
    names = inspect.signature(forward).parameters
    return tuple(name for name in ("sensor_grid", "mask", "sensor_mask") if name in names)
