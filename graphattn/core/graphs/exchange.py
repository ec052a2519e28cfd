"""Graphs in from and out to networkx and DGL."""

from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.dgl_import import import_dgl
from graphattn.core.forms.base import Form
from graphattn.core.forms.edges import earlier
from graphattn.core.graphs.given import edge_form
from graphattn.errors import InputError


def from_networkx(graph: Any, weight: str | None) -> Form:
    import networkx as nx

    if not isinstance(graph, nx.Graph):
        raise InputError(f"expected a networkx graph, got {type(graph).__name__}")
    try:
        labels = sorted(graph)
    except TypeError:  # labels of mixed types have no order but that of the graph
        labels = list(graph)
    number = {label: index for index, label in enumerate(labels)}
    edges = list(graph.to_directed(as_view=True).edges(data=True))
    if not graph.is_directed():  # they were given in no order, so theirs is that of `edges()`
        edges.sort(key=lambda edge: (number[edge[1]], number[edge[0]]))
    index = [[number[edge[end]] for edge in edges] for end in (0, 1)]
    weights = None
    if any(weight in data for _, _, data in edges):
        try:
            weights = [float(data.get(weight, 1)) for _, _, data in edges]
        except (TypeError, ValueError) as error:
            raise InputError(f"each edge's {weight!r} must be a number ({error})") from None
    return edge_form(index, len(labels), weights)


def to_networkx(form: Form) -> Any:
    import networkx as nx

    sensor, update, weights = _one_graph(form)
    first_update = 0 if form.one_set else form.sensors
    ends = sensor.tolist(), (update + first_update).tolist()
    result = nx.MultiDiGraph() if earlier(sensor, update).any() else nx.DiGraph()
    result.add_nodes_from(range(first_update + form.updates))
    if weights is None:
        result.add_edges_from(zip(*ends, strict=True))
    else:
        result.add_weighted_edges_from(zip(*ends, weights.tolist(), strict=True))
    return result


def from_dgl(graph: Any, weight: str | None) -> Form:
    if not isinstance(graph, import_dgl().DGLGraph):
        raise InputError(f"expected a DGL graph, got {type(graph).__name__}")
    if len(graph.etypes) != 1:
        raise InputError(f"a DGL graph needs one edge type, got {graph.etypes}")
    weights = graph.edata[weight] if weight in graph.edata else None  # noqa: SIM401
    weights = weights.squeeze(1) if weights is not None and weights.ndim == 2 else weights
    source, _, target = graph.canonical_etypes[0]
    sides = graph.num_src_nodes(source), graph.num_dst_nodes(target)
    one_set = source == target and not graph.is_block
    return edge_form(torch.stack(graph.edges()), sides[0] if one_set else sides, weights)


def to_dgl(form: Form) -> Any:
    sensor, update, weights = _one_graph(form)
    edges = sensor.clone(), update.clone()
    if form.one_set:
        result = import_dgl().graph(edges, num_nodes=form.updates)
    else:
        counts = {"sensor": form.sensors, "update": form.updates}
        result = import_dgl().heterograph({("sensor", "informs", "update"): edges}, counts)
    if weights is not None:
        result.edata["weight"] = weights
    return result


def _one_graph(form: Form) -> tuple[Tensor, Tensor, Tensor | None]:
    sensor, update = form.edge_list(form.home)
    weights = form.edge_weights(form.home)
    if form.masked or (weights is not None and weights.ndim > 1):
        raise InputError("this graph differs by sample or head; choose with .sample(index, head)")
    return sensor, update, weights
