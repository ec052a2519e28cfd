"""The one interface of all graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends import dispatch
from graphattn.core.forms import lists
from graphattn.core.forms.base import Form
from graphattn.core.forms.edges import of_one_sample
from graphattn.core.graphs import exchange, given, masks, scope
from graphattn.core.tensors.caching import Plans, lasting
from graphattn.core.tensors.checks import check_mask
from graphattn.errors import InputError
from graphattn.patterns import Pattern


class Graph:
    """Who hears whom: a set of edges that run sensor → update, that is, from a key to a query.

    Make one with a `from_…` method, or get one from a builder such as `TopK`. A graph follows the
    tensors it is used with to their device. Global tokens come first, then the grid row by row.

    Examples:
        >>> import graphattn as ga
        >>> sensor, update = ga.Graph.from_pattern("octagon", grid=(56, 56)).edges()
        >>> len(sensor)
        71824
    """

    def __init__(self, form: Form, layer: scope.Scope | None = None) -> None:
        self._form, self._scope, self._shortcuts = form, layer, Plans()

    @staticmethod
    def from_pattern(
        pattern: Pattern | str,
        grid: int | Sequence[int],
        *,
        global_tokens: int = 0,
        sensor_grid: int | Sequence[int] | None = None,
    ) -> Graph:
        """A pattern laid on a grid, or between two.

        Args:
            pattern: A `Pattern`, or a name of the gallery.
            grid: The sizes of the grid that the update cells tile.
            global_tokens: How many nodes, before the grid's, hear and are heard by all. On a causal
                pattern they hear only one another, in order.
            sensor_grid: Another grid for the sensors. A kernel's sensors keep their offsets from
                its centre, which moves to the place under it: on each axis, cell `i` of `U` goes
                to `⌊(i + ½)·S/U⌋`. A finer sensor grid pools, and a coarser one upsamples. On a
                causal axis the grids end together, as in decoding.

        Examples:
            >>> import graphattn as ga
            >>> graph = ga.Graph.from_pattern("cross", grid=(8, 12), sensor_grid=(2, 3))
            >>> graph.sensors, graph.updates
            (6, 96)
        """
        return Graph(given.pattern_form(pattern, grid, sensor_grid, global_tokens))

    @staticmethod
    def full(nodes: int | tuple[int, int]) -> Graph:
        """Every node hears every node: ordinary attention.

        Args:
            nodes: The number of nodes, or `(sensors, updates)` for cross-attention.

        Examples:
            >>> import graphattn as ga
            >>> ga.Graph.full((3, 2)).to_dense()
            tensor([[1., 1., 1.],
                    [1., 1., 1.]])
        """
        return Graph(given.full_form(nodes))

    @staticmethod
    def from_edge_index(
        edge_index: Tensor, nodes: int | tuple[int, int], weights: Tensor | None = None
    ) -> Graph:
        """From a list of edges, as PyTorch Geometric writes it.

        Args:
            edge_index: Integers `(2, edges)`. Row 0 is the source (the sensor) and row 1 the target
                (the update node). A repeated edge counts each time.
            nodes: The number of nodes, or `(sensors, updates)` for two node sets.
            weights: `(edges,)`, none negative. An `nn.Parameter` becomes a parameter of the layer
                that is made with the graph; where it falls below 0 it counts as 0.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.from_edge_index(torch.tensor([[0, 2], [1, 1]]), 3).to_dense()[1]
            tensor([1., 0., 1.])
        """
        return Graph(given.edge_form(edge_index, nodes, weights))

    @staticmethod
    def from_mask(
        mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        nodes: int | tuple[int, int],
        *,
        batch: int | None = None,
        heads: int | None = None,
    ) -> Graph:
        """From a function that says which pairs are edges, as in FlexAttention.

        The function is evaluated now, so later edits to what it reads change nothing.

        Args:
            mask_mod: `mask_mod(b, h, q_idx, kv_idx)`, True where that query attends to that key.
            nodes: The number of nodes, or `(sensors, updates)`: that of keys, and that of queries.
            batch: The number of samples, if it reads `b`.
            heads: The number of heads, if it reads `h`.

        Examples:
            >>> import graphattn as ga
            >>> ga.Graph.from_mask(lambda b, h, i, j: (i - j).abs() <= 1, 3).to_dense()
            tensor([[1., 1., 0.],
                    [1., 1., 1.],
                    [0., 1., 1.]])
        """
        return Graph(given.mask_form(mask_mod, nodes, batch, heads))

    @staticmethod
    def from_ranges(first: Tensor | int, stop: Tensor | int, sensors: int | None = None) -> Graph:
        """Query `i` attends to the keys `first[i] <= j < stop[i]`. It is built in linear time.

        That covers causal attention, windows, packed documents, padding, prefixes and a KV cache.

        Args:
            first: Integers `(queries,)`, `(batch, queries)` or `(batch, heads, queries)`, or one
                number. A range may be empty, or reach past the keys on either side.
            stop: Likewise.
            sensors: The number of keys. By default, that of queries.

        Examples:
            >>> import torch, graphattn as ga
            >>> i = torch.arange(3)
            >>> ga.Graph.from_ranges(i - 1, i + 1).to_dense()
            tensor([[1., 0., 0.],
                    [1., 1., 0.],
                    [0., 1., 1.]])
        """
        return Graph(masks.range_form(first, stop, sensors))

    @staticmethod
    def from_dense(matrix: Tensor) -> Graph:
        """From an adjacency matrix with a row for each update node.

        Args:
            matrix: Booleans or weights `(…, updates, sensors)`, 0 where there is no edge. The
                leading axes are `(batch, heads)`, `(batch,)` or none; any of them may be 1.
                Gradients flow back to the weights; any other matrix is copied. Blocks without
                edges are skipped.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.from_dense(torch.ones(2, 2).tril()).to_edge_index()
            tensor([[0, 0, 1],
                    [0, 1, 1]])
        """
        return Graph(given.dense_form(matrix))

    @staticmethod
    def from_points(points: Tensor, k: int | float) -> Graph:
        """Each point hears its `k` nearest by Euclidean distance, itself among them.

        Args:
            points: `(batch, nodes, axes)`, or `(nodes, axes)` for one graph with an edge list.
                A point that is not finite is padding.
            k: A count (int) or a share of the points (float). On a tie the lower index wins.
                Padding is never picked in a batch.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.from_points(torch.tensor([[[0.0], [1.0], [5.0]]]), 2).to_dense()[0, 0, 2]
            tensor([0., 1., 1.])
        """
        return Graph(given.point_form(points, k))

    @staticmethod
    def from_networkx(graph: Any, weight: str | None = "weight") -> Graph:
        """From networkx. Nodes are numbered in sorted order, and undirected edges run both ways.

        Args:
            graph: Any networkx graph.
            weight: The edge attribute that holds the weights, if any edge has it.

        Examples:
            >>> import networkx as nx, graphattn as ga
            >>> ga.Graph.from_networkx(nx.path_graph(2)).to_edge_index()
            tensor([[1, 0],
                    [0, 1]])
        """
        return Graph(exchange.from_networkx(graph, weight))

    @staticmethod
    def from_dgl(graph: Any, weight: str | None = "weight") -> Graph:
        """From DGL. Source nodes are the sensors.

        Args:
            graph: A DGL graph with one edge type, bipartite or not.
            weight: The entry of `edata` that holds the weights, if it has that.

        Examples:
            >>> import graphattn as ga
            >>> made_by_dgl = ga.Graph.full(3).to_dgl()  # doctest: +SKIP
            >>> ga.Graph.from_dgl(made_by_dgl).nodes  # doctest: +SKIP
            3
        """
        return Graph(exchange.from_dgl(graph, weight))

    @property
    def nodes(self) -> int:
        """The number of nodes of a graph with one node set."""
        if not self._form.one_set:
            raise InputError(
                f"this graph has {self.sensors:,} sensors and {self.updates:,} updates, "
                "so ask for .sensors or .updates"
            )
        return self.updates

    @property
    def sensors(self) -> int:
        """The number of nodes that can be heard: the tokens of `k` and `v`."""
        return self._form.sensors

    @property
    def updates(self) -> int:
        """The number of nodes that hear: the tokens of `q` and of the result."""
        return self._form.updates

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The grid of the update nodes that are no global tokens. In a layer it is always known."""
        return self._form.grid or None

    @property
    def sensor_grid(self) -> tuple[int, ...] | None:
        """Likewise for the sensors."""
        return self._form.sensor_grid or None

    @property
    def causal(self) -> bool:
        """Whether its pattern has a causal axis, so that no node may learn of later ones."""
        return self._form.causal

    @property
    def candidates(self) -> float | Tensor:
        """How many sensors each node chose among on a Top-k graph, and 1 on any other.

        It is a number, or broadcasts to `(batch, heads, updates, 1)`. `gin` divides its sum by it.
        """
        return scope_of(self).applied_to(self._form).candidates()

    @property
    def weights(self) -> Tensor | None:
        """The weight of each edge of `edges()`, `(…, edges)`, or None if there are none."""
        return self._form.edge_weights(self._form.home)

    def edges(self) -> tuple[Tensor, Tensor]:
        """`(sensor, update)` as int64 node numbers, sorted by update and then by sensor.

        Values on edges follow this order. It includes the edges of padding, which `live_edges`
        tells apart. For Top-k and other graphs that differ by sample, see `neighbours`.

        Returns:
            Two tensors `(edges,)`: the source of each edge, and its target. On a k-NN graph they
                are `(batch, edges)`.

        Examples:
            >>> import graphattn as ga
            >>> ga.Graph.full(2).edges()
            (tensor([0, 1, 0, 1]), tensor([0, 0, 1, 1]))
        """
        sensor, update = lists.edges(self._form)
        return sensor.clone(), update.clone()  # the originals are cached and shared

    def live_edges(self) -> Tensor:
        """Which of `edges()` each sample and head has: False where an edge touches padding.

        Returns:
            Booleans that broadcast to `(batch, heads, edges)`.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.full(2).masked(torch.tensor([[True, False]])).live_edges()
            tensor([[[ True, False, False, False]]])
        """
        asked = scope_of(self)
        form = asked.applied_to(self._form)
        return lists.live_edges(form, asked.device or form.home).expand(*asked.planes, -1)

    def neighbours(self) -> tuple[Tensor, Tensor]:
        """The sensors of each update node, on any graph and without padding, to gather by.

        Returns:
            `index` and `real`, each `(batch, heads, updates, most)`. A row of `index` has the
                node's sensors in rising order, and then zeros, where `real` is False. Outside a
                layer, `batch` and `heads` are 1 unless the graph differs along them.

        Examples:
            >>> import graphattn as ga
            >>> index, real = ga.Graph.from_pattern("causal(2)", 3).neighbours()
            >>> index[0, 0].tolist(), real[0, 0].tolist()
            ([[0, 0], [0, 1], [1, 2]], [[True, False], [True, True], [True, True]])
        """
        asked = scope_of(self)
        form = asked.applied_to(self._form)
        index, real = lists.neighbours(form, asked.device or form.home)
        return index.expand(*asked.planes, -1, -1), real.expand(*asked.planes, -1, -1)

    def degrees(
        self, device: torch.device | None = None, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """The total weight into each update node and out of each sensor, without padding.

        Args:
            device: Where to put them. By default, where the graph is.
            dtype: In what to sum them.

        Returns:
            Two tensors that broadcast to `(batch, heads, updates)` and `(batch, heads, sensors)`.

        Examples:
            >>> import graphattn as ga
            >>> ga.Graph.full((3, 2)).degrees()
            (tensor([3., 3.]), tensor([2., 2., 2.]))
        """
        asked = scope_of(self)
        form = asked.applied_to(self._form)
        found = dispatch.degrees(form, asked.backend, torch.device(device or form.home), dtype)
        return found[0].clone(), found[1].clone()  # the originals may be cached

    def arrange(self, values: Tensor) -> Tensor:
        """Values on the edges, from the order in which those were given to that of `edges()`.

        Args:
            values: `(edges as given, …)`. A self-loop that was added since gets zeros.

        Examples:
            >>> import torch, graphattn as ga
            >>> graph = ga.Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]), 2)
            >>> graph.arrange(torch.tensor([10, 20]))
            tensor([20, 10])
        """
        if not isinstance(values, Tensor):
            raise InputError(f"values on edges must be a tensor, got {type(values).__name__}")
        return self._form.arrange(values)

    def with_self_loops(self) -> Graph:
        """The graph in which every node also hears itself. An added self-loop has weight 1.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.from_edge_index(torch.tensor([[0], [1]]), 2).with_self_loops().to_dense()
            tensor([[1., 0.],
                    [1., 1.]])
        """
        if not self._form.one_set:
            raise InputError(
                f"only a graph with one node set has self-loops, got {self.sensors:,} sensors and "
                f"{self.updates:,} other update nodes"
            )
        return Graph(self._form.with_self_loops(), self._scope)

    def masked(self, mask: Tensor | None, sensor_mask: Tensor | None = None) -> Graph:
        """The graph without the edges of padding.

        Args:
            mask: Boolean `(batch, nodes)`, True for real nodes. With two node sets it is that of
                the update nodes, or None.
            sensor_mask: That of the sensors, where it is not `mask`.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.full(2).masked(torch.tensor([[True, False]])).sample().to_dense()
            tensor([[1., 0.],
                    [0., 0.]])
        """
        if mask is not None or sensor_mask is None:
            mask = lasting(check_mask(mask, (self.updates,)))
        if sensor_mask is not None:
            sensor_mask = lasting(check_mask(sensor_mask, (self.sensors,), "the sensors' mask"))
        elif self._form.one_set:
            sensor_mask = mask
        return Graph(self._form.with_masks(mask, sensor_mask), self._scope)

    def sample(self, index: int = 0, head: int = 0) -> Graph:
        """The graph of one sample and head, which has an edge list and can be exported.

        Args:
            index: The sample's place in the batch.
            head: The head, from 0.

        Examples:
            >>> import torch, graphattn as ga
            >>> q, k = torch.randn(2, 4, 3, 10, 8)  # each (batch, heads, nodes, head_dim)
            >>> ga.KNN(5)(q, k, (10,)).sample(3, head=2).to_edge_index().shape
            torch.Size([2, 50])
        """
        if parts := self._form.parts:
            if head not in range(-len(parts), len(parts)):
                raise InputError(f"the graph has {len(parts)} heads, so no head {head}")
            return Graph(of_one_sample(parts[head], index, 0))
        return Graph(of_one_sample(self._form, index, head))

    def to_dense(self) -> Tensor:
        """The adjacency matrix, with a row for each update node as in an attention mask.

        Returns:
            The weights `(…, updates, sensors)`, summed over repeats; an edge without one has 1.
                The leading axes are `(batch, heads)` if the graph differs along them.

        Examples:
            >>> import torch, graphattn as ga
            >>> ga.Graph.from_edge_index(torch.tensor([[1], [0]]), 2).to_dense()
            tensor([[0., 1.],
                    [0., 0.]])
        """
        exists, weights = self._form.matrices(self._form.home)
        return exists.float() if weights is None else torch.where(exists, weights, 0)

    def to_edge_index(self) -> Tensor:
        """`edges()` as one tensor, as PyTorch Geometric takes it.

        Returns:
            Integers `(2, edges)`. Row 0 is the source (the sensor) and row 1 the target.

        Examples:
            >>> import graphattn as ga
            >>> ga.Graph.full((2, 1)).to_edge_index()
            tensor([[0, 1],
                    [0, 0]])
        """
        return torch.stack(self.edges())

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph`, or a `MultiDiGraph` for repeats, with any weights as `"weight"`.

        With two node sets, the update nodes are numbered after the sensors.

        Examples:
            >>> import graphattn as ga
            >>> list(ga.Graph.full((2, 1)).to_networkx().edges)
            [(0, 2), (1, 2)]
        """
        return exchange.to_networkx(self._form)

    def to_dgl(self) -> Any:
        """A DGL graph, bipartite for two node sets, with any weights in `edata["weight"]`.

        Its source nodes are the sensors. It needs DGL.

        Examples:
            >>> import graphattn as ga
            >>> ga.Graph.full(3).to_dgl().num_edges()  # doctest: +SKIP
            9
        """
        return exchange.to_dgl(self._form)

    def __repr__(self) -> str:
        two = f"{self.sensors:,} sensors and {self.updates:,} updates"
        nodes = f"{self.updates:,} nodes" if self._form.one_set else two
        return f"<Graph of {nodes}, as {self._form.kind}>"


def scope_of(graph: Graph) -> scope.Scope:
    """What the layer asks of a primitive on `graph`."""
    return scope.current(graph._scope if isinstance(graph, Graph) else None)


def form_of(graph: Graph) -> Form:
    """How `graph` is stored."""
    if not isinstance(graph, Graph):
        raise InputError(
            f"graph must be a Graph, such as Graph.from_pattern(pattern, grid), "
            f"got {type(graph).__name__}"
        )
    return graph._form
