"""The graph that one layer of a trained model makes for one image, seen from one patch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphattn.core.graphs.graph import Graph
from graphattn.core.layers.attention import GraphAttention
from graphattn.errors import InputError, by
from graphattn.vision.models.gha import GHA
from graphattn.vision.models.pat import PAT

MATRIX_SIDE = 512


@dataclass(frozen=True)
class Neighbours:
    """Whom a patch hears, with the weights of one head or their mean over the heads."""

    layer: int
    layers: int
    head: int | None
    heads: int
    patch: tuple[int, int]
    stride: int
    """The side of a patch, in pixels of the model's input."""
    weights: NDArray[np.float64]
    """`(rows, columns)` of the layer's grid, NaN where the patch has no neighbour."""
    matrix: NDArray[np.float64]
    """`(update, sensor)`, NaN where there is no edge. An entry is the largest of a block."""
    block: int
    """The side of those blocks; 1 unless there are more than `MATRIX_SIDE` patches."""
    probabilities: NDArray[np.float64]

    def ranked(self) -> list[tuple[int, int, float]]:
        """The row, column and weight of each neighbour, the strongest first."""
        places = np.argwhere(~np.isnan(self.weights)).tolist()
        found = [(row, column, float(self.weights[row, column])) for row, column in places]
        return sorted(found, key=lambda neighbour: -neighbour[2])


@torch.no_grad()
def find_neighbours(
    model: nn.Module,
    image: Tensor,
    layer: int = 0,
    patch: tuple[int, int] | None = None,
    head: int | None = None,
) -> Neighbours:
    """Run `model` on a `(1, channels, height, width)` image. `patch` is the centre by default."""
    layers = _attention_layers(model)
    layer = _checked("layer", layer, len(layers))
    attention, stride = layers[layer]
    head = None if head is None else _checked("head", head, attention.heads)

    seen: list[Tensor] = []
    with attention.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        probabilities = model(image)[0].softmax(0)
    rows, columns = seen[0].shape[1:3]
    row, column = (rows // 2, columns // 2) if patch is None else patch
    if not (0 <= row < rows and 0 <= column < columns):
        raise InputError(
            f"layer {layer} has {by((rows, columns))} patches, from 0,0 to "
            f"{rows - 1},{columns - 1}; got {row},{column}"
        )
    _, graph = attention(seen[0], return_weights=True)

    sensor, update, weight = _mean_edges(graph, range(attention.heads) if head is None else [head])
    own = update == row * columns + column
    weights = np.full(graph.nodes, np.nan)
    weights[sensor[own]] = weight[own]
    block = math.ceil(graph.nodes / MATRIX_SIDE)
    matrix = np.full((math.ceil(graph.nodes / block),) * 2, np.nan)
    np.fmax.at(matrix, (update // block, sensor // block), weight)
    return Neighbours(
        layer=layer,
        layers=len(layers),
        head=head,
        heads=attention.heads,
        patch=(row, column),
        stride=stride,
        weights=weights.reshape(rows, columns),
        matrix=matrix,
        block=block,
        probabilities=probabilities.double().numpy(),
    )


def _attention_layers(model: nn.Module) -> list[tuple[GraphAttention, int]]:
    """The attention layers in order, each with the side of its patches in pixels."""
    parts: list[tuple[nn.Module, int]]
    if isinstance(model, GHA):
        parts = [(model, model.tokenizer.reduction)]
    elif isinstance(model, PAT):
        parts = [(stage, model.settings.patch * 2**n) for n, stage in enumerate(model.stages)]
    else:
        raise InputError("only a GHA or PAT model has graphs to explain; this run is of neither")
    return [
        (module, stride)
        for part, stride in parts
        for module in part.modules()
        if isinstance(module, GraphAttention)
    ]


def _checked(what: str, index: int, count: int) -> int:
    if not -count <= index < count:
        raise InputError(f"the {what}s run from 0 to {count - 1}, got {index}")
    return index % count


def _mean_edges(
    graph: Graph, heads: range | list[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """The edges that any of `heads` has. A head that lacks an edge counts as 0 in its mean."""
    graphs = [graph.sample(0, head) for head in heads]
    sensor, update = torch.cat([own.to_edge_index() for own in graphs], 1).long().numpy()
    weights = [torch.ones(len(g.edges()[0])) if g.weights is None else g.weights for g in graphs]
    pairs, place = np.unique(update * graph.nodes + sensor, return_inverse=True)
    totals = np.bincount(place, torch.cat(weights).double().numpy())
    return pairs % graph.nodes, pairs // graph.nodes, totals / len(heads)
