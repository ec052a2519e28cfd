"""What the shared suite leaves to Top-k's Triton kernels: their blocks, memory and GPU code."""

import pytest
import torch
from cases import assert_agrees, call_of, ranked_apart, results, scattered, skip_unless_available

import graphattn as ga
from graphattn.core.backends.call import Additive, Given

pytest.importorskip("triton", minversion="3.6")

RAW = {"symmetrize": "none", "self_loops": False}


@pytest.fixture
def device(device):
    skip_unless_available("triton", device)
    return device


def gat_case(nodes, device, batch=1, heads=1, dim=16, mask=None):
    builder = ga.TopK(0.3, calibrate=(nodes,)).to(device)
    q, k = ranked_apart(batch, heads, nodes, dim, device=device)
    v = torch.randn_like(q).bfloat16().float().requires_grad_()
    s, t = (torch.randn(batch, heads, nodes, device=device, requires_grad=True) for _ in range(2))

    def compute(backend, dtype=torch.float32):
        graph = builder(q.to(dtype), k.to(dtype))
        graph = graph if mask is None else graph.masked(mask)
        return ga.softmax_sum(graph, v.to(dtype), additive=(s, t), backend=backend)

    return compute, [q, k, v, s, t, *builder.parameters()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_dtypes_are_within_a_few_roundings(device, dtype):
    compute, leaves = gat_case(30, device)
    actual = results(lambda backend: compute(backend, dtype), leaves, "triton")
    assert actual[0].dtype == dtype
    for got, wanted in zip(actual, results(compute, leaves, "reference"), strict=True):
        assert (got - wanted).norm() <= 3 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("sizes", [{"nodes": 20, "dim": 150}, {"nodes": 70}])
def test_several_chunks_of_a_head_and_several_programs(device, sizes):
    assert_agrees(*gat_case(device=device, **sizes), "triton", tolerance=1e-4)


def test_the_blocks_that_a_gpu_takes(device, monkeypatch):
    from graphattn.core.backends.triton import topk

    monkeypatch.setattr(topk, "ON_A_GPU", True)
    assert_agrees(*gat_case(33, device), "triton", tolerance=1e-4)


@pytest.mark.parametrize(("updates", "sensors"), [(70, 9), (9, 70)])
def test_two_node_sets_of_which_one_has_more_blocks(device, updates, sensors):
    q, k = (ranked_apart(1, 1, nodes, 16, device=device)[0] for nodes in (updates, sensors))
    v = torch.randn_like(k, requires_grad=True)

    def compute(backend):
        graph = ga.TopK(0.4, **RAW)(q, k, (updates,), (sensors,))
        out = ga.weighted_sum(graph, v, backend=backend)
        return out.add_(ga.attention(q, k, v, graph, None, backend))

    assert_agrees(compute, [q, k, v], "triton", tolerance=1e-4)


def test_more_planes_than_the_scratch_holds_and_a_sample_of_padding(device, monkeypatch):
    from graphattn.core.backends.triton import topk

    monkeypatch.setattr(topk, "SCRATCH_PAIRS", 4 * 32 * 32)
    mask = torch.arange(12, device=device) < torch.tensor([[0], [12], [6]], device=device)
    assert_agrees(*gat_case(12, device, batch=3, heads=2, mask=mask), "triton", tolerance=1e-4)


def test_ties_and_outliers_across_a_long_row(device):
    scores = torch.randint(3, (300,)).float()
    scores[7], scores[280] = -3e38, 3e38
    k, v = scores.view(1, 1, -1, 1).to(device), scattered(1, 1, 300, 16, device=device)
    graph = ga.TopK(170, weights="binary", **RAW)(k.new_ones(1, 1, 2, 1), k, (2,), (300,))
    expected = v[0, 0, scores.argsort(descending=True, stable=True)[:170]].sum(0)
    out = ga.weighted_sum(graph, v, backend="triton")
    torch.testing.assert_close(out[0, 0], expected.expand(2, -1), atol=1e-4, rtol=1e-4)


def test_it_keeps_no_floats_for_the_pairs_of_a_sample(device):
    compute, _ = gat_case(30, device, heads=2, dim=4)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        compute("triton")
    floats = [x for x in kept if x.is_floating_point()]
    assert [x.shape for x in floats if x.numel() >= 30 * 30] == [(30, 30)] * 2  # the calibration


def test_the_backward_pass_takes_the_choice_that_forward_made(device):
    q, k = torch.ones(2, 1, 1, 6, 1, device=device)
    k *= torch.arange(6, device=device)[:, None]
    v, even = scattered(1, 1, 6, 1, device=device), torch.zeros(1, 1, 6, device=device)
    graph = ga.TopK(2, weights="binary", **RAW)(q, k)
    out = ga.softmax_sum(graph, v, additive=(even, even), backend="triton")
    k.data.neg_()  # unseen by autograd; ranking again would now pick nodes 0 and 1
    out.sum().backward()
    torch.testing.assert_close(v.grad.flatten(), v.new_tensor([0, 0, 0, 0, 3, 3]))


def test_under_auto_a_binary_graph_has_degrees_with_no_gradient(device):
    from graphattn.core.backends.triton.topk_paths import PATHS

    q, k = ranked_apart(1, 1, 6, 16, device=device)
    call = call_of(ga.TopK(2, weights="binary")(q, k), q[..., :0].detach(), Given())
    call = call._replace(primitive="degrees")
    assert not PATHS["ranked"].run(call).requires_grad


@pytest.mark.slow
def test_compiles_without_a_graph_break(device):
    graph = ga.TopK(2, calibrate=(2, 3))
    layer = ga.GraphAttention(16, 1, graph, "gcn", backend="triton").to(device)
    x = torch.randn(1, 2, 3, 16, device=device, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(*(results(f, leaves, x) for f in (compiled, layer)))


def test_the_operator_describes_itself_truly(device, monkeypatch):
    from graphattn.core.backends.triton import check, topk_paths

    given, kernel = [], topk_paths.SOFTMAX
    monkeypatch.setattr(topk_paths, "SOFTMAX", lambda inputs, call: given.append(inputs) or call.v)
    monkeypatch.setattr(check, "problem", lambda *args: None)
    gat_case(5, device, heads=2)[0]("triton")
    forward, backward = torch.ops.graphattn.triton_topk, torch.ops.graphattn.triton_topk_backward
    utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
    arguments = kernel.arguments(given[0])
    torch.library.opcheck(forward, tuple(arguments), test_utils=utilities)
    with torch.no_grad():
        kept, wanted = forward(*arguments), "v terms ranking_q ranking_k calibration"
        torch.library.opcheck(
            backward, (kept[0], kept, wanted, *arguments), test_utils="test_faketensor"
        )


def test_one_first_use_check_serves_every_length_and_option():
    from graphattn.core.backends.triton.cases import TopKCase

    def fields(nodes, **options):
        x = torch.zeros(1, 1, nodes, 16)
        call = call_of(ga.TopK(3, **options)(x, x), x, Additive(x[..., 0], x[..., 0]))
        return TopKCase.fields_like(call)

    assert fields(5) == fields(999, weights="binary", **RAW)


@pytest.mark.parametrize("op", ["dot", "gcn"])
def test_within_a_pattern_it_checks_the_kernels_that_it_runs(op, monkeypatch):
    from graphattn.core.backends.triton import cases, check

    checked, run, noted = set(), set(), cases.TileCase.fields_like
    skip_unless_available("triton")
    for key, path in check.PATHS.items():
        spy = path._replace(
            run=lambda call, path=path: run.add(noted(call)) or path.run(call),
            refusal=lambda call: checked.add(noted(call)),
        )
        monkeypatch.setitem(check.PATHS, key, spy)
    layer = ga.GraphAttention(16, 1, ga.TopK(2, within="cross(1)"), op, backend="triton")
    with torch.no_grad():
        layer(torch.randn(1, 2, 2, 16))
    assert len(run) == 2
    assert run == checked
