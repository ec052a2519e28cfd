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
from graphattn.core.graphs.builders.routed import exact_count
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
    form, rows = form_of(graph), {}
    groups = [[j for j in own if j >= 0 and real[0, j]] for own in form.members[0, 0].tolist()]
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
        picked = votes.argsort(descending=True)[: form.picks].tolist()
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
    asked = Question(q, k, mask, mask, tiles_of(grid, leaders, q.device)[0], leaders, size, 3)
    (members, ranking), (expected, expected_ranking) = numba.route(asked), routing.choose(asked)
    assert torch.equal(members.sort().values, expected.sort().values)
    assert (ranking.sort().values == torch.arange(members.shape[2])).all()
    assert torch.equal(ranking[..., :3].sort().values, expected_ranking[..., :3].sort().values)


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


def test_the_default_grows_and_covers_small_grids():
    counts = [exact_count(None, side**2) for side in (16, 32, 37, 74, 148)]
    assert counts[:2] == [256, 1024]
    assert 512 <= counts[2] <= counts[3] < counts[4] < 1200
    assert exact_count(0.25, 400) == 100
    q, k, _ = features((5, 9), 1)
    assert torch.equal(ga.Routed()(q, k, (5, 9)).to_dense(), torch.ones(46, 46))
    with pytest.raises(ValueError, match=r"exact must be a count.*got 1\.5"):
        ga.Routed(1.5)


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
