"""The search for nearest neighbours, against a stable sort of all pairs."""

import math
import random

import pytest
import torch

import graphattn as ga
from graphattn.core.forms import search
from graphattn.core.forms.picking import picks
from graphattn.support.timing import peak_memory


def by_sorting(settings, updates, sensors, real):
    if settings.euclidean:
        scores = -(updates[:, None] - sensors).square().sum(-1)
    else:
        scores = updates @ sensors.T
    order = scores.masked_fill(~real, -math.inf).argsort(dim=-1, descending=True, stable=True)
    order = order[:, : int(real.sum())][:, :: settings.dilation]
    return [sorted(row) for row in order[:, : picks(settings.amount, int(real.sum()))].tolist()]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_it_picks_the_nearest_and_on_a_tie_the_lower_index(monkeypatch, seed, traced):
    rng = random.Random(seed)
    monkeypatch.setattr(search, "CACHED_PAIRS", 5000)
    monkeypatch.setattr(search, "BLOCK_PAIRS", 5000)
    monkeypatch.setattr(search, "is_eager", lambda _: not traced)
    settings = search.Search(rng.choice([1, 3, 9, 0.02]), rng.choice([1, 1, 2]), seed % 2 == 0)
    count, spread = rng.choice([7, 100, 1031, 3500]), rng.choice([2, 12, 500])
    updates, sensors = (torch.randint(-spread, spread, (3, n, 3)).float() for n in (23, count))
    real = torch.rand(3, count) < torch.tensor([[0.8], [0.002], [0.0]]) + (seed % 3 > 0)
    padded = torch.where(real[..., None], sensors, math.nan)
    found = settings.run(updates, padded, None if real.all() else real)
    for sample, rows in enumerate(found.tolist()):
        expected = by_sorting(settings, updates[sample], sensors[sample], real[sample])
        assert [sorted(node for node in row if node >= 0) for row in rows] == expected


def test_it_never_holds_all_pairs():
    nodes = 5000
    points, v = torch.rand(1, nodes, 3), torch.randn(1, 1, nodes, 4)
    peak = peak_memory(lambda: ga.weighted_sum(ga.Graph.from_points(points, 4), v), "cpu")
    assert peak < nodes**2


@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_searches_once_and_another_mask_searches_anew(monkeypatch, masked):
    searches, run = [], search.Search.run
    monkeypatch.setattr(search.Search, "run", lambda *args: searches.append(1) or run(*args))
    x, mask = torch.randn(2, 20, 8), torch.rand(2, 20) < 0.7
    ga.GraphAttention(8, 2, "knn", "gcn", backend="torch")(x, mask=mask if masked else None)
    assert len(searches) == 1
    graph = ga.Graph.from_points(x, 3)
    for real in (mask, ~mask):
        assert torch.equal(graph.masked(real).to_dense().sum(-1)[:, 0], 3.0 * real)
