"""The two layers without attention."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_remaining_self_loops, add_self_loops

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import weighted_sum
from graphattn.core.tensors.precision import wide
from graphattn.fronts.pyg.base import Fused, Pair, Size, may_have_loops, plain


def _summed(graph: Graph, x: Tensor, weights: Tensor | None) -> Tensor:
    """`x` is `(…, nodes, features)`, and `weights` are in the order of `graph.edges()`."""
    v = x.reshape(-1, 1, *x.shape[-2:])
    out = weighted_sum(graph, v, weights=None if weights is None else weights[None])
    return out.view(*x.shape[:-2], graph.updates, x.shape[-1])


class GCNConv(Fused, pyg.GCNConv):  # type: ignore[misc]
    """`torch_geometric.nn.GCNConv`, with no vector stored for any edge."""

    _sorted: tuple[Any, Graph, Tensor | None] | None = None
    """With `cached=True`: what PyG has cached, and the graph and the weights made from that."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        out: Tensor
        reason = self._refusal(x, edge_index) if isinstance(x, Tensor) else "x is not one tensor"
        if edge_weight is not None and not (
            edge_weight.ndim == 1 and edge_weight.is_floating_point()
        ):
            reason = reason or "edge_weight is not (edges,) floats"
        if self._declines(reason):
            # propagate_type: (x: Tensor, edge_weight: OptTensor)
            out = super().forward(x, edge_index, edge_weight)
            return out

        scale = None
        if not self.normalize:
            graph, weights = self._weighted(edge_index, edge_weight, x.size(-2))
        elif self.cached or edge_index.layout != torch.strided:
            graph, weights = self._normalised(edge_index, edge_weight, x)
        else:
            graph, weights = self._weighted(*self._looped(edge_index, edge_weight, x), x.size(-2))
            scale = _scale(graph, weights, wide(x.dtype))
        out, given = self.lin(x), x.dtype if weights is None else weights.dtype
        dtype = (
            out.dtype
            if weights is None and scale is None
            else torch.promote_types(out.dtype, given)
        )
        if scale is None:
            out = _summed(graph, out.to(dtype), weights)
        else:
            out = (scale * _summed(graph, scale * out, weights)).to(dtype)
        return out if self.bias is None else out + self.bias

    def _weighted(
        self, edge_index: Tensor, edge_weight: Tensor | None, nodes: int
    ) -> tuple[Graph, Tensor | None]:
        graph, values = self._graph(edge_index, (nodes, nodes))
        weights = edge_weight if values is None else values
        return graph, None if weights is None else graph.arrange(weights)

    def _looped(self, edge_index: Tensor, edge_weight: Tensor | None, x: Tensor) -> Any:
        if not self.add_self_loops:
            return edge_index, edge_weight
        add = add_remaining_self_loops if may_have_loops(edge_index) else add_self_loops
        return add(plain(edge_index), edge_weight, 2.0 if self.improved else 1.0, x.size(-2))

    def _normalised(
        self, edge_index: Tensor, edge_weight: Tensor | None, x: Tensor
    ) -> tuple[Graph, Tensor | None]:
        """By PyG's own rule, and through its cache."""
        nodes, edges = x.size(-2), self._cached_edge_index
        if edges is None:
            if edge_index.layout == torch.strided:
                self._graph(edge_index, (nodes, nodes))  # for a clear error on a bad index
            options = self.improved, self.add_self_loops, self.flow, x.dtype
            edges = gcn_norm(edge_index, edge_weight, nodes, *options)
        if not self.cached:
            return self._weighted(*edges, nodes)
        if self._sorted is None or self._sorted[0] is not edges or self._sorted[1].sensors != nodes:
            self._cached_edge_index, self._sorted = edges, (edges, *self._weighted(*edges, nodes))
        return self._sorted[1:]


def _scale(graph: Graph, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`(nodes, 1)`: one over the root of the weight into each node, or 0 where there is none."""
    if weights is None:
        degree = graph.degrees(dtype=dtype)[0][:, None]
    else:
        degree = _summed(graph, weights.new_ones(graph.sensors, 1, dtype=dtype), weights)
    return degree.masked_fill(degree == 0, torch.inf).rsqrt()


class GINConv(Fused, pyg.GINConv):  # type: ignore[misc]
    """`torch_geometric.nn.GINConv`, with no vector stored for any edge."""

    def forward(self, x: Tensor | Pair, edge_index: Tensor, size: Size = None) -> Any:
        if self._declines(self._refusal(x, edge_index, size)):
            # propagate_type: (x: OptPairTensor)
            return super().forward(x, edge_index, size)
        heard, own = (x, x) if isinstance(x, Tensor) else x
        graph, values = self._graph(edge_index, self._sides(x, size))
        out = _summed(graph, heard, None if values is None else graph.arrange(values))
        return self.nn(out if own is None else torch.addcmul(out, 1 + self.eps, own))
