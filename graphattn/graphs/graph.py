"""The one interface of all graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from graphattn.errors import InputError, check_count
from graphattn.graphs.checks import check_mask
from graphattn.patterns import Pattern
from graphattn.patterns.limits import check_limit

MAX_DENSE_NODES = 2**15


class Dense(NamedTuple):
    """A graph as matrices of shape `(…, update, sensor)`."""

    exists: Tensor
    weights: Tensor | None
    """Meaningful only where an edge exists; None on an unweighted graph."""


class Options(NamedTuple):
    """What a layer asks of every primitive that its operator calls on the graph."""

    backend: str = "auto"
    dropout: float = 0.0
    record: list[Graph] | None = None
    """Receives the weights that the primitives use."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Graph:
    """Who hears whom: a set of edges that run sensor → update.

    Make one with a `from_…` method, or get one from a builder such as `TopK`. A graph follows the
    tensors it is used with to their device.

    Attributes:
        nodes: The number of nodes. Global tokens come first, then the grid in row-major order.

    Examples:
        >>> from graphattn.patterns import octagon
        >>> sensor, update = Graph.from_pattern(octagon(), grid=(56, 56)).edges()
        >>> len(sensor)
        71824
    """

    per_sample: ClassVar[bool] = False

    nodes: int
    mask: Tensor | None = None
    options: Options = Options()  # noqa: RUF009 (a NamedTuple is immutable)

    @staticmethod
    def from_pattern(
        pattern: Pattern | str, grid: int | Sequence[int], *, global_tokens: int = 0
    ) -> Graph:
        """A pattern laid on `grid`, after `global_tokens` nodes that hear and are heard by all."""
        from graphattn.graphs.tiles import pattern_graph

        return pattern_graph(pattern, grid, global_tokens)

    @staticmethod
    def full(nodes: int) -> Graph:
        """Every node hears every node: ordinary attention."""
        from graphattn.graphs.tiles import TileGraph

        return TileGraph(nodes=check_count("nodes", nodes), pattern="", grid=(nodes,))

    @staticmethod
    def from_edge_index(edge_index: Tensor, nodes: int, weights: Tensor | None = None) -> Graph:
        """From a `(2, edges)` tensor of sensors and updates, with `(edges,)` weights if any."""
        from graphattn.graphs.edges import edge_graph

        return edge_graph(edge_index, nodes, weights)

    @staticmethod
    def from_dense(matrix: Tensor) -> Graph:
        """From a boolean or weight tensor `(…, update, sensor)`, which is 0 where there is no edge.

        The leading axes are `(batch, heads)`, `(batch,)` or none; any of them may be 1.
        Gradients flow back to the weights.
        """
        from graphattn.graphs.samples import dense_graph

        return dense_graph(matrix)

    @staticmethod
    def from_networkx(graph: Any, weight: str | None = "weight") -> Graph:
        """From networkx. Nodes are numbered in sorted order, and undirected edges run both ways."""
        from graphattn.graphs import exchange

        return exchange.from_networkx(graph, weight)

    @staticmethod
    def from_dgl(graph: Any, weight: str | None = "weight") -> Graph:
        """From a DGL graph with one edge type, weighted by `edata[weight]` if it has that."""
        from graphattn.graphs import exchange

        return exchange.from_dgl(graph, weight)

    def edges(self) -> tuple[Tensor, Tensor]:
        """`(sensor, update)` as int64 node numbers, sorted by update and then by sensor.

        Only a graph shared by the whole batch has one edge list; see `sample`.
        """
        if self.mask is not None:
            raise self._differs_by_sample()
        sensor, update = self.edge_list(self.home)
        return sensor.clone(), update.clone()  # the originals are cached and shared

    @property
    def weights(self) -> Tensor | None:
        """The weight of each edge of `edges()`, `(…, edges)`, or None if there are none."""
        raise self._differs_by_sample()

    def to_dense(self) -> Tensor:
        """The weights as `(…, update, sensor)`: 0 where there is no edge, 1 if it has no weight."""
        exists, weights = self.dense(self.home)
        return exists.float() if weights is None else torch.where(exists, weights, 0)

    def to_edge_index(self) -> Tensor:
        """`edges()` as one `(2, edges)` tensor, as PyTorch Geometric takes it."""
        return torch.stack(self.edges())

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph`, with any weights under `"weight"`."""
        from graphattn.graphs import exchange

        return exchange.to_networkx(self)

    def to_dgl(self) -> Any:
        """A DGL graph, with any weights in `edata["weight"]`."""
        from graphattn.graphs import exchange

        return exchange.to_dgl(self)

    def sample(self, index: int = 0, head: int = 0) -> Graph:
        """The graph of one sample and head, which has an edge list and can be exported."""
        from graphattn.graphs import edges

        return edges.of_one_sample(self, index, head)

    def masked(self, mask: Tensor) -> Self:
        """Without the edges of padding. `mask` is boolean `(batch, nodes)`, True for real nodes."""
        check_mask(mask, (self.nodes,))
        return dataclasses.replace(self, mask=mask if self.mask is None else mask & self.mask)

    # What follows is for back ends and built-in operators; each form supplies its own.

    @property
    def home(self) -> torch.device:
        """Where the graph's own tensors are."""
        return torch.device("cpu") if self.mask is None else self.mask.device

    def batch_tensors(self) -> dict[str, Tensor]:
        """The graph's tensors that have `(batch, heads)` axes, by their name in messages."""
        return {} if self.mask is None else {"the padding mask": self.mask[:, None]}

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`edges()` on `device`, before the padding mask."""
        raise self._differs_by_sample()

    def live_edges(self, device: torch.device) -> Tensor | None:
        """`(batch, 1, edges)`: which of `edge_list` the padding mask leaves."""
        if self.mask is None:
            return None
        sensor, update = self.edge_list(device)
        return (self.mask[:, sensor] & self.mask[:, update])[:, None]

    def dense(self, device: torch.device) -> Dense:
        """The graph as matrices on `device`, after the padding mask."""
        check_limit("the number of nodes in a dense matrix", self.nodes, MAX_DENSE_NODES)
        sensor, update = self.edge_list(device)
        exists = torch.zeros(self.nodes, self.nodes, dtype=torch.bool, device=device)
        exists[update, sensor] = True
        weights = None
        if self.weights is not None:
            per_edge = self.weights.to(device)
            weights = per_edge.new_zeros(*per_edge.shape[:-1], self.nodes, self.nodes)
            weights[..., update, sensor] = per_edge
        return Dense(self.without_padding(exists), weights)

    def without_padding(self, exists: Tensor) -> Tensor:
        if self.mask is None:
            return exists
        return exists & self.mask[:, None, :, None] & self.mask[:, None, None, :]

    def degrees(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The total weight into and out of each node, each `(…, nodes)`."""
        sensor, update = self.edge_list(device)
        weights = torch.ones(len(sensor), device=device) if self.weights is None else self.weights
        weights = weights.to(device)
        if (live := self.live_edges(device)) is not None:
            weights = weights * live
        zeros = weights.new_zeros(*weights.shape[:-1], self.nodes)
        return (
            zeros.scatter_add(-1, update.expand_as(weights), weights),
            zeros.scatter_add(-1, sensor.expand_as(weights), weights),
        )

    def sum_divisor(self) -> float | Tensor:
        """GIN's `n`, which keeps a sum over a share of all nodes in scale."""
        return 1.0

    def evaluated(self) -> Graph:
        """The same graph with any deferred work done, for a caller that reads it twice."""
        return self

    def describe(self) -> str:
        """The graph as messages name it."""
        return "the graph"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.nodes:,} nodes>"

    def _differs_by_sample(self) -> InputError:
        return InputError(
            "this graph differs from sample to sample, so it has no single edge list; "
            "use .sample(index, head) or .to_dense()"
        )
