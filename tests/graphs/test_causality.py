"""On a causal pattern no token learns of a later one, and decoding gives the last rows."""

import pytest
import torch
from cases import skip_unless_available, suited
from torch import nn
from torch.testing import assert_close

import graphattn as ga
from graphattn.patterns import Pattern, causal, neighbourhood_1d

STEPS, LEADERS = 9, 2
DRAWN = Pattern.from_ascii("s . s s H", ndim=1)
STRIDED = neighbourhood_1d(4, dilation=2, stride=2, border="causal")
FRAMES = causal(2) * neighbourhood_1d(3)
GRAPHS = {
    "window": lambda: causal(4),
    "only itself": lambda: causal(1),
    "drawn": lambda: DRAWN,
    "strided": lambda: STRIDED,
    "frames": lambda: FRAMES,
    "top-k": lambda: ga.TopK(2, within=causal(5)),
    "top-k in frames": lambda: ga.TopK(0.5, within=FRAMES, calibrate=(STEPS, 4)),
    "lower top-k": lambda: ga.TopK(2, within=DRAWN, symmetrize="lower", weights="binary"),
    "by head": lambda: [causal(3), ga.TopK(1, within=STRIDED)],
    "looped": lambda: ga.Graph.from_pattern(DRAWN, STEPS, global_tokens=LEADERS).with_self_loops(),
}


def assert_causal(graph, op="dot", mask=None, run=lambda layer: layer, **options):
    grid = (STEPS, 4) if "frames" in graph else (STEPS,)
    cells = torch.Size(grid[1:]).numel()
    time = torch.cat([torch.arange(-LEADERS, 0), torch.arange(STEPS).repeat_interleave(cells)])
    layer = run(
        ga.GraphAttention(
            8, 2, suited(GRAPHS[graph](), op), op, grid=grid, global_tokens=LEADERS, **options
        )
    )

    def twice(x):
        torch.manual_seed(1)
        return layer(x + layer(x, mask=mask), mask=mask)

    x = torch.randn(2, len(time), 8)
    for now in (-LEADERS, 0, 4):
        other = torch.where(time[:, None] > now, torch.randn_like(x), x).requires_grad_()
        past = twice(other)[:, time <= now]
        assert_close(past, twice(x)[:, time <= now])
        gradient = torch.autograd.grad(past.square().sum(), other)[0]
        assert gradient[:, time > now].abs().max() < 1e-12 < gradient[:, time <= now].abs().max()


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_no_builder_or_operator_hears_the_future(graph, op):
    assert_causal(graph, op)


@pytest.mark.parametrize("graph", ["window", "top-k"])
@pytest.mark.parametrize(
    "backend", ["reference", "torch", "dgl", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_no_back_end_does(graph, backend):
    skip_unless_available(backend)
    assert_causal(graph, backend=backend)


@pytest.mark.parametrize("graph", ["window", "strided"])
@pytest.mark.parametrize("bias", ["relative", "alibi"])
def test_no_option_does(graph, bias):
    mask = torch.ones(2, LEADERS + STEPS, dtype=torch.bool)
    mask[0, -2:] = mask[1, LEADERS : LEADERS + 1] = False
    assert_causal(graph, mask=mask, bias=bias, rope=True, kv_heads=1, dropout=0.2)


@pytest.mark.slow
def test_compiled_code_does_not():
    torch.compiler.reset()
    assert_causal("window", "gcn", run=lambda layer: torch.compile(layer, backend="aot_eager"))


def test_a_global_token_is_a_sink():
    graph = ga.Graph.from_pattern(causal(2), 3, global_tokens=2)
    assert graph.causal
    assert graph.to_dense().tolist() == [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [1, 1, 1, 1, 0],
        [1, 1, 0, 1, 1],
    ]


@pytest.mark.parametrize("pattern", ["cross", "window(2)", "neighbourhood(2)", "square(1, 1)"])
def test_a_pattern_that_looks_ahead_is_not_causal(pattern):
    assert not ga.Graph.from_pattern(pattern, (4, 6)).causal


def test_gcn_on_a_causal_pattern_is_the_mean_whatever_the_length():
    layer, x = ga.GraphAttention(4, 1, causal(3), "gcn", project=False), torch.randn(1, 8, 4)
    assert_close(layer(x)[:, 5], layer.v(x)[:, 3:6].mean(1))
    assert_close(layer(x)[:, :6], layer(x[:, :6]))


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("length", [3, 10, 11])
@pytest.mark.parametrize("pattern", [causal(4), DRAWN, STRIDED, FRAMES])
def test_the_last_queries_have_the_last_rows(pattern, length, queries):
    rest = (4,) * (pattern.ndim - 1)
    whole = ga.Graph.from_pattern(pattern, (length, *rest))
    last = ga.Graph.from_pattern(pattern, (queries, *rest), sensor_grid=(length, *rest))
    assert torch.equal(last.to_dense(), whole.to_dense()[-last.updates :])


def test_queries_before_the_first_key_hear_nothing():
    graph = ga.Graph.from_pattern(causal(2), 4, sensor_grid=2)
    assert graph.to_dense().tolist() == [[0, 0], [0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (causal(4), {"rope": True}),
        (causal(4), {"bias": "alibi"}),
        (causal(4), {"op": "gcn"}),
        (STRIDED, {"bias": "relative", "rope": True}),
        ([causal(2), causal(5)], {"bias": "alibi", "rope": True}),
        (ga.TopK(2, within=causal(5), symmetrize="none", self_loops=False), {"rope": True}),
    ],
)
def test_a_layer_decodes_one_token(graph, options, backend):
    layer = ga.GraphAttention(8, 2, graph, global_tokens=1, backend=backend, **options)
    x = torch.randn(2, 12, 8)
    assert_close(layer(x[:, [0, 11]], context=x)[:, 1], layer(x)[:, 11])
    known = torch.arange(12) <= torch.tensor([[6], [9]])  # a cache that is partly filled
    newest = torch.stack([x[0, [0, 6]], x[1, [0, 9]]])
    expected = torch.stack([layer(x[0, :7])[6], layer(x[1, :10])[9]])
    assert_close(layer(newest, context=x, context_mask=known)[:, 1], expected)


def test_rope_refuses_a_causal_pattern_that_it_was_not_told_of():
    class Undeclared(nn.Module):
        def forward(self, q, k, grid, sensor_grid):
            return ga.Graph.from_pattern(causal(3), grid, sensor_grid=sensor_grid)

    layer, x = ga.GraphAttention(8, 2, Undeclared(), rope=True, bias="none"), torch.randn(1, 5, 8)
    with pytest.raises(ValueError, match="`lays`"):
        layer(x[:, -1:], context=x)
