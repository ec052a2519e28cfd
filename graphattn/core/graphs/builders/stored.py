"""Graphs as plain data, which `graph=` takes again. Files hold that, and no code."""

from collections.abc import Mapping
from typing import Any

from graphattn.core.graphs.builders import BUILDERS, KNN, Routed, Tiled, TopK, as_builder
from graphattn.core.graphs.builders.heads import Heads
from graphattn.patterns import Pattern
from graphattn.patterns.loading import as_pattern, in_gallery


def graph_data(graph: Any) -> Any:
    """What JSON can hold of a pattern, a built-in builder, a registered name or a list of those."""
    if isinstance(graph, list | tuple | Heads):
        return [graph_data(each) for each in graph]
    if isinstance(graph, Pattern) or (isinstance(graph, str) and in_gallery(graph)):
        return as_pattern(graph).to_dict()
    if _names_routed(graph):
        graph = as_builder(graph)
    if type(graph) is Tiled:
        return "full" if graph.pattern is None else graph.pattern.to_dict()
    if type(graph) is KNN:
        return {"name": "knn", "k": graph.k, "dilation": graph.dilation}
    if type(graph) is Routed:
        return _routed_data(graph)
    if type(graph) is TopK:
        return _topk_data(graph)
    if isinstance(graph, Mapping) and graph.get("within") is not None:
        return {**graph, "within": as_pattern(graph["within"]).to_dict()}
    return BUILDERS.stored(graph)


def as_trained(data: Any) -> Any:
    """Stored `data`, in which a routed graph with no arguments had the budget `"sqrt"`."""
    if isinstance(data, list | tuple):
        return [as_trained(each) for each in data]
    if not _names_routed(data):
        return data
    arguments = {} if isinstance(data, str) else data
    if arguments.get("exact") is None and arguments.get("tolerance") is None:
        return {"name": "routed", "exact": "sqrt"}
    return data


def _names_routed(graph: object) -> bool:
    name = graph.get("name") if isinstance(graph, Mapping) and "kernels" not in graph else graph
    return isinstance(name, str) and name == "routed"


def _routed_data(builder: Routed) -> dict[str, Any]:
    if builder.exact is None:
        return {"name": "routed", "tolerance": builder.tolerance}
    return {"name": "routed", "exact": builder.exact}


def _topk_data(builder: TopK) -> dict[str, Any]:
    data: dict[str, Any] = {"name": "topk", "k": builder.k, "symmetrize": builder.symmetrize}
    data |= {"self_loops": builder.self_loops, "weights": builder.weights}
    if builder.calibration is not None:
        data["calibrate"] = list(builder.calibration.grid)
    if builder.within is not None:
        data["within"] = graph_data(builder.within)
    return data
