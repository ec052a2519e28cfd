"""A small, lopsided graph of every kind, with the tensors that its weights learn from."""

import torch

import graphattn as ga
from graphattn.core.graphs.builders import as_builder
from graphattn.core.graphs.builders.heads import Heads, Tokens, build
from graphattn.patterns import Pattern

BATCH, HEADS, GRID, OTHER_GRID = 2, 4, (5, 7), (3, 9)
NODES, OTHERS = 35, 27


def edge_list(sensors, updates, weighted):
    """Node 1 hears nobody, node 2 hears all that are heard, and nobody hears sensor 3."""
    exists = torch.rand(updates, sensors) < 0.2
    exists[1], exists[2], exists[:, 3] = False, True, False
    index = exists.nonzero().T.flip(0)[:, torch.randperm(int(exists.sum()))]
    weights = (torch.rand(index.shape[1]) + 0.5).requires_grad_() if weighted else None
    nodes = updates if sensors == updates else (sensors, updates)
    return ga.Graph.from_edge_index(index, nodes, weights), [weights] * weighted


def dense():
    matrix = torch.rand(BATCH, HEADS, NODES, OTHERS) * (
        torch.rand(BATCH, HEADS, NODES, OTHERS) < 0.3
    )
    matrix[..., 3] = matrix[:, :, 1] = 0
    return ga.Graph.from_dense(matrix.requires_grad_()), [matrix]


def built(graph, leaders=0, sensor_grid=None):
    """`q` and `k` have products that are exact in float32, so that every back end ranks alike."""
    builder, sensors = as_builder(graph), OTHERS if sensor_grid else NODES
    q, k = (
        ((torch.randn(BATCH, HEADS, leaders + nodes, 6) * 32).round() / 32).requires_grad_()
        for nodes in (NODES, sensors)
    )
    with torch.no_grad():
        for table in builder.parameters():
            table += 0.3 * torch.randn_like(table)
    form = build(builder, Tokens(q, k, q, k, GRID, sensor_grid))
    return ga.Graph(form), [q, k, *builder.parameters()]


RAW = {"symmetrize": "none", "self_loops": False}
GRAPHS = {
    "octagon": lambda: built("octagon"),
    "cells": lambda: built("neighbourhood(3)", leaders=2),
    "empty rows": lambda: built(Pattern.from_ascii("s . H")),
    "full": lambda: built("full", leaders=1),
    "two grids": lambda: built("square(2, 4)", sensor_grid=OTHER_GRID),
    "two grids, cells": lambda: built("cross(1)", leaders=1, sensor_grid=OTHER_GRID),
    "cross-attention": lambda: built("full", sensor_grid=OTHER_GRID),
    "edges": lambda: edge_list(NODES, NODES, False),
    "weighted edges": lambda: edge_list(NODES, NODES, True),
    "bipartite": lambda: edge_list(OTHERS, NODES, True),
    "dense": dense,
    "topk": lambda: built(ga.TopK(0.3, calibrate=GRID)),
    "topk, leaders": lambda: built(ga.TopK(4, symmetrize="upper", calibrate=GRID), leaders=2),
    "topk, binary": lambda: built(
        ga.TopK(3, symmetrize="lower", weights="binary", self_loops=False)
    ),
    "topk, two sets": lambda: built(ga.TopK(0.2, **RAW), sensor_grid=OTHER_GRID),
    "within": lambda: built(ga.TopK(0.4, within="octagon", calibrate=GRID), leaders=1),
    "knn": lambda: built(ga.KNN(4, dilation=2), leaders=1),
    "knn, two sets": lambda: built(ga.KNN(0.2), sensor_grid=OTHER_GRID),
    "routed": lambda: built(ga.Routed(9), leaders=1),
    "routed, two sets": lambda: built(ga.Routed(0.3), sensor_grid=OTHER_GRID),
    "points": lambda: (ga.Graph.from_points(torch.randn(BATCH, NODES, 3), 5), []),
    "by head": lambda: built(
        Heads([as_builder(g) for g in ("octagon", "cross", "full", "window(3)")])
    ),
}
