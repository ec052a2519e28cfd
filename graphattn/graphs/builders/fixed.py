"""Builders whose graph does not depend on the tokens."""

from collections.abc import Sequence

from torch import Tensor, nn

from graphattn.errors import InputError, by
from graphattn.graphs.builders.arguments import split_nodes
from graphattn.graphs.graph import Graph
from graphattn.graphs.tiles import TileGraph, tile_graph
from graphattn.patterns import Pattern


class Tiled(nn.Module):
    """Lays a pattern on each grid it is given. With no pattern, every node hears every node."""

    reads = "input"

    def __init__(self, pattern: Pattern | None = None) -> None:
        super().__init__()
        self.pattern = pattern

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> TileGraph:
        sizes, leaders = split_nodes(q.shape[2], grid)
        if self.pattern is None:
            return tile_graph("", sizes, leaders)
        if len(sizes) != self.pattern.ndim:
            raise InputError(
                f"the pattern is {self.pattern.ndim}-D but the grid is {len(sizes)}-D "
                f"({by(sizes)}); pass x as (batch, *grid, dim), or give grid="
            )
        return tile_graph(self.pattern._json, sizes, leaders)

    def extra_repr(self) -> str:
        return "full" if self.pattern is None else repr(self.pattern)


class Fixed(nn.Module):
    """Returns one finished graph."""

    reads = "input"

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> Graph:
        return self.graph
