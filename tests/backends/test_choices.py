import torch

import graphattn as ga
from graphattn.core.backends import paths


def test_a_user_can_ask_which_path_and_why_not_a_faster_one():
    x, graph = torch.zeros(1, 1, 6, 4).double(), ga.Graph.from_pattern("cross", (2, 3))
    with ga.record_paths() as taken:
        ga.attention(x, x, x, graph)
        ga.weighted_sum(graph, x, backend="reference")
    ga.weighted_sum(graph, x)
    assert [choice[:2] for choice in taken] == [
        ("torch", "tiles/softmax_sum/dot"),
        ("reference", "tiles/weighted_sum/own"),
    ]
    assert "not numba: it" in str(taken[0])
    assert taken[1].passed_over == {}


def test_auto_says_once_that_a_large_call_is_slow(monkeypatch, caplog):
    monkeypatch.setattr(paths, "LARGE", 24)
    x = torch.zeros(1, 1, 6, 4).double()
    for v in (x[..., :3], x, x):
        ga.softmax_sum(ga.Graph.full(6), v, scores=x.new_zeros(1, 36))
        ga.attention(x, x, x, ga.Graph.full(6))  # torch's own fused attention is not slow
    (record,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert "slow path: tiles/softmax_sum/given on torch; not numba" in record.message
