"""Builders: modules called as `builder(q, k, grid)` that return a `Graph`.

A builder's `reads` attribute tells the layer what to pass as `q` and `k`: `"qk"` (the default)
for learned projections, `"ranks"` for projections that get no gradient from the graph, and
`"input"` for the layer's own input.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.errors import InputError, by, check_choice, check_count
from graphattn.graphs.checks import check_alike, check_features
from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import resample_pairs, widened
from graphattn.graphs.tiles import TileGraph, tile_graph
from graphattn.graphs.topk import MAX_NODES, SYMMETRIES, TopKGraph
from graphattn.patterns import Pattern
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.limits import check_grid, check_limit
from graphattn.patterns.loading import as_pattern, in_gallery
from graphattn.registry import Named, Registry

Maker = TypeVar("Maker", bound=Callable[..., nn.Module])
GraphLike = Pattern | Graph | nn.Module | Named


class Tiled(nn.Module):
    """Lays a pattern on each grid it is given. With no pattern, every node hears every node."""

    reads = "input"

    def __init__(self, pattern: Pattern | None = None) -> None:
        super().__init__()
        self.pattern = pattern

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> TileGraph:
        sizes, leaders = _split(q.shape[2], grid)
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


class TopK(nn.Module):
    """GHA-ViT's graph: each node hears the nodes with its largest scores `q·k`.

    Called with `q` and `k` of shape `(batch, heads, nodes, head_dim)` and the grid, it returns a
    graph for each sample and head (Kim and Ko 2024, Eq. 3–8). Nodes before the grid's are global
    tokens, which hear and are heard by all.

    Args:
        k: A count (int) or a share of the candidates (float). On a tie the lower index wins.
        symmetrize: `"all"` adds every edge's reverse, `"upper"` and `"lower"` mirror that
            triangle of the adjacency matrix, and `"none"` leaves it.
        self_loops: Whether each node also hears itself.
        weights: `"attention"` weighs an edge by its softmax score times the number of
            candidates. `"binary"` weighs all alike, so that Q and K get no gradient from it.
        calibrate: A grid for which to make the learned tables of Eq. 8,
            `w = (A + A_I) ⊙ A_w`. They are resampled for other grids.
        within: A pattern whose edges are the only candidates.

    Examples:
        >>> q, k = torch.randn(2, 1, 3, 20, 8)
        >>> graph = TopK(5, symmetrize="none", self_loops=False)(q, k, (4, 5))
        >>> (graph.to_dense() > 0).sum(-1).unique()
        tensor([5])
    """

    def __init__(
        self,
        k: int | float,
        *,
        symmetrize: str = "all",
        self_loops: bool = True,
        weights: str = "attention",
        calibrate: Sequence[int] | None = None,
        within: Pattern | str | None = None,
    ) -> None:
        super().__init__()
        check_choice("symmetrize", symmetrize, SYMMETRIES)
        check_choice("weights", weights, ("attention", "binary"))
        self.k = _amount(k)
        self.symmetrize, self.self_loops, self.weights = symmetrize, bool(self_loops), weights
        self.reads = "ranks" if weights == "binary" else "qk"
        self.within = None if within is None else Tiled(as_pattern(within))
        self.calibration = None if calibrate is None else Calibration(check_grid(calibrate))

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> Graph:
        sizes, leaders = _checked(q, k, grid)
        return TopKGraph(
            nodes=q.shape[2],
            q=q,
            k=k,
            amount=self.k,
            symmetrize=self.symmetrize,
            self_loops=self.self_loops,
            binary=self.weights == "binary",
            calibration=None if self.calibration is None else self.calibration(sizes, q.device),
            within=None if self.within is None else self.within(q, k, grid),
            global_tokens=leaders,
        )

    def settings(self) -> dict[str, Any]:
        """The arguments as plain data, in the form that `graph=` takes."""
        data: dict[str, Any] = {"name": "topk", "k": self.k, "symmetrize": self.symmetrize}
        data |= {"self_loops": self.self_loops, "weights": self.weights}
        if self.calibration is not None:
            data["calibrate"] = list(self.calibration.grid)
        if self.within is not None and self.within.pattern is not None:
            data["within"] = self.within.pattern.to_dict()
        return data

    def extra_repr(self) -> str:
        return f"{self.k}, symmetrize={self.symmetrize!r}, weights={self.weights!r}"


class Calibration(nn.Module):
    """Eq. 8's tables: `shift` is `A_I` and `gain` is `A_w`."""

    def __init__(self, grid: tuple[int, ...]) -> None:
        super().__init__()
        cells = math.prod(grid)
        check_limit("the number of nodes in a Top-k graph", cells, MAX_NODES)
        self.grid = grid
        self.shift = nn.Parameter(torch.zeros(cells, cells))
        self.gain = nn.Parameter(torch.ones(cells, cells))

    def forward(self, grid: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        if device != self.shift.device:
            raise InputError(f"q is on {device} but the calibration is on {self.shift.device}")
        tables = self.tables_for(self.grid if grid == (len(self.shift),) else grid)
        return tables["shift"], tables["gain"]

    def tables_for(self, grid: Sequence[int]) -> dict[str, Tensor]:
        if len(grid) != len(self.grid):
            raise InputError(
                f"the calibration is for a {by(self.grid)} grid, so it needs a "
                f"{len(self.grid)}-D grid, got {by(grid)}"
            )
        return {
            "shift": resample_pairs(self.shift, self.grid, grid),
            "gain": resample_pairs(self.gain, self.grid, grid),
        }


class KNN(nn.Module):
    """Vision GNN's graph: each node hears its `k` nearest nodes, itself among them.

    Distance is between L2-normalised features with the heads joined, so all heads share one graph
    for each sample. In a layer the features are the layer's input.

    Args:
        k: A count (int) or a share of the nodes (float). On a tie the lower index wins.
        dilation: Take every `dilation`-th of the `k·dilation` nearest.

    Examples:
        >>> x = torch.randn(1, 3, 20, 8)
        >>> KNN(4)(x, x, (4, 5)).to_dense().sum(-1).unique()
        tensor([4.])
    """

    reads = "input"

    def __init__(self, k: int | float = 9, *, dilation: int = 1) -> None:
        super().__init__()
        self.k, self.dilation = _amount(k), check_count("dilation", dilation)

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> Graph:
        _, leaders = _checked(q, k, grid)
        q, k = (
            F.normalize(widened(rearrange(x.detach(), "b h n d -> b 1 n (h d)")), dim=-1)
            for x in (q, k)
        )
        return TopKGraph(
            nodes=q.shape[2],
            nearest=True,
            q=q,
            k=k,
            amount=self.k,
            symmetrize="none",
            self_loops=False,
            binary=True,
            global_tokens=leaders,
            dilation=self.dilation,
        )

    def settings(self) -> dict[str, Any]:
        """The arguments as plain data, in the form that `graph=` takes."""
        return {"name": "knn", "k": self.k, "dilation": self.dilation}

    def extra_repr(self) -> str:
        return f"{self.k}, dilation={self.dilation}"


BUILDERS: Registry[nn.Module] = Registry(
    "builder", {"full": lambda: Tiled(), "topk": TopK, "knn": KNN}
)


def register_builder(name: str) -> Callable[[Maker], Maker]:
    """A decorator that names a builder class, for `graph=` in layers, models and stored runs.

    A builder is a module called as `builder(q, k, grid)` that returns a `Graph`. Give it as
    `graph="name"`, or as `graph={"name": "name", "argument": value}`. If it needs no learned Q and
    K, set its attribute `reads = "input"`: it then gets the layer's input, split into heads.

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


def _amount(k: object) -> int | float:
    if isinstance(k, Integral):
        return check_count("k", k)
    if isinstance(k, Real) and 0 < float(k) <= 1:
        return float(k)
    raise InputError(f"k must be a count (int, at least 1) or a share (float in (0, 1]), got {k!r}")


def _split(nodes: int, grid: Sequence[int] | None) -> tuple[tuple[int, ...], int]:
    """The grid, and the number of global tokens before it."""
    sizes = (nodes,) if grid is None else tuple(grid)
    if (cells := math.prod(sizes)) > nodes or min(sizes) < 1:
        raise InputError(f"q has {nodes:,} tokens but the {by(sizes)} grid has {cells:,}")
    return sizes, nodes - cells


def _checked(q: Tensor, k: Tensor, grid: Sequence[int] | None) -> tuple[tuple[int, ...], int]:
    check_features("q", q)
    check_features("k", k)
    check_alike("k", k, "q", q, axes=4)
    check_limit("the number of nodes in a Top-k graph", q.shape[2], MAX_NODES, "use a pattern")
    return _split(q.shape[2], grid)
