"""`reference` against cases worked by hand, against loops, and against DGL's own layers."""

import math

import pytest
import torch
from cases import needs_dgl

import graphattn as ga
from graphattn.core.backends.dgl_import import import_dgl
from graphattn.core.graphs import scope
from graphattn.core.operators import OPERATORS
from graphattn.patterns import Pattern

LN2, LN3 = math.log(2), math.log(3)


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)


def on_reference(op, graph, v):
    return scope.within(scope.Scope("reference"), lambda: op(graph, v, v, v))


@pytest.fixture
def triangle():
    """0 → 1 with weight 1, 0 → 2 with 3, 1 → 2 with 2, and 2 → 2 with 4."""
    edges = torch.tensor([[0, 0, 1, 2], [1, 2, 2, 2]])
    return ga.Graph.from_edge_index(edges, 3, torch.tensor([1.0, 3, 2, 4]))


def test_dot_counts_weights(triangle):
    out = ga.attention(
        column(1, 1, 1), column(0, LN2, LN3), column(6, 12, 18), triangle, backend="reference"
    )
    torch.testing.assert_close(out, column(0, 6, (3 * 6 + 2 * 2 * 12 + 4 * 3 * 18) / 19))


def test_dot_scales_by_the_root_of_the_head_size():
    q, k = torch.ones(1, 1, 2, 4), column(0, LN3 / 2).expand(1, 1, 2, 4)
    out = ga.attention(q, k, column(4, 8), ga.Graph.full(2), backend="reference")
    torch.testing.assert_close(out, column(7, 7))


def test_a_clipped_kernel_uses_the_matching_part_of_the_bias():
    graph = ga.Graph.from_pattern(Pattern.from_ascii("s U s", ndim=1), 3)
    zeros, bias = column(0, 0, 0), torch.tensor([[[0, LN2, LN3]]])
    out = ga.attention(zeros, zeros, column(30, 60, 90), graph, bias, "reference")
    torch.testing.assert_close(out, column((60 + 180) / 5, (30 + 120 + 270) / 6, (60 + 180) / 3))


def test_gat(triangle):
    op = OPERATORS.create("gat", 1, 1)
    op.a.data.fill_(-1), op.b.data.fill_(2)
    # Into node 2: LeakyReLU(−3 + 2·v) is −0.2, 1 and 3.
    raised = [3 * math.exp(-0.2), 2 * math.exp(1), 4 * math.exp(3)]
    last = sum(r * v for r, v in zip(raised, (1, 2, 3), strict=True)) / sum(raised)
    torch.testing.assert_close(on_reference(op, triangle, column(1, 2, 3)), column(0, 1, last))


def test_gcn(triangle):
    # The weights into the nodes are 0, 1 and 9; out of them 4, 2 and 4.
    last = 3 * 1 / 6 + 2 * 2 / 18**0.5 + 4 * 3 / 6
    out = on_reference(OPERATORS.create("gcn", 1, 1), triangle, column(1, 2, 3))
    torch.testing.assert_close(out, column(0, 1 / 2, last))


def test_gin(triangle):
    op = OPERATORS.create("gin", 1, 1)
    op.mlp = torch.nn.Identity()
    op.eps.data.fill_(0.5)
    v = column(1, 2, 3)
    torch.testing.assert_close(on_reference(op, triangle, v), column(1.5, 3 + 1, 4.5 + 3 + 4))
    everyone = ga.TopK(3, weights="binary")(v, v)
    torch.testing.assert_close(on_reference(op, everyone, v), column(1.5 + 5 / 3, 3 + 4 / 3, 5.5))


# The softmax of these scores is 1/6, 2/6 and 3/6 in some order, so 3·softmax is 0.5, 1 and 1.5.
SCORES = torch.tensor([[1.0, 3, 2], [1, 2, 3], [3, 1, 2]]).log()


@pytest.mark.parametrize(
    ("symmetrize", "expected"),
    [
        ("none", [[0.5, 1.5, 0], [0, 1, 1.5], [1.5, 0, 1]]),
        ("upper", [[0.5, 1.5, 0], [1.5, 1, 1.5], [0, 1.5, 1]]),
        ("lower", [[0.5, 0, 1.5], [0, 1, 0], [1.5, 0, 1]]),
        ("all", [[0.5, 1.5, 1.5], [1.5, 1, 1.5], [1.5, 1.5, 1]]),
    ],
)
def test_topk(symmetrize, expected):
    q, k, expected = SCORES[None, None] * 3**0.5, torch.eye(3)[None, None], torch.tensor(expected)
    torch.testing.assert_close(ga.TopK(1, symmetrize=symmetrize)(q, k).to_dense()[0, 0], expected)
    binary = ga.TopK(1, symmetrize=symmetrize, weights="binary")(q, k)
    torch.testing.assert_close(binary.to_dense()[0, 0], (expected > 0).float())


def test_symmetrising_all_keeps_the_larger_weight():
    q, k = SCORES[None, None] * 3**0.5, torch.eye(3)[None, None]
    expected = torch.tensor([[0.5, 1.5, 1.5], [1.5, 1, 1.5], [1.5, 1.5, 1]])
    torch.testing.assert_close(ga.TopK(3)(q, k).to_dense()[0, 0], expected)


def test_calibration_touches_only_existing_edges_and_has_a_floor():
    builder = ga.TopK(1, symmetrize="none", calibrate=(1, 3))
    builder.calibration.shift.data.fill_(-0.75), builder.calibration.gain.data.fill_(2)
    graph = builder(SCORES[None, None] * 3**0.5, torch.eye(3)[None, None], (1, 3))
    expected = torch.tensor([[1e-3, 1.5, 0], [0, 0.5, 1.5], [1.5, 0, 0.5]])
    torch.testing.assert_close(graph.to_dense()[0, 0], expected)


@needs_dgl
@pytest.mark.parametrize("name", ["gat", "gcn", "gin"])
def test_against_dgl_layers(name):
    dgl, heads, dim = import_dgl(), 3, 5
    edges = torch.randint(17, (2, 70))
    if name == "gin":  # DGL's would count a loop beside (1 + ε)
        edges = edges[:, edges[0] != edges[1]]
    graph, op = ga.Graph.from_edge_index(edges, 17), OPERATORS.create(name, heads, dim)
    v = torch.randn(17, heads, dim, requires_grad=True)
    if name == "gat":
        peer = dgl.nn.GATConv(heads * dim, dim, heads, bias=False, allow_zero_in_degree=True)
        peer.fc.weight.data = torch.eye(heads * dim)
        peer.attn_r.data, peer.attn_l.data = op.a.data[None], op.b.data[None]
    elif name == "gcn":
        peer = dgl.nn.GraphConv(dim, dim, weight=False, bias=False, allow_zero_in_degree=True)
    else:
        peer = dgl.nn.GINConv(op.mlp, "sum", init_eps=0.3)
        op.eps.data.fill_(0.3)
    expected = peer(graph.to_dgl(), v.flatten(1) if name == "gat" else v)
    actual = on_reference(op, graph, v.transpose(0, 1)[None])[0].transpose(0, 1)
    torch.testing.assert_close(actual, expected)
    d_out = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, v, d_out) for out in (actual, expected)))
