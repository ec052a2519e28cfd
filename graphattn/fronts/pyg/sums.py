"""The two layers without attention."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_remaining_self_loops, add_self_loops

from graphattn.core.backends import choices
from graphattn.core.forms.edges import check_ends
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.core.operators.primitives import weighted_sum
from graphattn.core.tensors.precision import wide
from graphattn.core.tensors.tracing import is_eager
from graphattn.fronts.pyg.base import Fused, Pair, Size, may_have_loops, plain

_MOST_UNSORTED = 2**22
"""Up to so many edges × features, a sum on one thread is done before a sort would pay off."""


def _is_short(x: Tensor, width: int, edge_index: Tensor, weights: Tensor | None) -> bool:
    if not (is_eager(x) and x.ndim == 2 and x.dtype == torch.float32):
        return False
    if weights is not None and (weights.requires_grad or weights.shape != edge_index.shape[1:]):
        return False
    listed = edge_index.layout == torch.strided and edge_index.dtype == torch.int64
    plain_weights = weights is None or (weights.dtype == torch.float32 and weights.is_cpu)
    return listed and plain_weights and edge_index.shape[1] * width <= _MOST_UNSORTED


def _short_sum(
    layer: Fused, x: Tensor, edge_index: Tensor, weights: Tensor | None, updates: int
) -> Tensor:
    from graphattn.core.backends.numba.unsorted import summed

    choices.note(choices.Choice("numba", "unsorted/weighted_sum", {}), False)
    return summed(x, layer._index(edge_index), weights, updates)


def _sorted(
    layer: Fused, edge_index: Tensor, weights: Tensor | None, sides: tuple[int, int]
) -> tuple[Graph, Tensor | None]:
    """The graph, and the weights in its order. Those of a sparse matrix are its values."""
    graph, values = layer._graph(edge_index, sides)
    weights = weights if values is None else values
    return graph, None if weights is None else graph.arrange(weights)


def _sum(x: Tensor, graph: Graph, weights: Tensor | None) -> Tensor:
    """`x` is `(…, nodes, features)`."""
    v = x.reshape(-1, 1, *x.shape[-2:])
    out = weighted_sum(graph, v, weights=None if weights is None else weights[None])
    return out.view(*x.shape[:-2], graph.updates, x.shape[-1])


class GCNConv(Fused, pyg.GCNConv):  # type: ignore[misc]
    """`torch_geometric.nn.GCNConv`, with no vector stored for any edge."""

    _cached_edge_index: Any
    _cached_graph: tuple[Tensor, Graph, Tensor | None] | None = None
    """With `cached=True`: the edges that PyG has cached, and what `_sorted` made of them."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Any:
        reason = self._refusal(x, edge_index) if isinstance(x, Tensor) else "x is not one tensor"
        if edge_weight is not None and (
            edge_weight.ndim != 1 or not edge_weight.is_floating_point()
        ):
            reason = reason or "edge_weight is not (edges,) floats"
        if self._declines(reason):
            # propagate_type: (x: Tensor, edge_weight: OptTensor)
            return super().forward(x, edge_index, edge_weight)

        out, sides = self.lin(x), self._sides(x)
        given = x.dtype if self.normalize else out.dtype
        dtype = torch.promote_types(out.dtype, given if edge_weight is None else edge_weight.dtype)
        out, listed = out.to(dtype), edge_index.layout == torch.strided
        short = _is_short(out, self.out_channels, edge_index, edge_weight)
        if self.normalize and listed and not (short or self.cached):
            out = self._scaled_sum(out, edge_index, edge_weight).to(dtype)
            return out if self.bias is None else out + self.bias

        if self.normalize:
            edge_index, edge_weight = self._normalised(x, edge_index, edge_weight)
        if _is_short(out, self.out_channels, edge_index, edge_weight):
            out = _short_sum(self, out, edge_index, edge_weight, sides[1])
        elif self.normalize and self.cached:
            kept = self._cached_graph
            if kept is None or kept[0] is not edge_index or kept[1].sensors != sides[0]:
                kept = self._cached_graph = (
                    edge_index,
                    *_sorted(self, edge_index, edge_weight, sides),
                )
            out = _sum(out, *kept[1:])
        else:
            out = _sum(out, *_sorted(self, edge_index, edge_weight, sides))
        return out if self.bias is None else out + self.bias

    def _looped(self, edge_index: Tensor, edge_weight: Tensor | None, nodes: int) -> Any:
        if not self.add_self_loops:
            return edge_index, edge_weight
        add = add_remaining_self_loops if may_have_loops(edge_index) else add_self_loops
        return add(plain(edge_index), edge_weight, 2.0 if self.improved else 1.0, nodes)

    def _scaled_sum(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        """The nodes are scaled by their degrees before and after the sum, in place of each edge."""
        nodes, dtype = x.size(-2), wide(x.dtype)
        if edge_weight is None and not (self.add_self_loops and may_have_loops(edge_index)):
            graph, weights = self._graph(edge_index, (nodes, nodes), nodes * self.add_self_loops)
        else:
            edge_index, edge_weight = self._looped(edge_index, edge_weight, nodes)
            graph, weights = _sorted(self, edge_index, edge_weight, (nodes, nodes))
        if weights is None:
            form: Any = form_of(graph)
            degree = form.edges.by_update(nodes, x.device)[0].diff().to(dtype)[:, None]
        else:
            degree = _sum(x.new_ones(nodes, 1, dtype=dtype), graph, weights)
        scale: Tensor = degree.masked_fill(degree == 0, torch.inf).rsqrt()
        return scale * _sum(scale * x, graph, weights)

    def _normalised(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Any:
        """The edges and their weights, by PyG's own rule and through its cache."""
        if self._cached_edge_index is not None:
            return self._cached_edge_index
        nodes, loops = x.size(-2), self.add_self_loops
        if edge_index.layout == torch.strided:
            if not torch.compiler.is_compiling():
                check_ends(plain(edge_index), nodes, nodes)
            (edge_index, edge_weight), loops = self._looped(edge_index, edge_weight, nodes), False
        edges = gcn_norm(edge_index, edge_weight, nodes, self.improved, loops, self.flow, x.dtype)
        if self.cached:
            self._cached_edge_index = edges
        return edges


class GINConv(Fused, pyg.GINConv):  # type: ignore[misc]
    """`torch_geometric.nn.GINConv`, with no vector stored for any edge."""

    def forward(self, x: Tensor | Pair, edge_index: Tensor, size: Size = None) -> Any:
        if self._declines(self._refusal(x, edge_index, size)):
            # propagate_type: (x: OptPairTensor)
            return super().forward(x, edge_index, size)
        (heard, own), sides = (x, x) if isinstance(x, Tensor) else x, self._sides(x, size)
        if _is_short(heard, heard.shape[-1], edge_index, None):
            out = _short_sum(self, heard, edge_index, None, sides[1])
        else:
            out = _sum(heard, *_sorted(self, edge_index, None, sides))
        return self.nn(out if own is None else torch.addcmul(out, 1 + self.eps, own))
