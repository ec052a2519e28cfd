"""What an edge list means: its order, its repeats, its weights and its node sets."""

import networkx as nx
import pytest
import torch
from cases import needs_dgl
from torch.testing import assert_close

import graphattn as ga
from graphattn.core.backends.dgl_import import import_dgl

BACKENDS = ["reference", "torch", pytest.param("dgl", marks=needs_dgl), "numba"]
TWICE = torch.tensor([[0, 1, 0], [2, 2, 2]])
V = torch.tensor([6.0, 12, 0]).view(1, 1, 3, 1)


@pytest.mark.parametrize(("count", "edges"), [(1, 0), (1, 300), (2, 70_000), (3, 100_001)])
def test_the_sort_keeps_repeats_in_the_order_given(threads, count, edges):
    threads(count)
    index = torch.stack([torch.randint(23, (edges,)), torch.randint(1, 40, (edges,))])
    graph = ga.Graph.from_edge_index(index, (23, 41))
    order = torch.argsort(index[1] * 23 + index[0], stable=True)
    assert torch.equal(graph.arrange(torch.arange(edges)), order)
    assert torch.equal(graph.to_edge_index(), index[:, order])
    heard = ga.weighted_sum(graph, torch.ones(1, 1, 23, 1)).flatten()
    assert torch.equal(heard.long(), index[1].bincount(minlength=41))
    if edges:
        index[1, -1] = 41
        with pytest.raises(ValueError, match="update numbers run from 0 to 40, got 41"):
            ga.Graph.from_edge_index(index, (23, 41))


def test_self_loops_are_added_only_where_there_is_none():
    index = torch.tensor([[1, 3, 1, 0, 3], [1, 2, 1, 2, 2]])
    graph = ga.Graph.from_edge_index(index, 4, torch.arange(2.0, 7)).with_self_loops()
    assert graph.to_edge_index().tolist() == [[0, 1, 1, 0, 2, 3, 3, 3], [0, 1, 1, 2, 2, 2, 2, 3]]
    assert graph.weights.tolist() == [1, 2, 4, 5, 1, 3, 6, 1]
    assert graph.arrange(torch.arange(1, 6)).tolist() == [0, 1, 3, 4, 0, 2, 5, 0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_repeat_counts_and_has_its_own_values(backend):
    graph, zeros = ga.Graph.from_edge_index(TWICE, 3), torch.zeros_like(V)
    weighted = ga.Graph.from_edge_index(TWICE, 3, torch.tensor([2.0, 1, 3]))
    bias = graph.arrange(torch.tensor([1.0, 2, 3])).log()[None]
    found = [
        ga.weighted_sum(graph, V, backend=backend),
        ga.weighted_sum(weighted, V, backend=backend),
        ga.attention(zeros, zeros, V, graph, backend=backend),
        ga.attention(zeros, zeros, V, graph, backend=backend, edge_bias=bias + bias),
    ]
    assert_close(torch.stack(found).flatten(1)[:, 2], torch.tensor([24, 42, 8, 108 / 14]))


@pytest.mark.parametrize("route", ["networkx", pytest.param("dgl", marks=needs_dgl)])
def test_repeats_survive_a_round_trip(route):
    graph = ga.Graph.from_edge_index(TWICE, 3, torch.tensor([2.0, 1, 3]))
    back = getattr(ga.Graph, f"from_{route}")(getattr(graph, f"to_{route}")())
    assert back.weights.tolist() == [2, 3, 1]
    assert ga.Graph.from_networkx(nx.MultiGraph([(0, 1), (0, 1)])).to_dense()[0, 1] == 2


def test_heads_with_their_own_graphs_keep_repeats():
    graphs = [ga.Graph.from_edge_index(index, 3) for index in (TWICE, TWICE[:, 1:])]
    _, weights = ga.GraphAttention(4, 2, graphs, "gcn")(torch.randn(1, 3, 4), return_weights=True)
    assert weights.weights.tolist() == [[[1, 1, 1], [1, 0, 1]]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("source", ["edges", "matrices"])
def test_every_softmax_counts_the_users_weights(backend, source):
    weights, zeros = torch.tensor([1.0, 5, 0], requires_grad=True), torch.zeros_like(V)
    graph = ga.Graph.from_edge_index(torch.tensor([[0, 1, 2], [0, 0, 0]]), 3, weights)
    if source == "matrices":
        graph = ga.Graph.from_dense(graph.to_dense()[None])
    scores = [{"dot": (zeros, zeros)}, {"additive": (zeros[..., 0], zeros[..., 0])}]
    for score in scores + [{"scores": torch.zeros(1, 3)}] * (source == "edges"):
        out = ga.softmax_sum(graph, V, backend=backend, **score)[0, 0, 0, 0]
        (gradient,) = torch.autograd.grad(out, weights, retain_graph=True)
        assert_close([out, gradient], [torch.tensor(11.0), torch.tensor([-5 / 6, 1 / 6, 0])])


def test_dot_does_not_count_the_scores_of_topk_twice():
    q, k, v = torch.randn(3, 1, 2, 9, 4)
    graph = ga.TopK(3, self_loops=False)(q, k).with_self_loops()
    plain = ga.Graph.from_dense(graph.to_dense() > 0)
    assert_close(ga.attention(q, k, v, graph), ga.attention(q, k, v, plain))


def users_and_items(items):
    edges = {("user", "buys", "item"): ([0, 1], [0, 2])}
    return ga.Graph.from_dgl(import_dgl().heterograph(edges, {"user": 3, "item": items}))


@pytest.mark.parametrize("items", [3, 4])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(users_and_items, marks=needs_dgl),
        lambda items: ga.Graph.from_edge_index(torch.tensor([[0, 1], [0, 2]]), (3, items)),
        lambda items: ga.Graph.full((3, items)),
    ],
)
def test_two_node_sets_stay_two(make, items):
    graph = make(items)
    with pytest.raises(ValueError, match="one node set"):
        graph.with_self_loops()
    assert len(graph.to_networkx()) == 3 + items
    assert_close(ga.weighted_sum(graph, V, self_loops=False), ga.weighted_sum(graph, V))
