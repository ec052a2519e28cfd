"""What every back end must do. `--device cuda` runs it on a GPU."""

import random

import pytest
import torch
from cases import (
    FUSED,
    assert_agrees,
    random_pattern,
    ranked_apart,
    results,
    scattered,
    skip_unless_available,
    suited,
)

import graphattn as ga
from graphattn.core.backends.paths import BACKENDS
from graphattn.core.forms.tables import kernel_shapes
from graphattn.core.graphs.graph import form_of
from graphattn.patterns import Pattern
from graphattn.patterns.gallery import GALLERY

GRIDS = {1: (21,), 2: (5, 9), 3: (3, 2, 5)}
SYMMETRIES = ("none", "upper", "lower", "all")


@pytest.fixture(params=BACKENDS)
def backend(request, device):
    skip_unless_available(request.param, device)
    return request.param


@pytest.fixture(params=[name for name in BACKENDS if name != "reference"])
def fast(request, device):
    skip_unless_available(request.param, device)
    return request.param


@pytest.fixture(params=[name for name in BACKENDS if name not in ("reference", *FUSED)])
def complete(request, device):
    skip_unless_available(request.param, device)
    return request.param


def biases_for(graph, heads, device):
    shapes = kernel_shapes(form_of(graph).laid)
    return [torch.randn(heads, *shape[1:], device=device, requires_grad=True) for shape in shapes]


def pattern_case(graph, device, batch=2, heads=2, dim=8, value_dim=None, layout=0):
    q, k = (
        scattered(batch, heads, graph.nodes, dim, layout=layout + i, device=device) for i in (0, 1)
    )
    v = scattered(batch, heads, graph.nodes, value_dim or dim, layout=layout + 2, device=device)
    biases = biases_for(graph, heads, device)
    return lambda backend: ga.attention(q, k, v, graph, biases, backend), [q, k, v, *biases]


def topk_case(builder, grid, device, batch=2, heads=2, dim=8, value_dim=None, layout=0):
    nodes = grid[0] * grid[1]
    q, k = ranked_apart(batch, heads, nodes, dim, layout, device)
    v = scattered(batch, heads, nodes, value_dim or dim, layout=layout + 1, device=device)
    s, t = (torch.randn(batch, heads, nodes, device=device, requires_grad=True) for _ in range(2))
    builder.to(device)
    with torch.no_grad():
        for table in builder.parameters():
            table += torch.randn_like(table) * 0.5  # enough to push some weights under the floor

    def compute(backend):
        return ga.softmax_sum(builder(q, k, grid), v, additive=(s, t), backend=backend)

    return compute, [q, k, v, s, t, *builder.parameters()]


def layer_case(layer, x, **arguments):
    def compute(backend):
        layer.backend = backend
        return layer(x, **arguments)

    return compute, [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]


@pytest.mark.parametrize("seed", range(24))
def test_random_patterns(fast, device, seed):
    rng = random.Random(seed)
    pattern, grid = random_pattern(seed)
    graph = ga.Graph.from_pattern(pattern, grid, global_tokens=rng.choice([0, 0, 2]))
    batch, heads = rng.randint(1, 2), rng.randint(1, 3)
    if fast == "triton" and device.type == "cpu":  # the interpreter takes each plane in turn
        batch, heads = (batch, 1) if seed % 2 else (1, min(heads, 2))
    if rng.random() < 0.3:
        graph = graph.masked(torch.rand(batch, graph.nodes, device=device) < 0.7)
    dims = rng.choice([1, 5, 16, 24, 32]), rng.choice([None, None, 7, 80])
    assert_agrees(*pattern_case(graph, device, batch, heads, *dims, layout=seed), fast)


@pytest.mark.parametrize("name", GALLERY)
@pytest.mark.parametrize("bias", ["pair", "relative"])
def test_gallery(fast, device, name, bias):
    pattern = GALLERY[name]()
    layer = ga.GraphAttention(16, 1, pattern, bias=bias).to(device)
    for table in layer.bias.parameters():
        torch.nn.init.normal_(table)
    assert_agrees(*layer_case(layer, torch.randn(1, *GRIDS[pattern.ndim], 16, device=device)), fast)


def test_full_attention_on_more_nodes_than_a_block(fast, device):
    assert_agrees(*pattern_case(ga.Graph.full(113), device, batch=1, dim=32), fast)


@pytest.mark.parametrize("seed", range(16))
def test_random_topk(fast, device, seed):
    rng = random.Random(seed)
    grid = rng.randint(1, 7), rng.randint(2, 10)
    builder = ga.TopK(
        rng.choice([1, 3, 0.1, 0.45, 0.8]),
        symmetrize=SYMMETRIES[seed % 4],
        weights="binary" if seed // 4 == 3 else "attention",
        self_loops=rng.random() < 0.7,
        calibrate=rng.choice([None, grid, grid, (3, 4)]),
    )
    sizes = rng.randint(1, 2), rng.randint(1, 3), rng.choice([3, 16, 40]), rng.choice([None, 5, 64])
    assert_agrees(*topk_case(builder, grid, device, *sizes, layout=seed), fast, tolerance=1e-4)


def graphs():
    edges = torch.randint(45, (2, 120))
    yield "octagon"
    yield "full"
    yield Pattern.from_ascii("s s H U", border="slide")
    yield ga.TopK(0.3, calibrate=(5, 9))
    yield ga.TopK(4, symmetrize="lower", self_loops=False, weights="binary")
    yield ga.TopK(0.5, within="octagon")
    yield ga.KNN(5, dilation=2)
    yield ga.Graph.from_edge_index(edges, 45)
    yield ga.Graph.from_edge_index(edges, 45, weights=(edges[0] + 2 * edges[1]) % 7 / 3)


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("index", range(9))
@pytest.mark.parametrize("padded", [False, True])
def test_any_operator_on_any_graph(complete, device, op, index, padded):
    layer = ga.GraphAttention(12, 2, suited(list(graphs())[index], op), op).to(device)
    x = torch.randn(3, 5, 9, 12, device=device)
    mask = torch.rand(3, 5, 9, device=device) < 0.7 if padded else None
    assert_agrees(*layer_case(layer, x, mask=mask), complete, tolerance=1e-4)


def test_a_node_that_hears_nobody_gets_zero(backend, device):
    graph = ga.Graph.from_pattern(Pattern.from_ascii("s . H"), (2, 5))
    out, *gradients = assert_agrees(*pattern_case(graph, device), backend)
    assert (out.unflatten(2, (2, 5))[:, :, :, :2] == 0).all()
    assert (out.unflatten(2, (2, 5))[:, :, :, 2:] != 0).all()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_bias_of_minus_infinity_removes_edges(backend, device):
    graph = ga.Graph.from_pattern("window(2)", (2, 4))
    compute, leaves = pattern_case(graph, device)
    with torch.no_grad():
        leaves[3][:, 0] = leaves[3][:, 1, 2] = -torch.inf
    out, *gradients = assert_agrees(compute, leaves, backend)
    assert (out[:, :, [0, 2]] == 0).all()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_topk_node_that_hears_nobody_gets_zero(backend, device):
    # Everyone picks node 0, and mirroring the upper triangle drops all those edges but its own.
    q, k = torch.ones(1, 1, 6, 4, device=device), torch.zeros(1, 1, 6, 4, device=device)
    v, s = scattered(1, 1, 6, 4, device=device), torch.randn(1, 1, 6, device=device)
    leaves = [q.requires_grad_(), k.requires_grad_(), v, s.requires_grad_()]
    builder = ga.TopK(1, symmetrize="upper", self_loops=False)
    out, *gradients = results(
        lambda name: ga.softmax_sum(builder(q, k), v, additive=(s, s), backend=name),
        leaves,
        backend,
    )
    torch.testing.assert_close(out[0, 0, 0], v[0, 0, 0])
    assert (out[0, 0, 1:] == 0).all()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
def test_a_graph_without_edges(complete, device, op):
    graph = ga.Graph.from_edge_index(torch.empty(2, 0, dtype=torch.long), 4)
    layer = ga.GraphAttention(8, 2, graph, op).to(device)
    case = layer_case(layer, torch.randn(2, 4, 8, device=device))
    assert all(result.isfinite().all() for result in assert_agrees(*case, complete))


def picked(scores, k, backend, device):
    """Which nodes each node hears, when every node ranks them by `scores`."""
    nodes = len(scores)
    keys = torch.tensor(scores, dtype=torch.float32, device=device).view(1, 1, nodes, 1)
    builder = ga.TopK(k, symmetrize="none", self_loops=False, weights="binary")
    even, identity = keys[..., 0] * 0, torch.eye(nodes, device=device)[None, None]
    graph = builder(torch.ones_like(keys), keys)
    out = ga.softmax_sum(graph, identity, additive=(even, even), backend=backend)
    rows = [row.nonzero().flatten().tolist() for row in out[0, 0]]
    assert all(row == rows[0] for row in rows)
    return rows[0]


@pytest.mark.parametrize(
    ("scores", "k", "expected"),
    [
        ([0] * 20, 3, [0, 1, 2]),
        ([7] * 5, 1, [0]),
        ([1, 2, 2, 5, 2, 2, 0], 3, [1, 2, 3]),
        ([-1, 0, -0.0, 0, 3, -2], 3, [1, 2, 4]),
        ([3, 1, 3, 3], 2, [0, 2]),
        ([1, 1 + 2**-23, 1, 1 - 2**-24, 1000], 3, [0, 1, 4]),
        ([-1e30, 1e30, 1e-30, 2e-30, 0], 2, [1, 3]),
        ([i % 3 for i in range(40)], 15, sorted([1, 4, *range(2, 40, 3)])),
        ([4, 2, 9], 10, [0, 1, 2]),
    ],
)
def test_exactly_k_picks_and_the_lower_index_wins_ties(backend, device, scores, k, expected):
    assert picked(scores, k, backend, device) == expected


@pytest.mark.parametrize("symmetrize", SYMMETRIES)
def test_identical_tokens(fast, device, symmetrize):
    compute, leaves = topk_case(ga.TopK(5, symmetrize=symmetrize), (3, 6), device)
    with torch.no_grad():
        for x in leaves[:2]:
            x.copy_(x[:, :, :1].clone())
    assert_agrees(compute, leaves, fast, tolerance=1e-4)


def test_k_above_the_node_count(fast, device):
    assert_agrees(*topk_case(ga.TopK(99), (2, 3), device), fast)


@pytest.mark.parametrize("name", ["octagon", "neighbourhood", "halo"])
@pytest.mark.parametrize("grid", [(1, 1), (2, 3)])
def test_a_grid_smaller_than_the_kernel(fast, device, name, grid):
    assert_agrees(*pattern_case(ga.Graph.from_pattern(name, grid), device), fast)


@pytest.mark.parametrize("batch", [0, 1])
def test_batch_of_0_and_1(backend, device, batch):
    for graph, op in (("octagon", "dot"), ("full", "dot"), (ga.TopK(3, calibrate=(3, 5)), "gat")):
        layer = ga.GraphAttention(16, 2, graph, op).to(device)
        x = torch.randn(batch, 3, 5, 16, device=device)
        assert assert_agrees(*layer_case(layer, x), backend)[0].shape == x.shape


def test_scores_of_1000(backend, device):
    dot, dot_leaves = pattern_case(ga.Graph.from_pattern("octagon", (5, 9)), device, 1, dim=16)
    gat, gat_leaves = topk_case(ga.TopK(0.3, calibrate=(5, 9)), (5, 9), device, dim=16)
    with torch.no_grad():
        dot_leaves[0].copy_((dot_leaves[0] * 1000).round())
        dot_leaves[1].copy_(dot_leaves[1].round())
        gat_leaves[0] *= 1024
        for terms in gat_leaves[3:5]:
            terms.copy_((terms * 200).round() * 5)
    for compute, leaves in ((dot, dot_leaves), (gat, gat_leaves)):
        outcome = assert_agrees(compute, leaves, backend, tolerance=2e-3)
        assert all(result.isfinite().all() for result in outcome)


@pytest.mark.parametrize("path", ["pattern", "topk"])
def test_bfloat16_autocast(backend, device, path):
    """As near to float32 as `reference` is under the same autocast, give or take rounding."""
    graph, op = ("octagon", "dot") if path == "pattern" else (ga.TopK(1.0, calibrate=(5, 9)), "gat")
    layer = ga.GraphAttention(32, 2, graph, op).to(device)
    compute, leaves = layer_case(layer, torch.randn(2, 5, 9, 32, device=device))

    def narrow(name):
        with torch.autocast(device.type, torch.bfloat16):
            return compute(name)

    exact, eager = results(compute, leaves, "reference"), results(narrow, leaves, "reference")
    actual = results(narrow, leaves, backend)
    assert actual[0].dtype == torch.bfloat16
    for got, peer, wanted in zip(actual, eager, exact, strict=True):
        allowed = 2 * (peer.float() - wanted).norm() + 2**-7 * wanted.norm()
        assert (got.float() - wanted).norm() <= allowed


@pytest.mark.parametrize("name", ["reference", "torch", "numba"])
@pytest.mark.parametrize("pattern", ["octagon", "cross", "shifted_window(4)"])
@pytest.mark.parametrize("node", [0, 22, 44])
def test_a_nan_reaches_only_those_who_hear_it(device, name, pattern, node):
    skip_unless_available(name, device)
    graph = ga.Graph.from_pattern(pattern, (5, 9))
    q, k, v = torch.randn(3, 2, 2, 45, 8, device=device)
    q[0, :, node] = k[0, :, node] = v[0, :, node] = torch.nan
    out = ga.attention(q, k, v, graph, backend=name).cpu()
    hears = graph.to_dense()[:, node] > 0
    assert torch.equal(out[0].isnan().any(-1), hears.expand(2, -1))
    assert out[1].isfinite().all()


def test_a_nan_score_is_not_hidden_by_topk(backend, device):
    compute, leaves = topk_case(ga.TopK(3), (2, 5), device)
    with torch.no_grad():
        leaves[0][0, 0, 4] = torch.nan
    out = compute(backend)
    assert out[0, 0, 4].isnan().all()
    assert out[1].isfinite().all()


def test_what_padding_holds_is_unseen(backend, device):
    mask = torch.rand(2, 46, device=device) < 0.6
    graph = ga.Graph.from_pattern("octagon", (5, 9), global_tokens=1).masked(mask)
    compute, leaves = pattern_case(graph, device, heads=1)
    clean = results(compute, leaves, backend)
    with torch.no_grad():
        for x in leaves[:3]:
            x.masked_fill_(~mask[:, None, :, None], torch.nan)
    for got, wanted in zip(results(compute, leaves, backend), clean, strict=True):
        torch.testing.assert_close(got, wanted)
    assert (clean[0].transpose(1, 2)[~mask] == 0).all()


@pytest.mark.parametrize("graph", ["window(3)", "full", ga.TopK(9)])
def test_dropout_drops_edges_and_keeps_the_mean(complete, device, graph):
    x = torch.zeros(64, 1, 9, 4, device=device)
    built = ga.GraphAttention(4, 1, graph).builder(x, x, (3, 3))
    identity = torch.eye(9, device=device).expand(64, 1, 9, 9)
    alpha = ga.attention(x, x, identity, built, backend=complete, dropout=0.25)
    torch.testing.assert_close(alpha[alpha > 0].unique(), alpha.new_tensor([1 / 9 / 0.75]))
    assert 0.2 < (alpha == 0).float().mean() < 0.3


@pytest.mark.parametrize("name", FUSED)
def test_a_forced_back_end_says_why_it_cannot_run(device, name):
    skip_unless_available(name, device)
    x, graph = torch.randn(1, 1, 4, 8, device=device), ga.Graph.from_pattern("window", (2, 2))
    with pytest.raises(ValueError, match="float64"):
        ga.attention(x.double(), x.double(), x.double(), graph, backend=name)
    if name == "triton":
        with pytest.raises(ValueError, match="no path for softmax_sum with the score 'custom'"):
            ga.attention(x, x, x, graph, backend=name, sinks=x.new_zeros(1))
