"""The three attention layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import add_self_loops, remove_self_loops, softmax
from torch_geometric.utils.loop import compute_loop_attr
from torch_geometric.utils.sparse import set_sparse_value

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import edge_scores, softmax_sum, weighted_sum
from graphattn.core.tensors.precision import no_autocast
from graphattn.fronts.pyg.base import Fused, Pair, Size, is_plain, may_have_loops

_WEIGHTS_FOR_FALSE = torch_geometric.__version__.startswith(("2.6.", "2.7."))
"""Whether PyG's GAT layers take `return_attention_weights=False` for True."""


class _Edges(NamedTuple):
    graph: Graph
    edge_index: Callable[[], Tensor]
    """The edges as PyG has them after adding self-loops."""
    features: Tensor | None
    """In the order of `graph.edges()`."""


def _refusal(layer: Any, x: Any, edge_index: Any, edge_attr: Any, size: Size = None) -> str | None:
    reason: str | None = layer._refusal(x, edge_index, size)
    if reason or (edge_attr is None and layer.lin_edge is None):
        return reason
    if edge_attr is None or layer.lin_edge is None:
        return "edge_attr and edge_dim do not come together"
    if edge_attr.ndim not in (1, 2) or not edge_attr.is_floating_point():
        return "edge_attr is not (edges, edge_dim) floats"
    if not is_plain(layer.lin_edge) or layer.lin_edge.bias is not None:
        return "lin_edge is wrapped, replaced or hooked"
    return None


def _edges(
    layer: Any, edge_index: Tensor, edge_attr: Tensor | None, sides: tuple[int, int], loops: bool
) -> _Edges:
    """With `loops`, PyG's self-loops take the place of the given ones."""
    nodes, listed = min(sides), edge_index.layout == torch.strided
    if loops and (not listed or may_have_loops(edge_index)):
        edge_index, edge_attr = remove_self_loops(edge_index, edge_attr)

    def index() -> Any:
        if not loops:
            return edge_index
        return add_self_loops(edge_index, None, None if listed else layer.fill_value, nodes)[0]

    # The graph checks the index before anything reads by it.
    graph, _ = (
        layer._graph(edge_index, sides, nodes * loops) if listed else layer._graph(index(), sides)
    )
    if edge_attr is None:
        return _Edges(graph, index, None)
    if loops:
        added = compute_loop_attr(edge_index, edge_attr, nodes, False, layer.fill_value)
        edge_attr = torch.cat([edge_attr, added])
    features = graph.arrange(edge_attr)
    return _Edges(graph, index, features if features.ndim == 2 else features[:, None])


def _by_head(layer: Any, x: Tensor) -> Tensor:
    return x.view(1, -1, layer.heads, layer.out_channels).transpose(1, 2)


def _joined(layer: Any, out: Tensor) -> Tensor:
    out = out.transpose(1, 2)
    return out.reshape(-1, layer.heads * layer.out_channels) if layer.concat else out.mean((0, 2))


def _edge_matrix(layer: Any, edge_attr: Tensor) -> Tensor:
    if isinstance(layer.lin_edge.weight, nn.UninitializedParameter):
        layer.lin_edge(edge_attr[:1].view(1, -1))
    matrix: Tensor = layer.lin_edge.weight.view(layer.heads, layer.out_channels, -1)
    return matrix


def _dropout(layer: Any) -> float:
    return float(layer.dropout) if layer.training else 0.0


def _attention(graph: Graph, scores: Tensor) -> Tensor:
    """`(edges, heads)`, in the order of `graph.edges()`."""
    alpha: Tensor = softmax(scores[0].T, graph.edges()[1], num_nodes=graph.updates)
    return alpha


def _as_given(graph: Graph, alpha: Tensor) -> Tensor:
    place = graph.arrange(torch.arange(alpha.size(0), device=alpha.device))
    return torch.empty_like(alpha).index_copy(0, place, alpha)


def _additive(
    layer: Any,
    edges: _Edges,
    terms: tuple[Tensor, ...],
    v: Tensor,
    to_keys: Tensor | None,
    residual: Tensor | None,
    return_weights: bool | None,
) -> Any:
    """GAT's or GATv2's result."""
    graph, slope, alpha = edges.graph, layer.negative_slope, None
    features = None if edges.features is None or to_keys is None else (edges.features, to_keys)
    if return_weights is None or not (return_weights or _WEIGHTS_FOR_FALSE):
        added = None if features is None else (*features, None)
        options = {"negative_slope": slope, "edge_features": added, "dropout": _dropout(layer)}
        out = softmax_sum(graph, v, additive=terms, **options)
    else:
        if len(terms) == 2:
            terms = terms[0][..., None], terms[1][..., None], v.new_ones(layer.heads, 1)
        q, k, vector = terms
        scores = edge_scores(
            graph, q, k, vector=vector, negative_slope=slope, edge_features=features
        )
        alpha = F.dropout(_attention(graph, scores.to(v.dtype)), layer.dropout, layer.training)
        out = weighted_sum(graph, v, weights=alpha.T)
    out = _joined(layer, out)
    if residual is not None:
        out = out + residual
    if layer.bias is not None:
        out = out + layer.bias
    if alpha is None:
        return out
    alpha, index = _as_given(graph, alpha), edges.edge_index()
    return out, (index if index.layout == torch.strided else set_sparse_value(index, alpha), alpha)


class GATConv(Fused, pyg.GATConv):  # type: ignore[misc]
    """`torch_geometric.nn.GATConv`, with no vector stored for any edge."""

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.lin_edge is None or edge_attr is None:  # this layer takes either without the other
            reason, features = self._refusal(x, edge_index, size), None
        else:
            reason, features = _refusal(self, x, edge_index, edge_attr, size), edge_attr
        if self._declines(reason):
            # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
            # propagate_type: (x: OptPairTensor, alpha: Tensor)
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        heard, own = (x, x) if isinstance(x, Tensor) else x
        residual = None if self.res is None or own is None else self.res(own)
        source = target = (self.lin_src if self.lin is None else self.lin)(heard)
        if self.lin is None or own is not heard:
            linear = self.lin_dst if self.lin is None else self.lin
            target = None if own is None else linear(own)
        sides = self._sides(x, size)
        dtype = torch.promote_types(source.dtype, self.att_src.dtype)
        with no_autocast(heard.device):
            heard_terms, own_terms = self._terms(source, target, dtype)
            to_keys = None
            if features is not None:
                to_keys = self.att_edge.transpose(0, 1) @ _edge_matrix(self, features)
        if own_terms is None:
            own_terms = heard_terms.new_zeros(1, self.heads, sides[1])
        edges = _edges(self, edge_index, features, sides, self.add_self_loops)
        terms, v = (own_terms, heard_terms), _by_head(self, source.to(dtype))
        return _additive(self, edges, terms, v, to_keys, residual, return_attention_weights)

    def _terms(self, source: Tensor, target: Tensor | None, dtype: torch.dtype) -> Any:
        """Each side's `(1, heads, nodes)`. One matrix product serves all heads."""
        own_head = torch.eye(self.heads, dtype=dtype, device=source.device)[:, :, None]
        vectors = torch.stack([self.att_src, self.att_dst])
        matrix = (vectors * own_head).view(2 * self.heads, -1)
        if target is source:
            return F.linear(source.to(dtype), matrix).T[None].chunk(2, dim=1)
        pairs = zip((source, target), matrix.chunk(2), strict=True)
        return [None if x is None else F.linear(x.to(dtype), own).T[None] for x, own in pairs]


class GATv2Conv(Fused, pyg.GATv2Conv):  # type: ignore[misc]
    """`torch_geometric.nn.GATv2Conv`, with no vector stored for any edge."""

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if edge_attr is None:
            reason = self._refusal(x, edge_index)
        else:
            reason = _refusal(self, x, edge_index, edge_attr)
        if self._declines(reason or _lacks_targets(x)):
            # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)
            # propagate_type: (x: PairTensor, alpha: Tensor)
            return super().forward(x, edge_index, edge_attr, return_attention_weights)

        heard, own = (x, x) if isinstance(x, Tensor) else x
        residual = None if self.res is None else self.res(own)
        source = self.lin_l(heard)
        target = source if self.share_weights and own is heard else self.lin_r(own)
        dtype = torch.promote_types(source.dtype, self.att.dtype)
        q, k = _by_head(self, target.to(dtype)), _by_head(self, source.to(dtype))
        edges = _edges(self, edge_index, edge_attr, self._sides(x), self.add_self_loops)
        to_keys = None if edge_attr is None else _edge_matrix(self, edge_attr)
        terms = q, k, self.att[0]
        return _additive(self, edges, terms, k, to_keys, residual, return_attention_weights)


class TransformerConv(Fused, pyg.TransformerConv):  # type: ignore[misc]
    """`torch_geometric.nn.TransformerConv`, with no vector stored for any edge."""

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self._declines(_refusal(self, x, edge_index, edge_attr) or _lacks_targets(x)):
            # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)
            return super().forward(x, edge_index, edge_attr, return_attention_weights)

        heard, own = (x, x) if isinstance(x, Tensor) else x
        q = _by_head(self, self.lin_query(own))
        k, v = _by_head(self, self.lin_key(heard)), _by_head(self, self.lin_value(heard))
        graph, _, features = _edges(self, edge_index, edge_attr, self._sides(x), False)
        added = None
        if features is not None:
            matrix = _edge_matrix(self, features)
            added = features, matrix, matrix
        out = softmax_sum(graph, v, dot=(q, k), edge_features=added, dropout=_dropout(self))
        out = _joined(self, out)
        if self.root_weight:
            skipped = self.lin_skip(own)
            if self.lin_beta is None:
                out = out + skipped
            else:
                gate = self.lin_beta(torch.cat([out, skipped, out - skipped], dim=-1)).sigmoid()
                out = torch.lerp(out, skipped, gate)
        if not isinstance(return_attention_weights, bool):  # PyG returns them for False too
            return out
        scores = edge_scores(graph, q, k, edge_features=None if added is None else added[:2])
        return out, (edge_index, _as_given(graph, _attention(graph, scores)))


def _lacks_targets(x: Tensor | Pair) -> str | None:
    return None if isinstance(x, Tensor) or x[1] is not None else "the targets have no features"
