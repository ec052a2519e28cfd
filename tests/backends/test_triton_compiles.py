"""Every kernel compiles to GPU code, which the interpreter alone would never show.

`make test-triton-lowest` runs this file under the lowest Triton that is declared.
"""

import functools
import re
from pathlib import Path

import pytest
import torch

import graphattn as ga
from graphattn.core.backends import fused, triton
from graphattn.core.forms.ranked import MAX_NODES

pytestmark = pytest.mark.slow

SHARED_MEMORY = 99 * 1024  # the least that a block gets on any GPU from sm_80 on
GRID = (40, 40)
EDGES = ga.Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]), 1600, torch.ones(2))
LAYERS = {
    80: [
        {"graph": "octagon", "op": "dot"},
        {"graph": "octagon", "op": "dot", "grid": (1, 16), "batch": 1, "heads": 1},
        {"graph": ga.KNN(9), "op": "gat", "dtype": "float16", "dropout": 0.1, "mask": True},
    ],
    90: [
        {"graph": ga.Routed(512), "op": "dot", "dim": 64, "global_tokens": 1},
        {"graph": "cross", "op": "gin", "dtype": "float32", "dim": 70},
        {"graph": EDGES, "op": "gcn"},
        {"graph": ga.TopK(3, within="cross"), "op": "dot"},
    ],
}


@pytest.fixture
def compiled(request, monkeypatch):
    """From `(capability, arguments of triton_resources.layer_step)` to each layer's kernels."""
    pytest.importorskip("triton", minversion="3.6")
    if reason := fused.torch_problem():
        pytest.skip(reason)
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks import triton_resources as resources

    def compile_all(requests):
        steps = [(gpu, functools.partial(resources.layer_step, **own)) for gpu, own in requests]
        found = list(resources.compiled(steps))
        for (capability, _), kernels in zip(requests, found, strict=True):
            assert kernels
            for kernel in kernels:
                assert kernel.target == capability
                assert kernel.shared <= SHARED_MEMORY, kernel
                assert kernel.spills <= 256, kernel
                assert not kernel.atomics, kernel
                assert kernel.grid[0] < 2**31
                assert all(size < 2**16 for size in kernel.grid[1:])
        return found

    return compile_all


def kernels_in(*families):
    folder = Path(triton.__file__).parent
    sources = [(folder / f"{family}_kernels.py").read_text("utf-8") for family in families]
    return set(re.findall(r"@kernel\(.*\)\ndef (\w+)", "".join(sources)))


def test_each_kind_of_walk_and_score(compiled):
    requests = [(gpu, {"grid": GRID, **layer}) for gpu, own in LAYERS.items() for layer in own]
    layers = compiled(requests)
    every = [kernel for kernels in layers for kernel in kernels]
    assert {kernel.kernel for kernel in every} == kernels_in("tile", "routing")
    for kernel in every:
        assert kernel.tensor_cores or kernel.kernel in ("join", "principal_axes", "heights"), kernel
    assert [kernel.key for kernel in layers[0]] == [kernel.key for kernel in layers[1]]


def test_top_k_with_each_score_and_at_every_length(compiled):
    preset = {"graph": ga.TopK(0.3, calibrate=(16, 16)), "op": "gat", "grid": (16, 16), "dim": 64}
    plain = {
        "graph": ga.TopK(1, weights="attention", symmetrize="none", self_loops=False),
        "batch": 1,
        "heads": 1,
    }
    options = {"mask": True, "dropout": 0.1, "global_tokens": 1}
    first, *alike, wide, gcn, dot = compiled(
        [
            (90, preset),
            (90, preset | plain | {"grid": (1,)}),
            (90, preset | plain | {"grid": (MAX_NODES,)}),
            (90, preset | options | {"grid": (5, 9)}),
            (80, preset | {"dtype": "float32"}),
            (90, preset | {"op": "gcn"}),
            (90, preset | {"graph": ga.TopK(0.3), "op": "dot"}),
        ]
    )
    for kernels in alike:
        assert [kernel.key for kernel in kernels] == [kernel.key for kernel in first]
    names = {kernel.kernel for kernel in (*first, *wide, *gcn, *dot)}
    assert names == kernels_in("selection", "weight", "topk")
    with_products = {kernel.kernel for kernel in first if kernel.tensor_cores}
    assert with_products == {"score", "mark", "forward", "backward", "scores_backward"}
