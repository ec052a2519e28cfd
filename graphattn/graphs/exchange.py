"""Graphs in from and out to networkx and DGL."""

from typing import Any

import networkx as nx
import torch
from torch import Tensor

from graphattn.errors import InputError
from graphattn.graphs.dgl_import import import_dgl
from graphattn.graphs.edges import edge_graph
from graphattn.graphs.graph import Graph


def from_networkx(graph: Any, weight: str | None) -> Graph:
    if not isinstance(graph, nx.Graph):
        raise InputError(f"expected a networkx graph, got {type(graph).__name__}")
    try:
        labels = sorted(graph)
    except TypeError:  # labels of mixed types have no order but that of the graph
        labels = list(graph)
    number = {label: index for index, label in enumerate(labels)}
    edges = list(graph.to_directed(as_view=True).edges(data=True))
    index = torch.tensor([(number[s], number[u]) for s, u, _ in edges], dtype=torch.long)
    weights = None
    if any(weight in data for _, _, data in edges):
        try:
            weights = torch.tensor([float(data.get(weight, 1)) for _, _, data in edges])
        except (TypeError, ValueError) as error:
            raise InputError(f"each edge's {weight!r} must be a number ({error})") from None
    return edge_graph(index.reshape(-1, 2).T, len(labels), weights)


def to_networkx(graph: Graph) -> Any:
    sensor, update = (nodes.tolist() for nodes in graph.edges())
    result = nx.DiGraph()
    result.add_nodes_from(range(graph.nodes))
    if (weights := _one_weight_an_edge(graph)) is None:
        result.add_edges_from(zip(sensor, update, strict=True))
    else:
        result.add_weighted_edges_from(zip(sensor, update, weights.tolist(), strict=True))
    return result


def from_dgl(graph: Any, weight: str | None) -> Graph:
    if not isinstance(graph, import_dgl().DGLGraph):
        raise InputError(f"expected a DGL graph, got {type(graph).__name__}")
    if len(graph.etypes) != 1 or graph.num_src_nodes() != graph.num_dst_nodes():
        raise InputError(
            "a DGL graph needs one edge type and as many source as destination nodes, got "
            f"types {graph.etypes} with {graph.num_src_nodes()} and {graph.num_dst_nodes()}"
        )
    weights = graph.edata[weight].squeeze(-1) if weight in graph.edata else None
    weights = None if weights is None else torch.atleast_1d(weights)
    return edge_graph(torch.stack(graph.edges()), graph.num_dst_nodes(), weights)


def to_dgl(graph: Graph) -> Any:
    result = import_dgl().graph(tuple(graph.to_edge_index()), num_nodes=graph.nodes)
    if (weights := _one_weight_an_edge(graph)) is not None:
        result.edata["weight"] = weights
    return result


def _one_weight_an_edge(graph: Graph) -> Tensor | None:
    if graph.weights is not None and graph.weights.ndim > 1:
        raise InputError("the weights differ by sample and head; choose with .sample(index, head)")
    return graph.weights
