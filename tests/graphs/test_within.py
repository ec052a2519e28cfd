"""Top-k within a pattern: each back end's edge list against the dense definition."""

import math
import random

import pytest
import torch
from cases import assert_agrees, random_pattern, ranked_apart, results, skip_unless_available

import graphattn as ga
from graphattn.errors import InputError
from graphattn.support.timing import peak_memory


@pytest.mark.parametrize("backend", ["torch", "dgl", "numba"])
@pytest.mark.parametrize("seed", range(32))
def test_it_is_the_dense_definition(backend, seed):
    skip_unless_available(backend)
    rng, (pattern, grid) = random.Random(seed), random_pattern(seed)
    builder = ga.TopK(
        rng.choice([1, 3, 100, 0.3, 0.6]),
        symmetrize=("none", "upper", "lower", "all")[seed % 4],
        self_loops=rng.random() < 0.5,
        weights="binary" if rng.random() < 0.25 else "attention",
        calibrate=grid if rng.random() < 0.3 else None,
        within=pattern,
    )
    for table in builder.parameters():
        table.data += 0.3 * torch.randn_like(table)
    nodes = math.prod(grid) + rng.choice([0, 0, 2])
    q, k = ranked_apart(rng.choice([1, 2]), rng.choice([1, 3]), nodes, 4, layout=seed)
    if seed % 3 == 0:
        k.data[:, :, 1::2] = k.data[:, :, :1]  # ties
    v = torch.randn(2, 3, nodes, 8, requires_grad=True)
    mask = torch.rand(2, nodes) < 0.7 if rng.random() < 0.5 else None

    def compute(backend):
        graph = builder(q, k, grid)
        graph = graph if mask is None else graph.masked(mask)
        sums = [
            ga.attention(v, v, v, graph, backend=backend),
            ga.softmax_sum(graph, v, additive=(v[..., 0], v[..., 1]), backend=backend),
            ga.weighted_sum(graph, v, self_loops=False, backend=backend),
        ]
        return torch.stack(sums)

    assert_agrees(compute, [q, k, v, *builder.parameters()], backend, 1e-4)
    graph = builder(q, k, grid)
    matrix = graph.to_dense()
    torch.testing.assert_close(graph.degrees(q.device), (matrix.sum(-1), matrix.sum(-2)))


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_is_fused_has_a_second_derivative_and_may_compile(op, compiles):
    skip_unless_available("numba")
    layer = ga.GraphAttention(16, 2, ga.TopK(5, within="disc(2)"), op)
    x, mask = torch.randn(2, 5, 9, 16, requires_grad=True), torch.rand(2, 5, 9) < 0.8

    def slope(backend):
        layer.backend = "auto" if backend == "numba" else backend
        return torch.autograd.grad(layer(x, mask=mask).square().sum(), x, create_graph=True)[0]

    assert_agrees(slope, [x], "numba", 1e-4)
    layer.backend = "auto"
    with ga.record_paths() as taken:
        eager = results(lambda _: layer(x, mask=mask), [x], None)
    assert {choice.backend for choice in taken} == {"numba"}
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(results(lambda _: compiled(x, mask=mask), [x], None), eager)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_its_memory_is_linear_and_only_calibration_limits_it(backend):
    skip_unless_available(backend)
    layer = ga.GraphAttention(4, 1, ga.TopK(2, within="cross"), "gcn", backend=backend)
    small, large = torch.randn(1, 40, 45, 4), torch.randn(1, 400, 45, 4)
    peaks = [peak_memory(lambda x=x: layer(x).sum().backward(), "cpu") for x in (small, large) * 2]
    assert peaks[3] <= 11 * peaks[2]
    layer = ga.GraphAttention(4, 1, ga.TopK(2, within="cross", calibrate=(4, 4)), "gcn")
    with pytest.raises(InputError, match="16,384"):
        layer(large)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("symmetrize", ["none", "all"])
def test_a_score_that_is_nan_is_not_hidden(backend, symmetrize):
    skip_unless_available(backend)
    q, k, v = torch.randn(3, 1, 1, 30, 4)
    k[:, :, 7] = math.nan
    graph = ga.TopK(2, symmetrize=symmetrize, within="cross")(q, k, (5, 6))
    got = ga.weighted_sum(graph, v, backend=backend).isnan()
    assert got[:, :, [1, 6, 7, 8, 13]].all()
    assert not got[:, :, 29].any()
