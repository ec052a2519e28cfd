"""Builders whose graph does not depend on the tokens."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graphattn.core.forms.blocks import lay_out
from graphattn.core.forms.tables import decode
from graphattn.core.graphs.builders.arguments import sides_of
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.errors import InputError, by
from graphattn.patterns import Pattern
from graphattn.patterns.tiling import is_uniform


class Tiled(nn.Module):
    """Lays a pattern on each grid it is given. With no pattern, every node hears every node."""

    reads = "input"

    def __init__(self, pattern: Pattern | None = None) -> None:
        super().__init__()
        self.pattern, self.lays = pattern, pattern or "full"
        self.reads_grid = pattern is not None and not is_uniform(pattern)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        grid: Sequence[int] | None = None,
        sensor_grid: Sequence[int] | None = None,
    ) -> Graph:
        sides = sides_of(q, k, grid, sensor_grid)
        grids = sides["grid"], sides["sensor_grid"]
        if self.pattern is None:
            return Graph(lay_out("", *grids, sides["global_tokens"]))
        remedies = "x as (batch, *grid, dim), or give grid=", "context as (batch, *grid, dim)"
        for sizes, remedy in zip(grids, remedies, strict=True):
            if len(sizes) != self.pattern.ndim:
                raise InputError(
                    f"the pattern is {self.pattern.ndim}-D but the grid is {len(sizes)}-D "
                    f"({by(sizes)}); pass {remedy}"
                )
        return Graph(lay_out(self.pattern._json, *grids, sides["global_tokens"]))

    def extra_repr(self) -> str:
        return "full" if self.pattern is None else repr(self.pattern)


class Fixed(nn.Module):
    """Returns one finished graph. Weights that were given as a parameter are its parameter."""

    reads = "input"

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.weights = graph, None
        form = form_of(graph)
        self.lays: Pattern | str | None = None
        if form.pattern is not None:
            self.lays = decode(form.pattern) if form.pattern else "full"
        if isinstance(form.values, nn.Parameter):
            self.weights, self.first_weights = form.values, form.values.detach().clone()

    def reset_parameters(self) -> None:
        if self.weights is not None:
            with torch.no_grad():
                self.weights.copy_(self.first_weights)

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> Graph:
        if self.weights is None:
            return self.graph
        return Graph(dataclasses.replace(form_of(self.graph), values=self.weights))
