"""A routed graph's choice by the Triton kernels."""

from unittest import mock

import pytest
import torch
from cases import skip_unless_available

import graphattn as ga
from graphattn.core.backends import numba, triton
from graphattn.core.backends.routed import Question
from graphattn.core.backends.torch import routing
from graphattn.core.forms.routed import tiles_of


@pytest.mark.parametrize(
    ("planes", "grid", "leaders", "size", "padded"),
    [((2, 1), (5, 9), 2, 7, True), ((1, 1), (19, 30), 0, 200, False), ((1, 1), (67,), 0, 2, False)],
)
def test_it_is_the_choice_of_torch(device, planes, grid, leaders, size, padded):
    skip_unless_available("triton", device)
    nodes = leaders + torch.Size(grid).numel()
    q, k = torch.randn(2, *planes, nodes, 20).to(device)
    k[0, 0, 5, 3], mask = torch.nan, None
    if padded:
        mask = (torch.rand(planes[0], nodes) < 0.6).to(device)
        q, k = (x.masked_fill(~mask[:, None, :, None], torch.nan) for x in (q, k))
    asked = Question(q, k, mask, mask, tiles_of(grid, leaders, device)[0], leaders, size)
    (members, ranking), (expected, expected_ranking) = triton.route(asked), routing.choose(asked)
    assert torch.equal(members.sort().values, expected.sort().values)
    assert torch.equal(ranking.sort().values, expected_ranking.sort().values)
    assert torch.equal(ranking[..., :2], expected_ranking[..., :2])


def test_it_passes_its_first_use_check(device):
    skip_unless_available("triton", device)
    from graphattn.core.backends.triton import check, routing_cases

    assert check.problem_of(routing_cases.RoutingCase, device, torch.float32, 20) is None


@pytest.mark.parametrize("compiling", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_on_a_gpu_chooses_by_the_kernels(device, compiling, monkeypatch, recent_compiler):
    skip_unless_available("triton", device)
    from graphattn.core.backends.triton import routing as fused_routing

    layer = ga.GraphAttention(16, 1, ga.Routed(6), backend="torch").to(device)
    x = torch.randn(1, 5, 7, 16, device=device)
    expected = layer(x)
    if device.type == "cpu":
        monkeypatch.setattr(numba, "refusal_for", lambda q: "this stands for a GPU")
        monkeypatch.setattr(triton, "routes", lambda asked: True)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiling else layer
    with mock.patch.object(fused_routing, "launch", wraps=fused_routing.launch) as launch:
        torch.testing.assert_close(run(x), expected)
    assert launch.called
