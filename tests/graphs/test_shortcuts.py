"""A graph keeps the outcome of a call's checks. No later call may be served by a wrong one."""

import itertools

import pytest
import torch
from cases import assert_agrees, scattered

import graphattn as ga
from graphattn.core.forms.tables import kernel_shapes

NODES = 45
GRAPHS = {
    "pattern": lambda: ga.Graph.from_pattern("octagon", (5, 9)),
    "padded": lambda: ga.Graph.from_pattern("octagon", (5, 9)).masked(torch.rand(1, NODES) < 0.8),
    "ranges": lambda: ga.Graph.from_ranges(0, torch.arange(NODES)),
    "edges": lambda: ga.Graph.from_edge_index(torch.randint(NODES, (2, 200)), NODES),
    "points": lambda: ga.Graph.from_points(torch.randn(1, NODES, 2), 4),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_graph_serves_calls_of_every_kind_twice(name):
    graph = GRAPHS[name]()
    kinds = itertools.product([1, 3], ["qkv", "qqq", "qkk"], [None, 0.5], [0, 1], [False, True])
    for layout, (batch, roles, scale, frozen, biased) in enumerate(2 * list(kinds)):
        given = {role: scattered(batch, 2, NODES, 8, layout=layout % 3) for role in "qkv"}
        bias = None
        if biased and name in ("pattern", "padded"):
            shape = kernel_shapes(graph._form.laid)[0]
            bias = given["bias"] = torch.randn(2, *shape[1:], requires_grad=True)
        given["k"].requires_grad_(not frozen)
        qkv = [given[role] for role in roles]

        def compute(backend, qkv=qkv, bias=bias, scale=scale):
            return ga.attention(*qkv, graph, bias, backend, scale=scale)

        assert_agrees(compute, [x for x in given.values() if x.requires_grad], "auto")


def test_checks_modes_and_records_hold_after_a_first_call():
    graph, x = GRAPHS["pattern"](), torch.randn(2, 2, NODES, 8, requires_grad=True)
    with torch.no_grad():
        first = ga.attention(x, x, x, graph)
    assert torch.equal(ga.attention(x, x, x, graph), first)
    assert ga.attention(x, x, x, graph).requires_grad
    with torch.autocast("cpu"):
        assert ga.attention(x, x, x, graph).dtype == torch.bfloat16
    with ga.record_paths() as taken:
        ga.attention(x, x, x, graph)
    assert len(taken) == 1
    with pytest.raises(ValueError, match="has 44 tokens"):
        ga.attention(x[:, :, 1:], x, x, graph)
