"""What an operator that gathers can ask of any graph, against the graph's matrix."""

import math

import pytest
import torch
from torch.testing import assert_close

import graphattn as ga
from graphattn.patterns import causal, neighbourhood_1d

GRID, NODES = (3, 5), 16
EDGES = torch.tensor([(s, u) for s in range(NODES) for u in range(1, NODES) if s * u % 7 == 1]).T
GRAPHS = {
    "pattern": lambda: "octagon",
    "causal": lambda: causal(2) * neighbourhood_1d(3),
    "full": lambda: "full",
    "top-k": lambda: ga.TopK(3),
    "within": lambda: ga.TopK(2, within="cross"),
    "k-NN": lambda: ga.KNN(4),
    "routed": lambda: ga.Routed(4),
    "edges": lambda: ga.Graph.from_edge_index(EDGES, NODES),
    "dense": lambda: ga.Graph.from_dense(torch.rand(3, NODES, NODES) < 0.2),
    "ranges": lambda: ga.Graph.from_ranges(*torch.randint(NODES, (2, 3, 2, NODES))),
    "runs": lambda: ga.Graph.from_mask(lambda b, h, i, j: (j - i) % NODES < b + 2, NODES, batch=3),
    "points": lambda: ga.Graph.from_points(torch.randn(3, NODES, 2), 3),
    "by head": lambda: ["cross", ga.KNN(2)],
    "patterns by head": lambda: ["cross", "window(2)"],
}


class Maximum(ga.Operator):
    def __init__(self, pool):
        super().__init__(2, 5)
        self.pool = pool

    def forward(self, graph, q, k, v):
        return self.pool(graph, v)


def largest(values, real, axis):
    peak = values.masked_fill(~real[..., None], -math.inf).max(axis).values
    return torch.where(real.any(axis)[..., None], peak, 0)


def by_matrix(graph, v):
    return largest(v[:, :, None], (graph.to_dense() > 0).expand(*v.shape[:2], -1, -1), 3)


def by_neighbours(graph, v):
    index, real = graph.neighbours()
    assert index.shape[:3] == real.shape[:3] == (*v.shape[:2], graph.updates)
    assert (index.diff()[real[..., 1:]] > 0).all()
    heard = v.gather(2, index.flatten(2)[..., None].expand(-1, -1, -1, v.shape[3]))
    return largest(heard.view(*index.shape, -1), real, 3)


def by_edges(graph, v):
    sensor, update = (
        ends.view(-1, 1, ends.shape[-1], 1).expand(*v.shape[:2], -1, v.shape[3])
        for ends in graph.edges()
    )
    heard = v.gather(2, sensor).masked_fill(~graph.live_edges()[..., None], -math.inf)
    peak = torch.full_like(v, -math.inf).scatter_reduce(2, update, heard, "amax")
    return peak.masked_fill(peak == -math.inf, 0)


def assert_is_the_maximum(graph, pool, masked, run=lambda layer: layer, **options):
    layer = ga.GraphAttention(
        10, 2, GRAPHS[graph](), Maximum(by_matrix), grid=GRID, global_tokens=1, **options
    )
    x, mask = torch.randn(3, NODES, 10, requires_grad=True), None
    if masked:
        mask = torch.rand(3, NODES) < 0.7
        mask[2, 6:] = False
    outcomes = [layer(x, mask=mask)]
    layer.op.pool = pool
    outcomes.append(run(layer)(x, mask=mask))
    assert_close(*((out, torch.autograd.grad(out.square().sum(), x)) for out in outcomes))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("graph", GRAPHS)
def test_neighbours_and_max_pool(graph, masked):
    assert_is_the_maximum(graph, by_neighbours, masked)
    for backend in ("auto", "torch"):
        assert_is_the_maximum(graph, ga.max_pool, masked, backend=backend)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "graph", ["pattern", "full", "edges", "k-NN", "points", "patterns by head"]
)
def test_the_graph_tells_which_edges_are_dead(graph, masked):
    assert_is_the_maximum(graph, by_edges, masked)


def test_the_ranges_of_each_sample_need_no_matrix():
    i = torch.arange(50_000)
    graph = ga.Graph.from_ranges(i - torch.tensor([[1], [2]]), i)
    assert graph.neighbours()[0][:, 0, -1].tolist() == [[49_998, 0], [49_997, 49_998]]
    assert_close(
        ga.max_pool(graph, i.float().expand(2, 1, -1)[..., None])[1, 0, 1:, 0], i[:-1] + 0.0
    )


def by_first_neighbour(graph, v):
    return v.gather(2, graph.neighbours()[0][..., :1].expand_as(v))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "pool"),
    [("pattern", ga.max_pool), ("k-NN", ga.max_pool), ("edges", by_first_neighbour)],
)
def test_they_compile(graph, pool):
    torch.compiler.reset()
    layer = ga.GraphAttention(10, 2, GRAPHS[graph](), Maximum(pool), grid=GRID, global_tokens=1)
    compiled = torch.compile(layer, fullgraph=pool is ga.max_pool, backend="aot_eager")
    x = torch.randn(3, NODES, 10, requires_grad=True)
    outs = compiled(x), layer(x)
    assert_close(*((out, torch.autograd.grad(out.square().sum(), x)) for out in outs))


def test_a_knn_graph_has_an_edge_list_for_each_sample():
    graph = ga.Graph.from_points(torch.randn(2, 9, 3), 4)
    assert graph.to_edge_index().shape == (2, 2, 36)
    assert torch.equal(graph.to_edge_index()[:, 1], graph.sample(1).to_edge_index())
    assert graph.weights is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_max_pool_on_ties_infinities_and_nan(dtype):
    graph = ga.Graph.from_edge_index(torch.tensor([[2, 0, 1, 3, 4, 0], [0, 0, 1, 2, 2, 2]]), (5, 4))
    v = torch.tensor([2, -math.inf, 2, math.nan, 7], dtype=dtype).view(1, 1, 5, 1).requires_grad_()
    with ga.record_paths() as taken:
        out = ga.max_pool(graph, v)
    assert_close(out.flatten(), v.new_tensor([2, -math.inf, math.nan, 0]), equal_nan=True)
    assert torch.autograd.grad(out.sum(), v)[0].flatten().tolist() == [1, 1, 0, 1, 0]
    assert len(taken) == 1


def test_max_pool_without_edges_or_samples_and_with_fewer_heads():
    nobody, v = (
        ga.Graph.from_edge_index(torch.zeros(2, 0, dtype=torch.long), 6),
        torch.randn(2, 1, 6, 3),
    )
    assert not ga.max_pool(nobody, v).any()
    assert not nobody.neighbours()[1].any()
    assert ga.max_pool(ga.Graph.full(6), v[:0]).shape == (0, 1, 6, 3)
    graph = ga.TopK(2)(*torch.randn(2, 2, 4, 6, 3))
    assert_close(ga.max_pool(graph, v), by_matrix(graph, v.expand(-1, 4, -1, -1)))
    with pytest.raises(ValueError, match="v has 5 tokens"):
        ga.max_pool(graph, v[:, :, :5])
