"""The CPU kernels of edge lists on skewed graphs, at several thread counts."""

import math

import pytest
import torch
from cases import assert_agrees, needs_dgl, results, scattered, skip_unless_available

import graphattn as ga
from graphattn.support.timing import kept_for_backward

SENSORS, UPDATES = 53, 37


@pytest.fixture(autouse=True)
def _available():
    skip_unless_available("numba")


def skewed(sensors=SENSORS, updates=UPDATES, density=0.2, weighted=False):
    """Node 0 hears nobody, node 1 hears all but the last sensor, and nobody hears that one.

    A few edges come twice.
    """
    exists = torch.rand(updates, sensors) < 2 * density * torch.rand(updates, 1)
    exists[0], exists[1], exists[:, -1] = False, True, False
    index = exists.T.nonzero().T
    index = torch.cat([index, index[:, ::7]], dim=1)
    weights = torch.rand(index.shape[1]) * (torch.rand(index.shape[1]) < 0.9) if weighted else None
    sizes = updates if sensors == updates else (sensors, updates)
    return ga.Graph.from_edge_index(index, sizes, weights), index.shape[1]


def calls(graph, edges, batch, heads, own_heads, dim, layout):
    """Every primitive and score, by name, and the tensors that they read."""
    q = scattered(batch, heads, graph.updates, dim, layout=layout)
    k, v = (scattered(batch, own_heads, graph.sensors, d, layout=layout) for d in (dim, dim + 8))
    each, shared = torch.randn(batch, heads, edges), torch.randn(1, edges)
    a, e = torch.randn(heads, dim) / 3, torch.randn(*[batch] * (layout % 2), edges, 3 + layout)
    to_keys, to_values = (torch.randn(heads, d, 3 + layout) / 3 for d in (dim, dim + 8))
    leaves = [x.requires_grad_() for x in (q, k, v, each, shared, a, e, to_keys, to_values)]
    removed = torch.where(torch.rand(heads, edges) < 0.5, -math.inf, 0)
    terms = q[..., 0], k[..., 0]

    def softmax(v=v, **options):
        def compute(backend):
            torch.manual_seed(1)
            return ga.softmax_sum(graph, v, backend=backend, **options)

        return compute

    def of_terms(backend):
        return softmax(additive=terms, edge_features=(e, to_keys[:, :1], None))(backend)

    return leaves, {
        "dot": lambda b: ga.attention(q, k, v, graph, backend=b),
        "dropout": softmax(dot=(q, k), dropout=0.3),
        "features": softmax(dot=(q, k), edge_features=(e, to_keys, to_values), dropout=0.2),
        "features in values": softmax(scores=each, edge_features=(e, None, to_values)),
        "slope": softmax(additive=terms, negative_slope=1.5),
        "features in terms": of_terms,
        "gatv2": softmax(additive=(q, k, a), edge_bias=each),
        "gatv2 with features": softmax(k, additive=(q, k, a), edge_features=(e, to_keys, None)),
        "bias": lambda b: ga.attention(q, k, v, graph, backend=b, edge_bias=each + removed),
        "additive": lambda b: ga.softmax_sum(graph, v, additive=terms, backend=b),
        "scores": lambda b: ga.edge_scores(graph, q, k, scale=0.3, backend=b),
        "gatv2's scores": lambda b: ga.edge_scores(
            graph, q, k, vector=a, negative_slope=-0.5, edge_features=(e, to_keys), backend=b
        ),
        "softmax": lambda b: ga.softmax_sum(graph, v, scores=each, backend=b),
        "sum": lambda b: ga.weighted_sum(graph, v, backend=b),
        "normalised": lambda b: ga.weighted_sum(graph, v, normalise=True, backend=b),
        "weights": lambda b: ga.weighted_sum(graph, v, weights=each, backend=b),
        "shared": lambda b: ga.weighted_sum(graph, v, weights=shared.expand(heads, -1), backend=b),
    }


@pytest.mark.parametrize("seed", range(18))
def test_any_thread_count_is_right_and_repeats(threads, seed):
    threads(1 + seed % 3)
    graph, edges = skewed(density=(0.05, 0.5)[seed % 2], weighted=seed % 3 == 0)
    groupings = (1, 1), (6, 6), (4, 2), (4, 4), (8, 1), (3, 3), (6, 2)
    batch, (heads, own_heads) = 1 + seed // 9, groupings[seed % 7]
    if seed % 4 == 1:
        graph = graph.masked(torch.rand(batch, UPDATES) < 0.8, torch.rand(batch, SENSORS) < 0.8)
    dim = (16, 5, 24, 120)[seed % 4] if heads < 6 else 8
    leaves, each = calls(graph, edges, batch, heads, own_heads, dim, seed)
    for name, compute in each.items():
        first = results(compute, leaves, "numba")
        expected = results(compute, leaves, "torch")
        torch.testing.assert_close(
            first, expected, rtol=1e-4, atol=2e-4, msg=f"{name}: {{}}".format
        )
        assert all(map(torch.equal, first, results(compute, leaves, "numba")))


@pytest.mark.parametrize("backend", ["torch", pytest.param("dgl", marks=needs_dgl), "numba"])
def test_every_score_agrees_with_the_reference(backend):
    graph, edges = skewed(density=0.1, weighted=True)
    graph = graph.masked(torch.rand(2, UPDATES) < 0.8, torch.rand(2, SENSORS) < 0.8)
    leaves, each = calls(graph, edges, 2, 4, 2, 3, 1)
    for compute in each.values():
        assert_agrees(compute, leaves, backend)


def test_a_normalised_sum_has_every_derivative():
    graph, v = skewed()[0], torch.randn(2, 2, SENSORS, 8, requires_grad=True)
    matrix = graph.to_dense()
    matrix = matrix / (matrix.sum(1, keepdim=True) * matrix.sum(0)).clamp(min=1).sqrt()

    def derivatives(total):
        (slope,) = torch.autograd.grad(total(v).pow(3).sum(), v, create_graph=True)
        some = torch.autograd.functional.jacobian(lambda v: total(v)[0, 0, 1], v, vectorize=True)
        return total(v), slope, torch.autograd.grad(slope.sum(), v), some

    found = derivatives(lambda v: ga.weighted_sum(graph, v, normalise=True))
    torch.testing.assert_close(found, derivatives(matrix.matmul), rtol=1e-4, atol=1e-4)


def test_what_nobody_hears_reaches_nothing():
    graph, edges = skewed(weighted=True)
    leaves, each = calls(graph, edges, 2, 2, 2, 16, 0)
    clean = {name: results(compute, leaves, "numba") for name, compute in each.items()}
    with torch.no_grad():
        leaves[0][:, :, 0] = leaves[1][:, :, -1] = leaves[2][:, :, -1] = math.nan
    for name, compute in each.items():
        assert all(map(torch.equal, clean[name], results(compute, leaves, "numba"))), name


def test_a_row_of_the_least_bias_is_the_plain_mean():
    graph, edges = skewed()
    q, k, v = (torch.randn(1, 1, nodes, 8) for nodes in (UPDATES, SENSORS, SENSORS))
    bias = torch.full((1, edges), torch.finfo(torch.float32).min)
    out = ga.attention(q, k, v, graph, backend="numba", edge_bias=bias)
    sensor, update = graph.edges()
    torch.testing.assert_close(out[0, 0, 1], v[0, 0, sensor[update == 1]].mean(0))


def test_a_graph_without_edges():
    graph = ga.Graph.from_edge_index(torch.zeros(2, 0, dtype=torch.long), (SENSORS, UPDATES))
    leaves, each = calls(graph, 0, 2, 2, 1, 8, 0)
    for compute in each.values():
        assert not any(result.any() for result in results(compute, leaves, "numba"))


def test_a_graph_too_large_for_the_cache_keeps_only_its_inputs(threads):
    threads(2)
    nodes = 33_000
    graph = ga.Graph.from_edge_index(torch.randint(nodes, (2, 2 * nodes)), nodes)
    leaves = [torch.randn(1, 1, nodes, 64, requires_grad=True) for _ in range(3)]

    def attend(backend):
        return ga.attention(*leaves, graph, backend=backend)

    torch.testing.assert_close(results(attend, leaves, "numba"), results(attend, leaves, "torch"))
    features, index = 3 * nodes * 64 * 4, (3 * nodes + 1) * 8
    assert kept_for_backward(lambda: attend("auto")) <= features + index


@pytest.mark.parametrize("op", ["dot", "gat", "gatv2", "gcn", "gin"])
@pytest.mark.slow
def test_auto_takes_it_and_it_compiles_whole(op):
    graph, _ = skewed(UPDATES, weighted=True)
    layer, x = ga.GraphAttention(24, 2, graph, op), torch.randn(2, UPDATES, 24, requires_grad=True)
    mask = torch.rand(2, UPDATES) < 0.8
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with ga.record_paths() as taken:
        eager = results(lambda _: layer(x, mask=mask), [x], None)
    assert {choice.backend for choice in taken} == {"numba"}
    torch.testing.assert_close(results(lambda _: compiled(x, mask=mask), [x], None), eager)
