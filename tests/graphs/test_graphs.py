import networkx as nx
import pytest
import torch
from cases import largest_tensor, needs_dgl
from graph_cases import GRAPHS

import graphattn as ga
from graphattn.core.forms import tables
from graphattn.core.graphs.graph import form_of
from graphattn.core.tensors import caching


@pytest.fixture
def weighted():
    edges = torch.tensor([[2, 0, 3, 0], [1, 1, 0, 1]])
    return ga.Graph.from_edge_index(edges, 5, torch.tensor([0.5, 2, 3, 2]))


def test_edges_are_a_sorted_list(weighted):
    assert weighted.to_edge_index().tolist() == [[3, 0, 0, 2], [0, 1, 1, 1]]
    assert weighted.weights.tolist() == [3, 2, 2, 0.5]
    assert weighted.to_dense()[1].tolist() == [4, 0, 0.5, 0, 0]
    sensor, update = ga.Graph.from_pattern("octagon", (5, 9)).edges()
    assert sensor.dtype == torch.int64
    assert ((update * 45 + sensor).diff() > 0).all()


def test_changing_the_returned_edges_harms_nothing(weighted):
    for graph in (weighted, ga.Graph.from_pattern("cross", (3, 4))):
        before = graph.to_dense()
        graph.edges()[0].zero_()
        assert torch.equal(graph.to_dense(), before)


@pytest.mark.parametrize("route", ["networkx", pytest.param("dgl", marks=needs_dgl), "dense"])
def test_round_trips(weighted, route):
    for graph in (weighted, ga.Graph.from_pattern("octagon", (5, 9))):
        back = getattr(ga.Graph, f"from_{route}")(getattr(graph, f"to_{route}")())
        assert torch.equal(back.to_dense(), graph.to_dense())


def test_an_undirected_networkx_grid_is_numbered_row_major():
    graph = ga.Graph.from_networkx(nx.grid_2d_graph(3, 4))
    expected = ga.Graph.from_pattern("cross(1)", (3, 4)).to_dense() - torch.eye(12)
    assert torch.equal(graph.to_dense(), expected)


def test_global_tokens_hear_and_are_heard_by_all():
    dense = ga.Graph.from_pattern("octagon", (5, 9), global_tokens=2).to_dense()
    assert dense[:2].all()
    assert dense[:, :2].all()
    assert torch.equal(dense[2:, 2:], ga.Graph.from_pattern("octagon", (5, 9)).to_dense())


def test_one_sample_of_a_per_sample_graph():
    q, k = torch.randn(2, 2, 3, 7, 4)
    graph = ga.TopK(2)(q, k)
    torch.testing.assert_close(graph.sample(1, 2).to_dense(), graph.to_dense()[1, 2])
    with pytest.raises(ValueError, match="differs from sample to sample"):
        graph.edges()
    with pytest.raises(ValueError, match="3 heads, so no head 3"):
        graph.sample(0, 3)


@pytest.mark.parametrize(
    ("edges", "weights", "message"),
    [
        ([[0], [4]], None, "0 to 3, got 4"),
        ([[-1], [0]], None, "got -1"),
        ([[0.0], [1.0]], None, "integers, got torch.float32"),
        ([[0, 1], [1, 2], [2, 3]], None, r"\(2, edges\), got \(3, 2\)"),
        ([[0], [1]], [-1.0], "not negative .*got -1"),
        ([[0], [1]], [1.0, 2.0], r"got \(2,\)"),
    ],
)
def test_bad_edges(edges, weights, message):
    with pytest.raises(ValueError, match=message):
        ga.Graph.from_edge_index(torch.tensor(edges), 4, weights and torch.tensor(weights))


def test_tables_first_made_in_inference_mode_serve_training():
    layer, x = ga.GraphAttention(8, 2, "disc(2)", bias="relative"), torch.randn(1, 13, 3, 8)
    for layer.backend in ("torch", "auto"):
        with torch.inference_mode():
            layer(x)
        layer(x).sum().backward()
    assert layer.bias.tables[0].grad.any()


def test_the_cache_of_tables_is_bounded():
    def table(length):
        return tables.groups(("", (length,), (length,), 0), torch.device("cpu"))

    first = table(1)
    assert table(1) is first
    for length in range(2, caching.CACHE_SIZE + 2):
        table(length)
    assert table(1) is not first


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
def test_torch_builds_no_nodes_by_nodes_matrix_for_a_pattern(op):
    layer = ga.GraphAttention(4, 1, "octagon", op, backend="torch")
    assert 2000 < largest_tensor(layer, torch.randn(1, 40, 50, 4)) < 2000 * 80


def test_tables_keep_their_values_across_a_break_in_a_compiled_graph():
    laid, cpu = form_of(ga.Graph.from_pattern("cross", (3, 4))).laid, torch.device("cpu")

    def read(x):
        groups, slots = tables.groups(laid, cpu), tables.slot_of_node(laid, cpu)
        x = x + 1
        torch._dynamo.graph_break()
        return x[slots] + groups[0].sensor.sum(1)

    x = torch.arange(12)
    assert torch.equal(torch.compile(read, backend="eager")(x), read(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GRAPHS, "ranges"])
def test_compiled_code_reads_a_graph_as_eager_code_does(name, recent_compiler):
    i = torch.arange(35).expand(2, -1)
    graph = ga.Graph.from_ranges(i - 3, i) if name == "ranges" else GRAPHS[name]()[0]

    def read():
        own = graph.with_self_loops() if graph.sensors == graph.updates else graph
        return graph.to_dense(), own.to_dense(), *graph.degrees()

    torch.compiler.reset()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(read, backend="eager")(), read())
