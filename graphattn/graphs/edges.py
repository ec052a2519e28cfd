"""The edge form: any sparse graph, as a sorted list of edges that the whole batch shares."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphattn.errors import InputError, check_count
from graphattn.graphs.graph import Graph
from graphattn.patterns.limits import check_limit

MAX_NODES = 2**31


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class EdgeGraph(Graph):
    sensor: Tensor
    update: Tensor
    values: Tensor | None = None
    """The weights: `(edges,)`, or `(batch, heads, edges)` when they are attention."""
    copies: dict[Any, Any] = field(default_factory=dict)
    """The edges as other devices and back ends hold them."""

    @property
    def weights(self) -> Tensor | None:
        return self.values

    @property
    def home(self) -> torch.device:
        return self.sensor.device

    def batch_tensors(self) -> dict[str, Tensor]:
        tensors = super().batch_tensors()
        if self.values is not None and self.values.ndim == 3:
            tensors["the graph's weights"] = self.values
        return tensors

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device == self.home:
            return self.sensor, self.update
        if device not in self.copies:
            with torch.inference_mode(False):
                self.copies[device] = self.sensor.to(device), self.update.to(device)
        sensor, update = self.copies[device]
        return sensor, update


def edge_graph(edge_index: Tensor, nodes: int, weights: Tensor | None) -> EdgeGraph:
    """Check a user's edges, sort them and merge the repeated ones."""
    check_limit("the number of nodes in a graph", check_count("nodes", nodes), MAX_NODES)
    index = torch.as_tensor(edge_index)
    if index.ndim != 2 or len(index) != 2:
        raise InputError(f"an edge index has shape (2, edges), got {tuple(index.shape)}")
    if index.numel() and (index.is_floating_point() or index.dtype == torch.bool):
        raise InputError(f"an edge index holds integers, got {index.dtype}")
    index = index.long()
    if len(outside := index[(index < 0) | (index >= nodes)]):
        raise InputError(f"node numbers run from 0 to {nodes - 1}, got {int(outside[0])}")
    codes, merged = torch.unique(index[1] * nodes + index[0], return_inverse=True)
    if weights is not None:
        weights = _merged_weights(torch.as_tensor(weights).to(index.device), index, merged, codes)
    return EdgeGraph(nodes=nodes, sensor=codes % nodes, update=codes // nodes, values=weights)


def check_weights(weights: Tensor) -> None:
    if len(wrong := weights[~((weights >= 0) & weights.isfinite())]):
        raise InputError(f"edge weights must be finite and not negative, got {wrong[0].item()}")


def of_one_sample(graph: Graph, index: int, head: int) -> EdgeGraph:
    def pick(tensor: Tensor, own_axes: int) -> Tensor:
        if tensor.ndim == own_axes:
            return tensor
        for name, place, size in (("sample", index, len(tensor)), ("head", head, tensor.shape[1])):
            if size != 1 and place not in range(-size, size):
                raise InputError(f"the graph has {size} {name}s, so no {name} {place}")
        return tensor[index % len(tensor), head % tensor.shape[1]]

    if graph.per_sample:
        exists, matrix = graph.dense(graph.home)
        update, sensor = pick(exists, 2).nonzero(as_tuple=True)
        values = None if matrix is None else pick(matrix, 2)[update, sensor]
    else:
        sensor, update = graph.edge_list(graph.home)
        values = None if graph.weights is None else pick(graph.weights, 1)
        if (live := graph.live_edges(graph.home)) is not None:
            kept = pick(live, 1)
            sensor, update = sensor[kept], update[kept]
            values = None if values is None else values[kept]
    return EdgeGraph(nodes=graph.nodes, sensor=sensor, update=update, values=values)


def _merged_weights(weights: Tensor, index: Tensor, merged: Tensor, codes: Tensor) -> Tensor:
    if weights.shape != merged.shape:
        raise InputError(
            f"weights must have shape (edges,) = {tuple(merged.shape)}, got {tuple(weights.shape)}"
        )
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    check_weights(weights)
    places = torch.arange(len(merged), device=merged.device)
    first = torch.zeros_like(codes).scatter_reduce(0, merged, places, "amin", include_self=False)
    if len(clashes := index[:, weights[first][merged] != weights].T):
        sensor, update = clashes[0].tolist()
        raise InputError(f"the edge {sensor} → {update} is given twice with different weights")
    return weights[first]
