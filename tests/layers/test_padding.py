"""A padded sample gives what it gives alone, whatever the graph, border and position term."""

import pytest
import torch
from cases import skip_unless_available
from torch import nn
from torch.testing import assert_close

import graphattn as ga
from graphattn.patterns import neighbourhood_1d, octagon, window

GRID = (8, 10)
BOXES = [
    (slice(0, 5), slice(0, 7)),
    (slice(0, 8), slice(0, 10)),
    (slice(2, 8), slice(1, 5)),
    (slice(0, 5), slice(0, 7)),
]


class Halves(nn.Module):
    """A user's builder that knows nothing of padding."""

    lays = None

    def forward(self, q, k, grid):
        leaders = q.shape[2] - grid[0] * grid[1]
        return ga.Graph.from_pattern(window(-(-grid[0] // 2)), grid, global_tokens=leaders)


LAYERS = {
    "octagon": lambda: {"graph": "octagon"},
    "uniform": lambda: {"graph": "cross", "bias": "alibi", "rope": True},
    "sliding": lambda: {"graph": octagon(border="slide"), "bias": "relative"},
    "wrapping": lambda: {"graph": "cross(border='wrap')", "bias": "alibi"},
    "causal border": lambda: {"graph": neighbourhood_1d(3, border="causal") * neighbourhood_1d(3)},
    "shifted": lambda: {"graph": "shifted_window(4)", "op": "gcn"},
    "full, pair": lambda: {"graph": "full", "bias": "pair", "grid": (4, 4)},
    "full, relative": lambda: {"graph": "full", "bias": "relative", "grid": GRID},
    "full, alibi": lambda: {"graph": "full", "bias": "alibi", "rope": True},
    "top-k": lambda: {"graph": ga.TopK(0.3), "op": "gin", "rope": True},
    "calibrated": lambda: {"graph": ga.TopK(0.3, calibrate=(4, 5)), "op": "gat"},
    "within": lambda: {"graph": ga.TopK(3, within="octagon"), "op": "gat"},
    "k-NN": lambda: {"graph": ga.KNN(0.2), "rope": True},
    "routed": lambda: {"graph": ga.Routed(6)},
    "by head": lambda: {"graph": ["octagon", ga.TopK(3)]},
    "a user's": lambda: {"graph": Halves()},
}


def make(name, **options):
    layer = ga.GraphAttention(8, 2, **LAYERS[name]() | options)
    for parameter in layer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return layer


def padded(boxes, grid=GRID, leaders=0):
    """Flat tokens with NaN for padding, their mask, and each sample's grid."""
    mask = torch.zeros(len(boxes), *grid, dtype=torch.bool)
    for sample, box in enumerate(boxes):
        mask[sample][box] = True
    mask = torch.cat([torch.ones(len(boxes), leaders, dtype=torch.bool), mask.flatten(1)], dim=1)
    x = torch.randn(*mask.shape, 8).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    return x, mask, [tuple(span.stop - span.start for span in box) for box in boxes]


def assert_same(together, alone, leaves):
    d_out = torch.randn_like(alone)
    outcomes = [(out, torch.autograd.grad(out, leaves, d_out)) for out in (together, alone)]
    assert_close(*outcomes, atol=2e-4, rtol=2e-4)


def assert_as_alone(layer, run=lambda layer: layer):
    x, mask, grids = padded(BOXES, leaders=layer.global_tokens)
    alone = [layer(x[i, mask[i]], grid) for i, grid in enumerate(grids)]
    learning = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    assert_same(run(layer)(x, GRID, mask=mask)[mask], torch.cat(alone), [x, *learning])


@pytest.mark.parametrize("global_tokens", [0, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_on_every_graph(name, global_tokens):
    assert_as_alone(make(name, global_tokens=global_tokens))


@pytest.mark.parametrize("name", ["octagon", "calibrated"])
@pytest.mark.parametrize(
    "backend", ["reference", "torch", "dgl", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_on_every_back_end(name, backend):
    skip_unless_available(backend)
    assert_as_alone(make(name, backend=backend))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "whole"), [("sliding", False), ("k-NN", True)])
def test_compiled(name, whole):
    torch.compiler.reset()
    layer = make(name, global_tokens=1)
    assert_as_alone(layer, torch.compile(fullgraph=whole, backend="aot_eager"))


def test_under_a_transform():
    layer, (x, mask, _) = make("octagon"), padded(BOXES)

    def loss(x):
        return layer(x, GRID, mask=mask).square().sum()

    assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


@pytest.mark.parametrize("given", ["to the layer", "to the call"])
def test_a_finished_pattern_is_laid_again(given):
    named, graph = make("octagon", bias="none"), ga.Graph.from_pattern("octagon", GRID)
    own, each_call = (graph, None) if given == "to the layer" else (None, graph)
    layer, (x, mask, _) = ga.GraphAttention(8, 2, own, bias="none"), padded(BOXES)
    layer.load_state_dict(named.state_dict())
    assert_close(layer(x, mask=mask, graph=each_call), named(x, GRID, mask=mask))


@pytest.mark.parametrize(
    "options",
    [
        {"graph": "full", "rope": True},
        {"graph": "full", "bias": "alibi"},
        {"graph": "cross", "rope": True, "bias": "relative"},
        {"graph": ga.TopK(2, symmetrize="none", self_loops=False), "rope": True},
    ],
)
@pytest.mark.parametrize("pads_x", [False, True])
def test_a_padded_context(options, pads_x):
    layer = ga.GraphAttention(8, 2, **options)
    x, mask, grids = padded([BOXES[i * pads_x + 1] for i in range(3)])
    context, heard, others = padded([(slice(0, 2), slice(0, 7)), BOXES[2], BOXES[0]], (8, 12))
    alone = [
        layer(x[i, mask[i]], grids[i], context=context[i, heard[i]].view(1, *others[i], 8))
        for i in range(3)
    ]
    masks = {"mask": mask if pads_x else None, "context_mask": heard.view(3, 8, 12)}
    together = layer(x, GRID, context=context.view(3, 8, 12, 8), **masks)
    assert_same(together[mask], torch.cat(alone), [x, context])


@pytest.mark.parametrize("name", ["octagon", "shifted", "calibrated", "by head"])
def test_the_weights_are_those_of_each_sample_alone(name):
    layer, (x, mask, grids) = make(name), padded(BOXES)
    weights = layer(x, GRID, mask=mask, return_weights=True)[1].to_dense()
    for i, grid in enumerate(grids):
        alone = layer(x[i, mask[i]], grid, return_weights=True)[1].to_dense()[0]
        assert_close(weights[i][:, mask[i]][:, :, mask[i]], alone)
        assert_close(weights[i].sum(), alone.sum())


def test_holes_one_mask_for_all_and_a_sample_of_only_padding():
    layer, x = make("octagon"), torch.randn(2, *GRID, 8)
    mask = torch.zeros(1, *GRID, dtype=torch.bool)
    mask[0, :5, :7] = True
    mask[0, 2, 3] = False
    assert_close(layer(x, mask=mask)[:, :5, :7], layer(x[:, :5, :7], mask=mask[:, :5, :7]))
    out = layer(x, mask=torch.cat([mask, mask & False]))
    assert_close(out[1], layer.proj.bias.expand_as(out[1]))


def test_a_box_on_which_a_pattern_cannot_wrap_keeps_the_padding_that_it_needs():
    layer, x = ga.GraphAttention(8, 2, "shifted_window(4, border='wrap')"), torch.randn(1, 8, 12, 8)
    mask = (torch.arange(12) < 7).expand(1, 8, 12)
    assert_close(layer(x, mask=mask)[:, :, :8], layer(x[:, :, :8], mask=mask[:, :, :8]))


def test_a_builder_that_does_not_read_the_grid_gets_the_whole_batch():
    class Chain(nn.Module):
        reads_grid = False

        def forward(self, q, k, grid):
            return ga.Graph.from_dense(torch.ones(6, 6).tril())

    layer, x = ga.GraphAttention(8, 2, Chain()), torch.randn(1, 6, 8)
    assert_close(layer(x, mask=torch.arange(6)[None] < 4)[:, :4], layer(x)[:, :4])
