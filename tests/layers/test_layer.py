import copy
import pickle

import pytest
import torch
from cases import suited

import graphattn as ga
from graphattn.core.forms.biases import bias_on_edges, checked_biases
from graphattn.core.graphs.graph import form_of
from graphattn.core.layers import linear
from graphattn.patterns import (
    Kernel,
    Pattern,
    Shape,
    neighbourhood,
    octagon,
    shifted_window,
    window,
)

TWO_KERNELS = Pattern(octagon().kernels[0], Kernel(Shape.box(2, 2), Shape.box(4, 4)).shift(4, 4))
GRAPHS = {
    "pattern": lambda: TWO_KERNELS,
    "finished": lambda: ga.Graph.from_pattern("octagon", (5, 9)),
    "topk": lambda: ga.TopK(0.3, calibrate=(5, 9)),
    "binary": lambda: ga.TopK(0.3, weights="binary", calibrate=(5, 9)),
    "knn": lambda: "knn",
    "full": lambda: "full",
}


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_it_holds_only_parameters_that_learn(graph, op):
    layer = ga.GraphAttention(16, 2, suited(GRAPHS[graph](), op), op)
    layer(torch.randn(4, 5, 9, 16)).square().sum().backward()
    for name, parameter in layer.named_parameters():
        frozen = graph == "binary" and op != "dot" and name[:2] in ("q.", "k.")
        assert parameter.requires_grad != frozen
        assert frozen or parameter.grad.abs().max() > 1e-6, name
    assert layer.state_dict().keys() == dict(layer.named_parameters()).keys()


def test_a_calibration_that_the_operator_would_ignore_is_refused():
    for graph in (GRAPHS["topk"](), ["full", GRAPHS["topk"]()]):
        with pytest.raises(ValueError, match="calibrate= would have no effect"):
            ga.GraphAttention(16, 2, graph, "dot")


@pytest.mark.parametrize("graph", GRAPHS)
def test_flat_input_copies_and_pickles_give_the_same(graph):
    layer, x = ga.GraphAttention(16, 2, suited(GRAPHS[graph](), "dot")), torch.randn(2, 5, 9, 16)
    expected = layer(x)
    assert torch.equal(layer(x.flatten(1, 2), grid=(5, 9)), expected.flatten(1, 2))
    assert torch.equal(copy.deepcopy(layer)(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.parametrize("grid", [(14, 14), (14, 21)])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_windows_reproduce_swin(shift, grid, backend):
    swin = pytest.importorskip("timm.models.swin_transformer")
    block = swin.SwinTransformerBlock(48, grid, num_heads=3, window_size=7, shift_size=shift)
    theirs = block.attn
    torch.nn.init.normal_(theirs.relative_position_bias_table)
    pattern = shifted_window(7) if shift else window(7)
    layer = ga.GraphAttention(48, 3, pattern, bias="relative", backend=backend)
    layer.q.weight.data, layer.k.weight.data, layer.v.weight.data = theirs.qkv.weight.data.chunk(3)
    layer.q.bias.data, _, layer.v.bias.data = theirs.qkv.bias.data.chunk(3)
    layer.proj.load_state_dict(theirs.proj.state_dict())
    # Swin's offsets are query − key, and ours are sensor − update.
    layer.bias.tables[0].data = theirs.relative_position_bias_table.data.flip(0).T.reshape(
        3, 13, 13
    )
    x = torch.randn(2, *grid, 48)
    torch.testing.assert_close(layer(x), block._attn(x))


@pytest.mark.parametrize(
    ("graph", "grid"),
    [(neighbourhood(3), (4, 5)), (neighbourhood(3, 2), (7, 9)), (octagon(border="slide"), (7, 9)),
     (octagon(border="slide"), (2, 3)), (TWO_KERNELS, (6, 9)), ("full", (3, 4))],
)  # fmt: skip
def test_a_relative_bias_depends_on_the_offset_alone(graph, grid):
    layer = ga.GraphAttention(4, 1, graph, bias="relative", grid=grid)
    for index, table in enumerate(layer.bias.parameters()):
        table.data = torch.arange(table.numel()).view_as(table) + 1000.0 * index
    built = layer.builder(*[torch.zeros(1, 1, grid[0] * grid[1], 4)] * 2, grid)
    form = form_of(built)
    values = bias_on_edges(form, checked_biases(form, layer.bias(form, grid), 1))[0].tolist()
    seen = {
        (value // 1000, s // grid[1] - u // grid[1], s % grid[1] - u % grid[1], value)
        for s, u, value in zip(*(x.tolist() for x in built.edges()), values, strict=True)
    }
    assert len(seen) == len({row[:3] for row in seen}) == len(set(values))


@pytest.mark.parametrize("op", ["dot", "gat"])
@pytest.mark.parametrize("graph", ["pattern", "topk", "knn"])
def test_the_weights_that_come_out_are_the_ones_used(graph, op):
    layer, x = ga.GraphAttention(16, 2, suited(GRAPHS[graph](), op), op), torch.randn(3, 5, 9, 16)
    out, weighted = layer(x, return_weights=True)
    alpha = weighted.to_dense()
    torch.testing.assert_close(alpha.sum(-1), torch.ones(3, 2, 45))
    mixed = alpha @ layer.v(x).view(3, 45, 2, 8).transpose(1, 2)
    expected = layer.proj(mixed.transpose(1, 2).reshape(x.shape))
    torch.testing.assert_close(out, expected.relu() if op == "gat" else expected)
    one = weighted.sample(2, 1)
    torch.testing.assert_close(one.weights, alpha[2, 1][one.edges()[::-1]])


def test_dropout_acts_only_in_training():
    layer, x = ga.GraphAttention(16, 2, "octagon", dropout=0.5), torch.randn(1, 5, 9, 16)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_a_users_builder_and_operator_by_name():
    @ga.register_builder("test_above")
    class Above(torch.nn.Module):
        reads = "input"

        def __init__(self, level):
            super().__init__()
            self.level = level

        def forward(self, q, k, grid):
            return ga.Graph.from_dense(q @ k.mT > self.level)

    @ga.register_operator("test_sum")
    class Sum(ga.Operator):
        reads_qk = False

        def forward(self, graph, q, k, v):
            return ga.weighted_sum(graph, v)

    layer = ga.GraphAttention(4, 1, {"name": "test_above", "level": 0.5}, "test_sum")
    x = torch.randn(2, 6, 4)
    assert layer.q is None
    torch.testing.assert_close(layer(x), layer.proj((x @ x.mT > 0.5).float() @ layer.v(x)))
    layer.backend = "numba"  # it reaches the primitives without the operator's help
    with pytest.raises(ValueError, match="'numba' back end cannot run"):
        layer.double()(x.double())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_the_linear_layer_on_onednn_is_a_linear_layer(monkeypatch, bias):
    layer = torch.nn.Linear(96, 160, bias=bias)
    x = torch.randn(96, 100, 3).permute(2, 1, 0).requires_grad_()
    leaves, outcomes = (x, *layer.parameters()), []
    for prefer in (True, False):
        monkeypatch.setattr(linear, "PREFER_ONEDNN", prefer)
        out = linear.quickly(layer, x)
        assert ("OneDNN" in out.grad_fn.name()) == prefer
        first = torch.autograd.grad(out.square().mean(), leaves, retain_graph=True)
        again = torch.autograd.grad(out.square().mean(), x, create_graph=True)[0]
        outcomes.append((out, *first, *torch.autograd.grad(again.square().sum(), leaves)))
    torch.testing.assert_close(*outcomes)
