"""Builders: modules called as `builder(q, k, grid)` that return a `Graph`.

`register_builder` lists what one can declare. The built-in ones also have `reads = "ranks"`, which
asks for projections that get no gradient from the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from graphattn.core.graphs.builders.fixed import Fixed, Tiled
from graphattn.core.graphs.builders.heads import Heads
from graphattn.core.graphs.builders.knn import KNN
from graphattn.core.graphs.builders.routed import Routed
from graphattn.core.graphs.builders.topk import Calibration, TopK
from graphattn.core.graphs.graph import Graph
from graphattn.errors import InputError
from graphattn.patterns import Pattern
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.loading import as_pattern, in_gallery
from graphattn.support.registry import Named, Registry

__all__ = [
    "KNN",
    "Calibration",
    "Fixed",
    "GraphLike",
    "Routed",
    "Tiled",
    "TopK",
    "as_builder",
    "register_builder",
]

Maker = TypeVar("Maker", bound=Callable[..., nn.Module])
OneGraph = Pattern | Graph | nn.Module | Named
GraphLike = OneGraph | Sequence[OneGraph]


BUILDERS: Registry[nn.Module] = Registry(
    "builder", {"full": lambda: Tiled(), "topk": TopK, "knn": KNN, "routed": Routed}
)


def register_builder(name: str) -> Callable[[Maker], Maker]:
    """A decorator that names a builder class, for `graph=` in layers, models and stored runs.

    A builder is a module called as `builder(q, k, grid)` that returns a `Graph`. Give it as
    `graph="name"`, or as `graph={"name": "name", "argument": value}`. If its `forward` has an
    argument `mask`, it gets the padding mask as `(batch, nodes)`, or None. With `context=` it can
    likewise take `sensor_grid` and `sensor_mask`. It declares the rest as attributes:

    - `reads = "input"` if it needs no learned Q and K. It then gets the layer's input, split into
      heads.
    - `lays`, if it returns a pattern's graph: that pattern, its gallery name or `"full"`, for which
      the layer makes its position bias. None asks for no bias.
    - `reads_grid = False` if its edges depend on neither the grid's size nor the place on it. It
      then gets a padded batch whole, and otherwise each sample cut to its real cells.

    Examples:
        >>> @register_builder("positive")
        ... class Positive(torch.nn.Module):
        ...     def forward(self, q, k, grid):
        ...         return Graph.from_dense((q @ k.transpose(-2, -1)).relu())
    """

    def register(maker: Maker) -> Maker:
        if isinstance(name, str) and in_gallery(name):
            raise InputError(f"{name!r} is a gallery pattern; choose another name")
        BUILDERS.add(name, maker)
        return maker

    return register


def as_builder(graph: GraphLike) -> nn.Module:
    """The builder for anything that `graph=` takes."""
    if isinstance(graph, nn.Module):
        return graph
    if isinstance(graph, list | tuple):
        return Heads([as_builder(each) for each in graph])
    if isinstance(graph, Graph):
        return Fixed(graph)
    stored = isinstance(graph, Mapping) and "kernels" in graph
    if stored or isinstance(graph, Pattern) or (isinstance(graph, str) and in_gallery(graph)):
        return Tiled(as_pattern(graph))
    if not isinstance(graph, str | Mapping):
        raise InputError(
            f"graph must be a Pattern, a builder, a Graph or a name, got {type(graph).__name__}"
        )
    return BUILDERS.create(graph, other_names=GALLERY)
