"""Wrong shapes, dtypes, devices and names are refused, with the value received."""

import pytest
import torch

import graphattn as ga
from graphattn.core.backends import paths

GRAPH = ga.Graph.from_pattern("octagon", (5, 9))
X = torch.zeros(2, 3, 45, 8)
TOKENS = torch.zeros(2, 5, 9, 8)


@pytest.fixture(autouse=True)
def _no_kernel_runs(monkeypatch):
    monkeypatch.setattr(paths, "path_of", lambda *args: pytest.fail("a kernel ran"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": X[:, :, 1:]}, "q has 44 tokens but the graph's 5×9 grid has 45"),
        ({"v": X[0]}, r"v must have shape \(batch, heads, nodes, head_dim\).*got \(3, 45, 8\)"),
        ({"k": X[..., :4]}, r"k and q must agree.*\(2, 3, 45, 4\)"),
        ({"v": X[:1]}, r"v and q must agree.*\(1, 3, 45, 8\)"),
        ({"q": X[..., :0]}, r"got \(2, 3, 45, 0\)"),
        ({"k": X.double()}, "k is torch.float64 but q is torch.float32"),
        ({"q": X.long()}, "floating-point dtype, got torch.int64"),
        ({"v": X.to("meta")}, "v is on meta but q is on cpu"),
        ({"q": X.numpy()}, "q must be a tensor, got ndarray"),
        ({"bias": torch.zeros(3, 24, 24)}, r"\(3, 12, 24\), got \(3, 24, 24\)"),
        ({"bias": [torch.zeros(3, 12, 24)] * 2}, "got 2"),
        ({"bias": torch.zeros(3, 12, 24, dtype=torch.bool)}, "got torch.bool"),
        ({"bias": torch.zeros(3, 12, 24, device="meta")}, "bias is on meta"),
        ({"graph": "octagon"}, "must be a Graph.*got str"),
        ({"graph": GRAPH.masked(torch.ones(5, 45, dtype=torch.bool))}, r"padding mask.*\(5, 1\)"),
        ({"graph": ga.TopK(2)(X[:, :2], X[:, :2])}, r"\(2, 2\) but v has \(2, 3\)"),
        (
            {"graph": ga.TopK(2)(X, X), "bias": torch.zeros(3, 45, 45)},
            "only a pattern, or a mask for each sample",
        ),
        ({"backend": "numa"}, "unknown back end 'numa'.*Did you mean 'numba'"),
        ({"dropout": 1.0}, "got 1.0"),
    ],
)
def test_attention(change, message):
    with pytest.raises(ValueError, match=message):
        ga.attention(**{"q": X, "k": X, "v": X, "graph": GRAPH} | change)


def test_softmax_sum():
    with pytest.raises(ValueError, match="either dot"):
        ga.softmax_sum(GRAPH, X)
    with pytest.raises(ValueError, match=r"the sensor term has 44 tokens but .* has 45"):
        ga.softmax_sum(GRAPH, X, additive=(X[..., 0], X[:, :, 1:, 0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 3}, "dim=8 and heads=3"),
        ({"op": "gatt"}, "unknown operator 'gatt'.*register_operator"),
        ({"op": torch.nn.Identity()}, "subclass of graphattn.Operator, got Identity"),
        ({"graph": "octagn"}, "Did you mean 'octagon'"),
        ({"graph": "topk"}, "wrong arguments.*'k'"),
        ({"graph": 7}, "got int"),
        ({"backend": "cuda"}, "'cuda'"),
        ({"op": "gat", "bias": "pair"}, "needs op='dot'"),
        ({"graph": "full", "bias": "pair"}, "needs grid="),
        ({"op": "gcn", "dropout": 0.1}, "no attention to drop"),
    ],
)
def test_making_a_layer(change, message):
    with pytest.raises(ValueError, match=message):
        ga.GraphAttention(**{"dim": 8, "heads": 2, "graph": "octagon"} | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": TOKENS[..., :7]}, r"got \(2, 5, 9, 7\)"),
        ({"x": TOKENS.flatten(1, 2)}, "pattern is 2-D but the grid is 1-D"),
        ({"x": TOKENS.flatten(1, 2), "grid": (4, 9)}, "45 tokens but the 4×9 grid has 36"),
        ({"x": TOKENS, "grid": (9, 5)}, r"5×9 grid, got grid=\(9, 5\)"),
        ({"x": TOKENS.flatten(1, 2), "grid": (5.0, 9.0)}, "whole number.*got 5.0"),
        ({"x": TOKENS.flatten(1, 2), "grid": 45}, "pattern is 2-D but the grid is 1-D"),
        ({"x": TOKENS.double()}, "x is torch.float64 but the layer is torch.float32"),
        ({"x": TOKENS.to("meta")}, "x is on meta"),
        ({"x": TOKENS, "mask": torch.ones(2, 5, 9)}, "boolean.*got torch.float32"),
        ({"x": TOKENS, "mask": torch.ones(2, 9, 5, dtype=torch.bool)}, r"got \(2, 9, 5\)"),
        ({"x": TOKENS, "mask": torch.ones(3, 5, 9, dtype=torch.bool)}, "3 samples but x has 2"),
    ],
)
def test_calling_a_layer(arguments, message):
    with pytest.raises(ValueError, match=message):
        ga.GraphAttention(8, 2, "octagon")(**arguments)


def test_a_finished_graph_refuses_another_grid_of_the_same_size():
    with pytest.raises(ValueError, match="for a 5×9 grid, got 9×5"):
        ga.GraphAttention(8, 2, GRAPH)(TOKENS.transpose(1, 2))
