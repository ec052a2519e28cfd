"""Top-k on the `torch` back end works in blocks, and keeps only its inputs."""

import pytest
import torch
from cases import assert_agrees, ranked_apart, results

import graphattn as ga
from graphattn.core.graphs import scope
from graphattn.core.tensors import recomputing

GRID, NODES = (5, 7), 35


@pytest.mark.parametrize("pairs", [1, 2 * NODES**2, 6 * NODES**2])
@pytest.mark.parametrize("planes", [(3, 3), (1, 3), (3, 1)])
def test_blocks_of_heads_and_of_samples_give_the_whole(monkeypatch, pairs, planes):
    monkeypatch.setattr(recomputing, "BLOCK_ON_CPU", pairs)
    builder, (q, k) = ga.TopK(0.3, calibrate=GRID), ranked_apart(*planes, NODES, 4)
    v, mask = torch.randn(3, 3, NODES, 5, requires_grad=True), torch.rand(3, NODES) < 0.8

    def operator():
        graph = builder(q, k, GRID).masked(mask)
        return ga.softmax_sum(graph, v[:, :1], additive=(v[..., 0], v[:, :1, :, 1]))

    def compute(backend):
        torch.manual_seed(1)
        return scope.within(scope.Scope(backend, 0.3), operator)

    def degrees(way):
        graph = builder(q, k, GRID).masked(mask)
        matrix = graph.to_dense()
        both = graph.degrees() if way == "degrees" else (matrix.sum(-1), matrix.sum(-2))
        return torch.cat(both, dim=-1)

    leaves = [q, k, v, *builder.parameters()]
    assert_agrees(compute, leaves, "torch")
    found = scope.within(scope.Scope("torch"), lambda: degrees("degrees"))
    torch.testing.assert_close(
        results(lambda _: found, leaves, None), results(degrees, leaves, "sums")
    )


@pytest.mark.parametrize(
    ("op", "within"), [*((op, None) for op in ("dot", "gat", "gcn", "gin")), ("gat", "octagon")]
)
def test_nothing_is_kept_for_each_pair(op, within):
    layer = ga.GraphAttention(8, 2, ga.TopK(0.3, within=within), op, backend="torch")
    x, kept = torch.randn(2, *GRID, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        layer(x)
    assert max(tensor.numel() for tensor in kept) == x.numel()


def test_a_second_derivative(monkeypatch):
    monkeypatch.setattr(recomputing, "BLOCK_ON_CPU", 1)
    layer = ga.GraphAttention(8, 2, ga.TopK(0.4, calibrate=(2, 3)), "gcn", backend="torch").double()
    x = torch.randn(2, 2, 3, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="older compilers cannot follow a layer")
@pytest.mark.slow
def test_it_compiles_whole():
    layer = ga.GraphAttention(8, 2, ga.TopK(0.4), "gcn", backend="torch")
    x = torch.randn(2, 2, 3, 8, requires_grad=True)
    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(*(results(f, [x], x) for f in (compiled, layer)))
