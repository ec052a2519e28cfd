"""Rules that matter most on CUDA, as far as they show without it."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import graphattn as ga
from graphattn.core.forms import tables
from graphattn.core.graphs.graph import form_of

NARROW = torch.bfloat16


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("of_scores", "of_values"),
    [(torch.float32, NARROW), (torch.float32, torch.float32), (torch.float64, torch.float64)],
)
def test_autocast_follows_sdpa(device, backend, of_scores, of_values):
    graph = ga.Graph.from_pattern("octagon", (5, 9))
    q, k = torch.randn(2, 1, 2, 45, 16, dtype=of_scores, device=device, requires_grad=True)
    v = torch.randn(1, 2, 45, 16, dtype=of_values, device=device)

    def calls(q, k, v):
        return [
            ga.attention(q, k, v, graph, backend=backend),
            ga.softmax_sum(graph, v, dot=(q, k), backend=backend),
            ga.edge_scores(graph, q, k, backend=backend),
            ga.attention(q, k, v, ga.TopK(9)(q, k), backend="torch"),
        ]

    with torch.autocast(device.type, NARROW):
        dtype, found = F.scaled_dot_product_attention(q, k, v).dtype, calls(q, k, v)
    torch.testing.assert_close(found, calls(*(x.to(dtype) for x in (q, k, v))), rtol=0, atol=0)
    assert torch.autograd.grad(found[0].sum(), q)[0].dtype == of_scores


@pytest.mark.parametrize("capturing", [True, False])
def test_index_tables_outlive_their_cache_once_a_cuda_graph_holds_them(monkeypatch, capturing):
    laid = form_of(ga.Graph.from_pattern("cross", (3, 11 + capturing))).laid
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        table = weakref.ref(tables.groups(laid, torch.device("cpu"))[0].sensor)
    ga.empty_cache()
    gc.collect()
    assert (table() is not None) == capturing
