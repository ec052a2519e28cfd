"""The tile kernels compile to GPU code, which the interpreter alone would never show."""

import torch

import graphattn as ga

GRID = (40, 40)
EDGES = ga.Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]), 1600, torch.ones(2))
LAYERS = {
    80: [
        {"graph": "octagon", "op": "dot"},
        {"graph": "octagon", "op": "dot", "grid": (1, 16), "batch": 1, "heads": 1},
        {"graph": ga.KNN(9), "op": "gat", "dtype": "float16", "dropout": 0.1, "mask": True},
    ],
    90: [
        {"graph": ga.Routed(), "op": "dot", "dim": 64, "global_tokens": 1},
        {"graph": "cross", "op": "gin", "dtype": "float32", "dim": 70},
        {"graph": EDGES, "op": "gcn"},
    ],
}


def test_each_kind_of_walk_and_score(compiled):
    requests = [(gpu, {"grid": GRID, **layer}) for gpu, own in LAYERS.items() for layer in own]
    layers = compiled(requests)
    for kernel in (kernel for kernels in layers for kernel in kernels):
        assert kernel.tensor_cores or kernel.kernel in ("join", "principal_axes", "heights"), kernel
        assert not kernel.atomics, kernel
        assert kernel.spills <= 256, kernel
    assert [kernel.key for kernel in layers[0]] == [kernel.key for kernel in layers[1]]
    assert {"principal_axes", "heights", "vote"} <= {kernel.kernel for kernel in layers[3]}
