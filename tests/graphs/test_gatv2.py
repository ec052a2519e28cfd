"""GATv2's score and edge features, against their equations."""

import pytest
import torch
import torch.nn.functional as F
from cases import skip_unless_available
from graph_cases import BATCH, GRAPHS, HEADS
from torch.testing import assert_close

import graphattn as ga


@pytest.mark.parametrize("name", GRAPHS)
def test_the_score_runs_on_every_graph(name):
    graph, _ = GRAPHS[name]()
    masks = (torch.rand(BATCH, nodes) < 0.8 for nodes in (graph.updates, graph.sensors))
    graph, a = graph.masked(*masks), torch.randn(HEADS, 3)
    q, k = (torch.randn(BATCH, HEADS, nodes, 3) for nodes in (graph.updates, graph.sensors))
    pairs = F.leaky_relu(q[:, :, :, None] + k[:, :, None], 0.2)
    raised = graph.to_dense() * torch.einsum("bhijd,hd->bhij", pairs, a).exp()
    expected = F.normalize(raised, p=1, dim=-1, eps=1e-30) @ k
    assert_close(ga.softmax_sum(graph, k, additive=(q, k, a)), expected)


def test_the_operator_is_fused_learns_and_returns_its_weights():
    skip_unless_available("numba")
    layer, x = ga.GraphAttention(12, 2, "cross", "gatv2", project=False), torch.randn(2, 3, 5, 12)
    with ga.record_paths() as taken:
        out, weights = layer(x, return_weights=True)
    assert [str(choice) for choice in taken] == ["edges/softmax_sum/leaky on numba"]
    v = layer.v(x).view(2, 15, 2, 6).transpose(1, 2)
    assert_close(out, (weights.to_dense() @ v).transpose(1, 2).reshape(x.shape))
    out.square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_edge_features_join_keys_and_values():
    graph = ga.Graph.from_edge_index(torch.tensor([[0, 0], [1, 1]]), 2)
    ones, e = torch.ones(1, 1, 2, 1), torch.tensor([[1.0], [3.0]]).log()
    features = e, torch.ones(1, 1, 1), torch.full((1, 1, 1), 4.0)
    out = ga.softmax_sum(graph, ones, dot=(ones, ones), edge_features=features)
    assert_close(out[0, 0, :, 0], torch.tensor([0, 1 + 3 / 4 * 4 * e[1, 0]]))


X, E, W = torch.zeros(1, 2, 3, 4), torch.zeros(9, 5), torch.zeros(2, 4, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"additive": (X, X, torch.zeros(4))}, r"\(heads, head_dim\) = \(2, 4\), got \(4,\)"),
        ({"dot": (X, X), "negative_slope": 0.1}, "goes with additive="),
        ({"dot": (X, X), "edge_features": E}, "three tensors"),
        ({"dot": (X, X), "edge_features": (E[1:], W, W)}, r"= \(1, 9, 5\), got \(1, 8, 5\)"),
        ({"dot": (X, X), "edge_features": (E, W.mT, None)}, "to_keys must have shape"),
        ({"dot": (X, X), "edge_features": (E, None, None)}, "None for each"),
        ({"scores": torch.zeros(2, 9), "edge_features": (E, W, None)}, "has no keys"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        ga.softmax_sum(ga.Graph.full(3), X, **options)
