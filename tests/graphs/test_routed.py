import math

import pytest
import torch
from cases import assert_agrees, largest_tensor, skip_unless_available
from torch.testing import assert_close

import graphattn as ga
from graphattn.core.backends import numba
from graphattn.core.backends.routed import Question
from graphattn.core.backends.torch import routing
from graphattn.core.forms.routed import tiles_of
from graphattn.core.graphs.builders.routed import recorded_budgets
from graphattn.core.graphs.builders.stored import as_trained, graph_data
from graphattn.core.graphs.graph import form_of

GRIDS = [((150,), 0), ((11, 19), 2), ((2, 5, 13), 1)]


def features(grid, leaders, batch=2, heads=3, dim=8):
    shape = (batch, heads, leaders + math.prod(grid), dim)
    return [torch.randn(shape, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("grid", "leaders"), GRIDS)
def test_reference_is_the_definition(grid, leaders, padded):
    """Picked keys one by one, and each other group as one key with log(size) added."""
    q, k, v = (x.detach().double().requires_grad_() for x in features(grid, leaders, 1, 1))
    real = torch.rand(1, q.shape[2]) < (0.7 if padded else 2)
    graph = ga.Routed(20)(q, k, grid, mask=real).masked(real)
    routes, rows = form_of(graph).source, {}
    groups = [[j for j in own if j >= 0 and real[0, j]] for own in routes.members[0, 0].tolist()]
    assert sorted(j for own in groups for j in own) == [
        j for j in real[0].nonzero() if j >= leaders
    ]
    assert [len(own) for own in groups] == sorted(map(len, groups), reverse=True)
    assert len({len(own) for own in groups} - {0}) <= 2
    groups = [own for own in groups if own]

    def attend(node, parts):
        keys, values = (torch.stack([x[0, 0, part].mean(0) for part in parts]) for x in (k, v))
        sizes = torch.tensor([len(part) for part in parts]).double()
        alpha = (keys @ q[0, 0, node] / math.sqrt(8) + sizes.log()).softmax(0)
        return alpha, alpha @ values

    alone = [[j] for j in range(q.shape[2]) if real[0, j]]
    for tile in tiles_of(grid, leaders, q.device)[0].tolist():
        tile = [node for node in tile if node >= 0 and real[0, node]]
        votes = sum((attend(node, groups)[0] for node in tile), torch.zeros(len(groups)))
        picked = votes.argsort(descending=True)[: routes.picks].tolist()
        parts = [own for own in alone if own[0] < leaders]
        for number, own in enumerate(groups):
            parts += [[j] for j in own] if number in picked else [own]
        rows |= {node: attend(node, parts)[1] for node in tile}
    rows |= {node: attend(node, alone)[1] for node in range(leaders) if real[0, node]}
    expected = torch.stack([rows.get(node, torch.zeros(8).double()) for node in range(q.shape[2])])
    out = ga.attention(q, k, v, graph, backend="reference")[0, 0]
    d_out = torch.randn_like(out)
    assert_close(*((x, torch.autograd.grad(x, (q, k, v), d_out)) for x in (out, expected)))


@pytest.mark.parametrize(
    ("grid", "first"),
    [((200,), (64,)), ((11, 19), (8, 8)), ((5, 6, 7), (4, 4, 4)), ((2, 50), (2, 32))],
)
def test_a_tile_is_a_box_of_64_cells(grid, first):
    tiles, _ = tiles_of(grid, 0, torch.device("cpu"))
    nodes = torch.arange(math.prod(grid))
    assert tiles[0].tolist() == nodes.view(grid)[tuple(map(slice, first))].flatten().tolist()
    assert torch.equal(tiles[tiles >= 0].sort().values, nodes)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("dim", "size"), [(5, 7), (32, 16)])
@pytest.mark.parametrize(("grid", "leaders"), GRIDS)
def test_the_fused_choice_is_that_of_torch(grid, leaders, dim, size, padded, threads):
    skip_unless_available("numba")
    threads(4)
    q, k, _ = (x.detach() for x in features(grid, leaders, dim=dim))
    mask = torch.rand(2, q.shape[2]) < 0.6 if padded else None
    asked = Question(q, k, mask, mask, tiles_of(grid, leaders, q.device)[0], leaders, size)
    (members, ranking), (expected, expected_ranking) = numba.route(asked), routing.choose(asked)
    assert torch.equal(members.sort().values, expected.sort().values)
    assert (ranking.sort().values == torch.arange(members.shape[2])).all()
    assert torch.equal(ranking[..., :3], expected_ranking[..., :3])


def test_clustered_keys_are_heard_as_if_exactly():
    q, _, v = features((16, 20), 0)
    k = 3 * torch.randn(2, 3, 1, 8) * torch.arange(8.0).repeat(40)[torch.randperm(320), None] / 8
    out = ga.attention(q, k, v, ga.Routed(10)(q, k, (16, 20)))
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("wrong", [math.nan, math.inf, -3e38])
def test_a_sample_does_not_feel_the_rest_of_its_batch(wrong, dtype):
    layer = ga.GraphAttention(16, 2, ga.Routed(24)).to(dtype)
    x = torch.randn(3, 11, 19, 16, dtype=dtype)
    x[0, ::2], x[2] = wrong, wrong
    assert_close(layer(x)[1:2], layer(x[1:2]))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_sample_of_nothing_but_padding_and_an_empty_batch(backend):
    skip_unless_available(backend)
    layer, x = (
        ga.GraphAttention(16, 2, ga.Routed(24)),
        torch.randn(2, 9, 13, 16, requires_grad=True),
    )
    mask = torch.tensor([False, True])[:, None, None].expand(2, 9, 13)

    def compute(layer_backend):
        layer.backend = layer_backend
        return layer(x, mask=mask)

    assert all(result.isfinite().all() for result in assert_agrees(compute, [x], backend))
    assert layer(x[:0]).shape == (0, 9, 13, 16)


def unequal_heads(grid=(30, 40)):
    """Head 0 attends to a few near keys, head 1 evenly, and head 2 to one key anywhere."""
    places = torch.cartesian_prod(*map(torch.arange, grid)).float()
    angles = places @ torch.randn(2, 8) / 4
    near = torch.cat([angles.sin(), angles.cos()], 1) * 4
    q, k, v = torch.randn(3, 2, 3, len(places), 16)
    q[:, 0], k[:, 0], q[:, 1], q[:, 2] = near, near, q[:, 1] / 100, q[:, 2] * 5
    q[1, 0] /= 100  # in the second sample, head 0 attends evenly too
    return q, k, v


def relative_errors(out, exact):
    return ((out - exact).square().mean((2, 3)) / exact.square().mean((1, 2, 3))[:, None]).sqrt()


@pytest.mark.parametrize("padded", [False, True])
def test_the_check_gives_each_sample_and_head_the_budget_that_it_needs(padded):
    q, k, v = unequal_heads()
    real = torch.arange(1200).expand(2, -1) < (1100 if padded else 1200)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, real[:, None, None])
    found = {}
    for tolerance in (0.01, 0.1):
        builder = ga.Routed(tolerance=tolerance)
        with recorded_budgets([builder]) as budgets:
            graph = builder(q, k, (30, 40), mask=real).masked(real)
            out = ga.attention(q, k, v, graph)
        assert relative_errors(out[:, :, :1100], exact[:, :, :1100]).max() < 2 * tolerance
        found[tolerance] = budgets[builder]
    (near, even, scattered), (also_even, _, _) = found[0.1].tolist()
    assert even == also_even < near < scattered == 1200
    assert found[0.01][0, 0] > near
    assert_close(out[:, 2, :1100], exact[:, 2, :1100], atol=1e-4, rtol=0)


def test_a_checked_call_repeats_and_is_the_same_alone_and_on_the_reference():
    q, k, v = (x.requires_grad_() for x in unequal_heads())

    def compute(backend, samples=slice(None)):
        graph = ga.Routed()(q[samples], k[samples], (30, 40))
        return ga.attention(q[samples], k[samples], v[samples], graph, backend=backend)

    state, out = torch.get_rng_state(), compute("auto")
    assert torch.equal(out, compute("auto"))
    assert torch.equal(state, torch.get_rng_state())
    assert_close(compute("auto", slice(1, 2)), out[1:], atol=1e-5, rtol=0)
    assert_agrees(compute, [q, k, v], "auto")
    weights = ga.attention(q, k, v, ga.Routed()(q, k, (30, 40)), return_weights=True)[1]
    assert_close(weights.to_dense() @ v, out, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_compiled_check_chooses_as_the_eager_one(recent_compiler):
    def attend(q, k, v):
        return ga.attention(q, k, v, ga.Routed()(q, k, (30, 40)))

    inputs = unequal_heads()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs), attend(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("nodes", "dtype", "device", "dense"),
    [
        (1024, torch.float32, "cpu", True),
        (1025, torch.float32, "cpu", False),
        (2048, torch.bfloat16, "cpu", True),
        (2049, torch.bfloat16, "cpu", False),
        (19_999, torch.float32, "meta", True),
        (20_000, torch.float32, "meta", False),
    ],
)
def test_a_call_that_would_gain_nothing_is_dense(nodes, dtype, device, dense):
    q = torch.zeros(1, 1, nodes, 4, dtype=dtype, device=device)
    assert ("routed" not in repr(ga.Routed()(q, q))) == dense


@pytest.mark.parametrize(
    ("exact", "side", "count"),
    [("sqrt", 32, 1024), ("sqrt", 40, 517), (0.25, 20, 100)],
)
def test_a_fixed_budget_is_what_a_node_hears_key_by_key(exact, side, count):
    q, k, _ = features((side, side), 0, 1, 1)
    heard = ga.Routed(exact)(q, k, (side, side)).to_dense().sum(-1)
    assert heard.max() == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exact": 1.5}, r"exact must be a count.*got 1\.5"),
        ({"tolerance": 0}, "above 0 and at most 1, got 0"),
        ({"tolerance": math.nan}, "got nan"),
        ({"exact": 8, "tolerance": 0.1}, "not both"),
    ],
)
def test_wrong_budgets_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ga.Routed(**arguments)(*features((5, 9), 0)[:2])


def test_a_stored_graph_keeps_the_budget_that_it_trained_with():
    released = ["routed", [{"name": "routed"}, "knn"], {"name": "routed", "exact": 16}]
    fixed = {"name": "routed", "exact": "sqrt"}
    assert as_trained(released) == [fixed, [fixed, "knn"], released[2]]
    assert as_trained(graph_data("routed")) == {"name": "routed", "tolerance": 0.07}


def test_the_torch_path_holds_no_nodes_by_nodes_matrix():
    layer = ga.GraphAttention(4, 1, ga.Routed(64), backend="torch")
    assert 3000 < largest_tensor(layer, torch.randn(1, 50, 60, 4)) < 3000**2 / 6


def test_a_model_with_routed_graphs_is_stored_and_learns():
    model = ga.create_model("pat_nano", graph=ga.Routed(16), num_classes=2)
    assert model.spec()["graph"] == [{"name": "routed", "exact": 16}]
    images, labels = torch.randn(4, 3, 24, 24), torch.tensor([0, 1, 0, 1])
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(8):
        losses.append(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
