"""The layer's options against brute force in float64, on lopsided sizes, with gradients."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from cases import random_pattern, skip_unless_available
from torch import nn
from torch.testing import assert_close

import graphattn as ga
from graphattn.patterns import Kernel, Pattern, Shape, cross, neighbourhood, octagon
from graphattn.patterns.tiling import causal_axes

GRID, OTHER, DIM, HEADS = (5, 7), (3, 10), 24, 4


@pytest.fixture(params=["reference", "torch", "dgl", "auto"])
def backend(request):
    if request.param == "dgl":
        skip_unless_available("dgl")
    return request.param


def make(graph, op="dot", dim=DIM, heads=HEADS, **options):
    return ga.GraphAttention(dim, heads, graph, op, **{"bias": "none"} | options).double()


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def split(projection, x, heads=HEADS):
    x = projection(x.flatten(1, -2))
    return x.unflatten(-1, (heads, -1)).transpose(1, 2).repeat_interleave(HEADS // heads, 1)


def softmax(scores, exists):
    raised = (scores - scores.detach().max()).exp() * exists
    return raised / raised.sum(-1, keepdim=True).clamp(min=1e-300)


def finish(layer, out, x, relu=False):
    out = layer.proj(out.transpose(1, 2).flatten(2)).view(*x.shape[:-1], -1)
    return out.relu() if relu else out


def dot(layer, x, exists, context=None, bias=0, turn=lambda x, grid: x):
    context = x if context is None else context
    q = turn(split(layer.q, x), x.shape[1:-1])
    k = turn(split(layer.k, context, layer.kv_heads), context.shape[1:-1])
    alpha = softmax(q @ k.mT / math.sqrt(q.shape[-1]) + bias, exists)
    return finish(layer, alpha @ split(layer.v, context, layer.kv_heads), x)


def same(actual, expected, *leaves):
    """In value and in the gradients of tensors and of modules' parameters."""
    leaves = [
        x for own in leaves for x in (own.parameters() if isinstance(own, nn.Module) else [own])
    ]
    d_out = torch.randn_like(expected)
    outcomes = [
        (out, torch.autograd.grad(out, leaves, d_out, materialize_grads=True))
        for out in (actual, expected)
    ]
    assert_close(*outcomes, atol=1e-9, rtol=1e-9)


def places(grid, on=GRID):
    cells = torch.tensor(list(itertools.product(*map(range, grid))), dtype=torch.float64)
    return (cells + 0.5) * torch.tensor(on).double() / torch.tensor(grid) - 0.5


@pytest.mark.parametrize("seed", range(20))
def test_a_pattern_between_two_grids(seed):
    pattern, grid = random_pattern(seed)
    pattern = Pattern(*pattern.kernels, lattice=pattern.lattice, offset=[0] * len(grid))
    other = tuple(torch.randint(1, 12, (len(grid),)).tolist())
    expected = torch.zeros(*grid, *other)
    steps = torch.tensor(pattern.lattice)
    for counts in itertools.product(range(-35 // len(grid), 35 // len(grid) + 1), repeat=len(grid)):
        anchor = (torch.tensor(counts) @ steps).tolist()
        if any(not -12 < a < size + 12 for a, size in zip(anchor, grid, strict=True)):
            continue
        for kernel in pattern.kernels:
            centre = [(min(axis) + max(axis)) // 2 for axis in zip(*kernel.update, strict=True)]
            sizes = zip(anchor, centre, grid, other, strict=True)
            moved = [math.floor((a + c + 0.5) * s / u) - c for a, c, u, s in sizes]
            for axis in causal_axes(pattern):
                moved[axis] = anchor[axis] + other[axis] - grid[axis]
            for update in on_grid(kernel.update, anchor, grid):
                for sensor in on_grid(kernel.sensor, moved, other):
                    expected[(*update, *sensor)] = 1
    graph = ga.Graph.from_pattern(pattern, grid, sensor_grid=other)
    assert torch.equal(graph.to_dense(), expected.view(graph.updates, graph.sensors))


def on_grid(shape, anchor, grid):
    cells = ([a + b for a, b in zip(cell, anchor, strict=True)] for cell in shape)
    return [c for c in cells if all(0 <= i < size for i, size in zip(c, grid, strict=True))]


def test_equal_grids_are_one_and_a_finer_one_pools():
    for name in ("octagon", "neighbourhood(3)"):
        two = ga.Graph.from_pattern(name, GRID, sensor_grid=GRID)
        assert torch.equal(two.to_dense(), ga.Graph.from_pattern(name, GRID).to_dense())
    pair = Pattern(Kernel(Shape([(0,)]), Shape([(-1,), (0,)])), border="slide")
    assert ga.Graph.from_pattern(pair, 3, sensor_grid=6).to_edge_index().tolist() == [
        [0, 1, 2, 3, 4, 5],
        [0, 0, 1, 1, 2, 2],
    ]


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("other", [OTHER, GRID])
@pytest.mark.parametrize("graph", ["cross", "full"])
def test_context(backend, graph, other, op):
    layer, x, context = (
        make(graph, op, backend=backend),
        random(2, *GRID, DIM),
        random(2, *other, DIM),
    )
    mask, heard = torch.rand(2, *GRID) < 0.8, torch.rand(2, *other) < 0.7
    exists = mask.view(2, 1, -1, 1) & heard.view(2, 1, 1, -1)
    if graph != "full":
        exists = exists & (ga.Graph.from_pattern(graph, GRID, sensor_grid=other).to_dense() > 0)
    v, own, weights = split(layer.v, context), split(layer.v, x * mask[..., None]), exists.double()
    if op == "dot":
        expected = dot(layer, x, exists, context)
    elif op == "gat":
        terms = (own * layer.op.a[:, None]).sum(-1)[..., None] + (v * layer.op.b[:, None]).sum(-1)[
            :, :, None
        ]
        expected = finish(layer, softmax(F.leaky_relu(terms, 0.2), exists) @ v, x, True)
    elif op == "gcn":
        degrees = weights.sum(-1, keepdim=True) * weights.sum(-2, keepdim=True)
        expected = finish(layer, weights / degrees.clamp(min=1).sqrt() @ v, x, True)
    else:
        expected = finish(layer, layer.op.mlp((1 + layer.op.eps) * own + weights @ v), x, True)
    same(layer(x, mask=mask, context=context, context_mask=heard), expected, x, context, layer)


def turned(x, grid):
    """RoPE by complex numbers."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    each = pairs.shape[-1] // 2
    rates = 100 ** (-torch.arange(each).double() / each)
    angles = torch.cat([places(grid)[:, axis, None] * rates for axis in (0, 1)], dim=1)
    angles = F.pad(angles, (0, pairs.shape[-1] - 2 * each))
    return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)


@pytest.mark.parametrize("other", [None, OTHER])
@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize(
    "graph", [octagon(), neighbourhood(3, 2), cross(border=("wrap", "slide")), "full"]
)
def test_rope_alibi_and_fewer_key_heads(backend, graph, kv_heads, other):
    layer = make(graph, bias="alibi", rope=True, kv_heads=kv_heads, out_dim=40, backend=backend)
    x, context = random(2, *GRID, DIM), other and random(2, *other, DIM)
    exists = True
    if graph != "full":
        exists = ga.Graph.from_pattern(graph, GRID, sensor_grid=other).to_dense() > 0
    slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256]).double()[:, None, None]
    bias = -slopes * (places(GRID)[:, None] - places(other or GRID)).norm(dim=-1)
    same(layer(x, context=context), dot(layer, x, exists, context, bias, turned), x, layer)


def test_the_builder_ranks_the_rotated_keys():
    layer = make(ga.TopK(3, symmetrize="none", self_loops=False), rope=True, out_dim=32)
    x = random(2, *GRID, DIM)
    scores = turned(split(layer.q, x), GRID) @ turned(split(layer.k, x), GRID).mT
    exists = scores >= scores.topk(3).values[..., -1:]
    same(layer(x), dot(layer, x, exists, turn=turned), x, layer)


def test_a_graph_for_each_head(backend):
    graphs = ["octagon", "full", ga.KNN(3), "window(2)"]
    layer, x = make(graphs, bias="auto", backend=backend), random(2, *GRID, DIM)
    features = x.flatten(1, 2)[:, None]
    exists = [
        (own(features, features, GRID).to_dense() > 0).expand(2, 1, 35, 35) for own in layer.builder
    ]
    bias = torch.zeros(HEADS, 35, 35).double()
    for head in (0, 3):
        graph, even = ga.Graph.from_pattern(graphs[head], GRID), torch.zeros(1, 1, 35, 1).double()
        table = layer.bias[head].tables[0]
        alpha = ga.attention(even, even, even, graph, table, "reference", return_weights=True)[1]
        bias[head] = alpha.to_dense()[0, 0].clamp(min=1e-300).log()
    assert layer.bias[1] is layer.bias[2] is None
    same(layer(x), dot(layer, x, torch.cat(exists, 1), bias=bias), x, layer)
    assert torch.equal(layer(x, return_weights=True)[1].to_dense() > 0, torch.cat(exists, 1))


class Capped(ga.Operator):
    def forward(self, graph, q, k, v):
        return ga.softmax_sum(
            graph, v, scores=0.3 * torch.tanh(ga.edge_scores(graph, q, k, scale=2))
        )


class Rectified(ga.Operator):
    def forward(self, graph, q, k, v):
        return ga.weighted_sum(graph, v, weights=ga.edge_scores(graph, q, k).relu())


@pytest.mark.parametrize("op", [Capped, Rectified])
@pytest.mark.parametrize(
    "graph", ["octagon", "edges", ["octagon", "cross", "window(3)", "cross(1)"]]
)
def test_a_score_of_ones_own(backend, graph, op):
    names = graph if isinstance(graph, list) else ["octagon"]
    exists = torch.stack([ga.Graph.from_pattern(name, GRID).to_dense() > 0 for name in names])
    graph = ga.Graph.from_dense(exists[0]) if graph == "edges" else graph
    layer, x = make(graph, op(HEADS, 6), backend=backend), random(2, *GRID, DIM)
    mask = torch.rand(2, *GRID) < 0.8
    exists = exists & mask.view(2, 1, -1, 1) & mask.view(2, 1, 1, -1)
    products = split(layer.q, x) @ split(layer.k, x).mT
    alpha = softmax(0.3 * torch.tanh(2 * products), exists)
    alpha = alpha if op is Capped else (products / math.sqrt(6)).relu() * exists
    same(layer(x, mask=mask), finish(layer, alpha @ split(layer.v, x), x), x, layer)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_edge_features_on_a_graph_for_each_call(backend, batch):
    layer = make(None, dim=7, out_dim=8, project=False, edge_dim=3, backend=backend)
    for nodes in (6, 11):
        index = (torch.rand(nodes, nodes) < 0.4).nonzero().T
        index = index[:, torch.randperm(index.shape[1])]
        graph = ga.Graph.from_edge_index(index, nodes).with_self_loops()
        x, features = random(*batch, nodes, 7), random(*batch, index.shape[1], 3)
        bias = torch.zeros(*batch, HEADS, nodes, nodes).double()
        bias[..., index[1], index[0]] = layer.edge(features).mT
        exists = torch.eye(nodes, dtype=torch.bool).index_put(
            (index[1], index[0]), torch.tensor(True)
        )
        q, k, v = (split(part, x.view(-1, nodes, 7)) for part in (layer.q, layer.k, layer.v))
        expected = (softmax(q @ k.mT / math.sqrt(2) + bias, exists) @ v).transpose(1, 2)
        out = layer(x, graph=graph, edge_features=features)
        same(out, expected.reshape(*batch, nodes, 8), x, features, layer)


def test_points_hear_their_true_neighbours_and_no_padding(backend):
    points, mask = 1000 + torch.randn(2, 35, 3).double(), torch.rand(2, 35) < 0.7
    distances = (
        (points[:, :, None] - points[:, None]).norm(dim=-1).masked_fill(~mask[:, None], math.inf)
    )
    exists = (distances <= distances.topk(4, largest=False).values[..., -1:]) & mask[..., None]
    layer, x = make(None, backend=backend), random(2, 35, DIM)
    out = layer(x, mask=mask, graph=ga.Graph.from_points(points, 4))
    same(out, dot(layer, x, exists[:, None]), x, layer)
    one = ga.Graph.from_points(points[0], 4)
    assert torch.equal(one.to_dense(), ga.Graph.from_points(points, 4).to_dense()[0, 0])


@pytest.mark.parametrize(
    "graph",
    [
        lambda: ga.Graph.from_pattern(Pattern.from_ascii("s H s"), (2, 3)),
        lambda: ga.Graph.from_pattern("octagon", (2, 3)),
        lambda: ga.Graph.from_dense(torch.rand(6, 6) * (torch.rand(6, 6) < 0.5)),
        lambda: ga.Graph.from_dense(torch.rand(2, 6, 6) * (torch.rand(2, 6, 6) < 0.5)),
        lambda: ga.TopK(2, self_loops=False)(*torch.randn(2, 2, 3, 6, 4)),
        lambda: ga.KNN(2)(*torch.randn(2, 2, 3, 6, 4)),
    ],
)
def test_an_added_self_loop_has_weight_one(graph):
    before = (graph := graph()).to_dense()
    assert torch.equal(graph.with_self_loops().to_dense(), before + torch.eye(6) * (before == 0))


@pytest.mark.parametrize("source", ["edges", "matrix", "matrices"])
def test_a_parameter_as_weights_is_the_layers_and_learns(source):
    matrix = torch.rand(6, 6) * (torch.rand(6, 6) < 0.6)
    index = matrix.nonzero().T.flip(0, 1)
    given = {"edges": matrix[index[1], index[0]], "matrix": matrix, "matrices": matrix[None]}
    weights = nn.Parameter(given[source].clone())
    graph = (
        ga.Graph.from_edge_index(index, 6, weights)
        if source == "edges"
        else ga.Graph.from_dense(weights)
    )
    layer, x = ga.GraphAttention(8, 2, graph, "gcn"), torch.randn(3, 6, 8)
    assert layer.state_dict(keep_vars=True)["builder.weights"] is weights
    optimizer = torch.optim.SGD([weights], lr=0.01)
    for _ in range(2):
        layer(x).square().sum().backward()
        optimizer.step()
    learned = layer(x, return_weights=True)[1].to_dense()[0, 0]
    assert not torch.allclose(learned, matrix)
    assert_close(learned, graph.to_dense().view(6, 6))
    assert "builder.weights" in ga.GraphAttention(8, 2, graph, "dot").state_dict()


X, EDGES = torch.zeros(2, *GRID, 8), torch.tensor([[0, 1, 1], [1, 0, 0]])
V, PATTERN = torch.zeros(2, 2, 35, 4), ga.Graph.from_pattern("cross(1)", GRID)


def layer(graph="cross", op="dot", **options):
    return ga.GraphAttention(8, 2, graph, op, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ga.Graph.full((3, 2)).nodes, "3 sensors and 2 updates"),
        (lambda: ga.Graph.full((3, 2)).with_self_loops(), "one node set"),
        (lambda: ga.Graph.from_edge_index(EDGES, (2, 1)), "update numbers run from 0 to 0, got 1"),
        (lambda: ga.Graph.from_pattern("cross", GRID, sensor_grid=5), "2-D but the grid 5 is 1-D"),
        (lambda: ga.Graph.from_points(torch.zeros(5), 2), r"\(nodes, axes\), got \(5,\)"),
        (
            lambda: ga.attention(V, V, V, ga.Graph.full((3, 35))),
            "k has 35 tokens.*sensor side has 3",
        ),
        (lambda: ga.attention(V[:, :1], V, V, PATTERN), "heads of k must divide.*2 and 1"),
        (
            lambda: ga.attention(V, V, V, PATTERN, edge_bias=torch.ones(2, 9)),
            r"151 edges, got \(2, 9\)",
        ),
        (lambda: ga.attention(V, V, V, PATTERN, edge_bias=torch.ones(3, 151)), r"\(1, 3\)"),
        (lambda: ga.attention(V, V, V, PATTERN, scale=torch.ones(())), "to learn one, multiply q"),
        (lambda: ga.edge_scores(ga.TopK(2)(V, V), V, V), "differs from sample to sample"),
        (lambda: layer(["cross"] * 3), "each of 2 heads, got 3"),
        (lambda: layer(kv_heads=3), "kv_heads=3 and heads=2"),
        (lambda: layer(out_dim=7), "out_dim=7 and heads=2"),
        (lambda: layer(op="gcn", rope=True), "neither this graph nor this op"),
        (lambda: layer(op="gin", edge_dim=2), "takes no softmax"),
        (lambda: layer(None, bias="pair"), "needs the pattern when the layer is made"),
        (lambda: layer(None)(X), "needs graph="),
        (lambda: layer()(X, graph=ga.Graph.full(35)), 'bias="none"'),
        (lambda: layer(None)(X.transpose(1, 2), graph=PATTERN), "5×7 grid, got 7×5"),
        (lambda: layer(None)(X, graph=ga.Graph.full((3, 35))), "as context="),
        (lambda: layer()(X, context=X[:1]), r"context and x must agree in \(batch\)"),
        (lambda: layer()(X, context=X.flatten(1, 2)), r"pass context as \(batch, \*grid, dim\)"),
        (lambda: layer(ga.TopK(2))(X, context=X[:, :2]), 'symmetrize="none"'),
        (lambda: layer(edge_dim=2)(X), r"\(edges, 2\).*got NoneType"),
        (
            lambda: layer(edge_dim=2)(X, edge_features=torch.ones(5, 2)),
            "one row for each of the 243",
        ),
        (lambda: layer()(X, edge_features=torch.ones(5, 2)), "edge_dim="),
    ],
)
def test_what_does_not_fit(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
