"""Point clouds as scanners and maps give them."""

import math

import networkx as nx
import pytest
import torch
from cases import skip_unless_available
from torch.testing import assert_close

import graphattn as ga


@pytest.mark.parametrize("wrong", [math.nan, math.inf])
@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize("k", [4, 0.25])
def test_a_point_that_is_not_finite_is_padding(wrong, batch, k):
    points, real = torch.randn(20, 3), torch.arange(20) % 7 != 3
    expected = torch.zeros(20, 20)
    expected[real[:, None] & real] = ga.Graph.from_points(points[real], k).to_dense().flatten()
    points[~real, 1] = wrong
    matrix = ga.Graph.from_points(points.view(*batch, 20, 3), k).to_dense()
    assert torch.equal(matrix, expected.view(*batch, *batch, 20, 20))


@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize(
    "backend",
    ["auto", "reference", "torch", "dgl", pytest.param("compiled", marks=pytest.mark.slow)],
)
def test_a_layer_learns_from_such_a_cloud_as_from_its_real_points(batch, backend, request):
    if backend == "compiled":
        request.getfixturevalue("recent_compiler")
    named = "auto" if backend == "compiled" else backend
    if named != "auto":
        skip_unless_available(named)
    layer = ga.GraphAttention(3, 2, None, out_dim=8, backend=named)
    points, real = torch.randn(20, 3), torch.arange(20) != 3
    points[3] = math.nan

    def outcome(points, rows):
        points = points.view(*batch, -1, 3)
        out = layer(points, graph=ga.Graph.from_points(points, 4))[..., rows, :]
        return out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    expected = outcome(points[real], slice(None))
    if backend == "compiled":
        torch.compiler.reset()
        outcome = torch.compile(outcome, backend="aot_eager")
    assert_close(outcome(points, real), expected)


def test_a_token_that_is_not_finite_spoils_no_other_neighbours():
    x = torch.randn(1, 2, 40, 4)
    x[0, 0, 7] = math.nan
    matrix = ga.KNN(3)(x, x).to_dense()[0, 0]
    assert matrix.sum(1).tolist() == [3] * 40
    assert matrix[:, 7].nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize(
    "make",
    [
        lambda xyz: ga.Graph.from_points(xyz, 5),
        lambda _: ga.Graph.from_networkx(nx.wheel_graph(50)),
    ],
    ids=["points", "undirected"],
)
def test_edge_features_follow_the_order_of_edges(make):
    xyz, x = torch.randn(50, 3), torch.randn(50, 8)
    graph, layer = make(xyz), ga.GraphAttention(8, 2, None, edge_dim=3)
    sensor, update = graph.edges()
    listed, features = (
        ga.Graph.from_edge_index(graph.to_edge_index(), 50),
        xyz[sensor] - xyz[update],
    )
    assert_close(*(layer(x, graph=own, edge_features=features) for own in (graph, listed)))


@pytest.mark.parametrize("given", [torch.Tensor.int, torch.Tensor.long, lambda x: x.tolist()])
def test_map_coordinates_keep_their_precision(given):
    near = torch.randint(0, 300, (200, 2)).double()
    far = ga.Graph.from_points(given(near + 1_500_000_000), 5)
    assert torch.equal(far.to_dense(), ga.Graph.from_points(near, 5).to_dense())


@pytest.mark.parametrize("dilation", [1, 2])
def test_each_of_many_points_at_one_place_hears_itself(dilation):
    x = torch.ones(1, 1, 8, 3)
    expected = torch.eye(8)
    for node in range(8):
        expected[
            node, [other for other in range(8) if other != node][dilation - 1 :: dilation][:2]
        ] = 1
    assert torch.equal(ga.KNN(3, dilation=dilation)(x, x).to_dense()[0, 0], expected)
    if dilation == 1:
        assert torch.equal(ga.Graph.from_points(x[0, 0], 3).to_dense(), expected)
