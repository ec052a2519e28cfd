import pytest
import torch
import torch.nn.functional as F

import graphattn as ga
from graphattn.core.tensors.resampling import resample_pairs

RAW = {"symmetrize": "none", "self_loops": False}


def best(scores, count, step=1):
    order = scores.argsort(dim=-1, descending=True, stable=True)[..., : count * step : step]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order, True)


@pytest.mark.parametrize(("k", "count"), [(1, 1), (7, 7), (0.3, 6), (0.01, 1), (1.0, 20), (50, 20)])
def test_topk_picks_as_a_stable_sort(k, count):
    q, keys = torch.randint(-2, 3, (2, 2, 3, 20, 4)).float()
    assert torch.equal(ga.TopK(k, **RAW)(q, keys).to_dense() > 0, best(q @ keys.mT, count))


def test_topk_within_a_pattern():
    q, k = torch.randn(2, 2, 3, 45, 4)
    allowed = ga.Graph.from_pattern("octagon", (5, 9)).to_dense() > 0
    picked = ga.TopK(3, within="octagon", **RAW)(q, k, (5, 9)).to_dense() > 0
    assert torch.equal(picked, best((q @ k.mT).masked_fill(~allowed, -torch.inf), 3))
    halves = ga.TopK(0.5, within="octagon", **RAW)(q, k, (5, 9)).to_dense() > 0
    assert torch.equal(halves.sum(-1)[0, 0], (allowed.sum(-1) / 2).round().long())
    assert not ga.TopK(3, within="octagon")(q, k, (5, 9)).to_dense()[..., ~allowed].any()


def test_topk_passes_over_padding():
    q, k = torch.randn(2, 1, 2, 9, 4)
    padded = ga.TopK(0.5)(q, k).masked(torch.arange(9)[None] < 6).to_dense()
    short = ga.TopK(0.5)(q[:, :, :6], k[:, :, :6]).to_dense()
    torch.testing.assert_close(padded, F.pad(short, (0, 3, 0, 3)))


def test_topk_keeps_global_tokens_global():
    q, k = torch.randn(2, 1, 2, 13, 4)
    dense = ga.TopK(2, calibrate=(3, 4), **RAW)(q, k, (3, 4)).to_dense() > 0
    assert dense[:, :, 0].all()
    assert dense[..., 0].all()
    assert torch.equal(dense[:, :, 1:, 1:], best((q @ k.mT)[:, :, 1:, 1:], 2))


@pytest.mark.parametrize("dilation", [1, 3])
def test_knn_is_by_distance_between_normalised_features(dilation):
    x = torch.randn(2, 3, 20, 4)
    features = F.normalize(x.transpose(1, 2).flatten(2), dim=-1)
    expected = best(-torch.cdist(features, features), 5, dilation)[:, None]
    assert torch.equal(ga.KNN(5, dilation=dilation)(x, x).to_dense() > 0, expected)


def test_a_pair_table_is_resampled_bilinearly_along_both_grids():
    table = torch.randn(6, 6)
    once = F.interpolate(table.view(1, 6, 2, 3), (3, 5), mode="bilinear").view(6, 15)
    twice = F.interpolate(once.T.reshape(1, 15, 2, 3), (3, 5), mode="bilinear").view(15, 15).T
    torch.testing.assert_close(resample_pairs(table, (2, 3), (3, 5)), twice)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ga.TopK(0), "got 0"),
        (lambda: ga.TopK(1.5), "got 1.5"),
        (lambda: ga.TopK(True), "got True"),
        (lambda: ga.TopK(2, symmetrize="both"), "'both'; choose from none, upper"),
        (lambda: ga.TopK(2, weights="soft"), "'soft'"),
        (lambda: ga.TopK(2, calibrate=(1000, 1000)), "limited to"),
        (lambda: ga.TopK(2)(*torch.randn(2, 1, 1, 20_000, 1)), "limited to 16,384, got 20,000"),
        (lambda: ga.TopK(2)(*torch.randn(2, 1, 1, 5, 4), (2, 3)), "5 tokens but the 2×3 grid"),
        (lambda: ga.TopK(2)(torch.randn(1, 1, 5, 4), torch.randn(1, 1, 5, 3)), "must agree"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
