"""What the shared suite leaves to the Triton back end: its blocks, its memory, its operators."""

import pytest
import torch
from cases import assert_agrees, ranked_apart, results, scattered, skip_unless_available

import graphattn as ga
from graphattn.graphs.graph import form_of
from graphattn.patterns import Pattern


@pytest.fixture(autouse=True)
def _available(device):
    skip_unless_available("triton", device)


def dot_case(graph, device, batch=1, heads=1, dim=16, dtype=torch.float32, variants=False):
    leaves = [torch.randn(batch, heads, graph.nodes, dim) for _ in range(3)]
    leaves += [
        torch.randn(heads, *shape[0 if variants else 1 :])
        for shape in form_of(graph).kernel_shapes()
    ]
    leaves = [x.to(dtype).float().to(device).requires_grad_() for x in leaves]

    def compute(backend, dtype=torch.float32):
        return ga.attention(*(x.to(dtype) for x in leaves[:3]), graph, leaves[3:], backend)

    return compute, leaves


def gat_case(nodes, device, batch=1, heads=1, dim=16, **options):
    builder = ga.TopK(0.3, calibrate=(nodes,), **options).to(device)
    q, k = ranked_apart(batch, heads, nodes, dim, device=device)
    v = torch.randn_like(q).bfloat16().float().requires_grad_()
    s, t = (torch.randn(batch, heads, nodes, device=device, requires_grad=True) for _ in range(2))

    def compute(backend, dtype=torch.float32):
        graph = builder(q.to(dtype), k.to(dtype))
        return ga.softmax_sum(graph, v.to(dtype), additive=(s, t), backend=backend)

    return compute, [q, k, v, s, t, *builder.parameters()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("path", ["pattern", "full", "topk"])
def test_narrow_dtypes_are_within_a_few_roundings(device, path, dtype):
    if path == "topk":
        compute, leaves = gat_case(45, device)
    else:
        graph = ga.Graph.full(70) if path == "full" else ga.Graph.from_pattern("octagon", (5, 9))
        compute, leaves = dot_case(graph, device, dtype=dtype)
    actual = results(lambda backend: compute(backend, dtype), leaves, "triton")
    assert actual[0].dtype == dtype
    for got, wanted in zip(actual, results(compute, leaves, "reference"), strict=True):
        assert (got - wanted).norm() <= 3 * torch.finfo(dtype).eps * wanted.norm()


def test_a_head_of_several_chunks(device):
    assert_agrees(*dot_case(ga.Graph.full(40), device, dim=150), "triton")
    assert_agrees(*gat_case(20, device, dim=150), "triton", tolerance=1e-4)


def test_a_batch_that_ends_inside_a_run_of_samples(device):
    assert_agrees(*dot_case(ga.Graph.from_pattern("window(2)", (2, 2)), device, batch=11), "triton")


def test_a_bias_for_each_slide_of_a_kernel(device):
    graph = ga.Graph.from_pattern(Pattern.from_ascii("s s U s", ndim=1, border="slide"), 6)
    assert form_of(graph).kernel_shapes()[0].variants > 1
    assert_agrees(*dot_case(graph, device, heads=2, variants=True), "triton")


def test_a_huge_bias_on_a_whole_row_keeps_its_gradient(device):
    compute, leaves = dot_case(ga.Graph.full(5), device)
    with torch.no_grad():
        leaves[3][:, 1] = torch.finfo(torch.float32).min
    assert_agrees(compute, leaves, "triton")


def test_more_planes_than_the_scratch_holds(device, monkeypatch):
    from graphattn.backends.triton import topk

    monkeypatch.setattr(topk, "SCRATCH_PAIRS", 4 * 32 * 32)
    assert_agrees(*gat_case(9, device, batch=2, heads=3), "triton", tolerance=1e-4)


def test_topk_keeps_no_floats_for_the_pairs_of_a_sample(device):
    compute, _ = gat_case(40, device, heads=2, dim=4)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        compute("triton")
    floats = [x for x in kept if x.is_floating_point()]
    assert [x.shape for x in floats if x.numel() >= 40 * 40] == [(40, 40)] * 2  # the calibration


def test_the_backward_pass_takes_the_choice_that_forward_made(device):
    q, k = torch.ones(2, 1, 1, 6, 1, device=device)
    k *= torch.arange(6, device=device)[:, None]
    v, even = scattered(1, 1, 6, 1, device=device), torch.zeros(1, 1, 6, device=device)
    graph = ga.TopK(2, symmetrize="none", self_loops=False, weights="binary")(q, k)
    out = ga.softmax_sum(graph, v, additive=(even, even), backend="triton")
    k.data.neg_()  # unseen by autograd; ranking again would now pick nodes 0 and 1
    out.sum().backward()
    torch.testing.assert_close(v.grad.flatten(), v.new_tensor([0, 0, 0, 0, 3, 3]))


def test_a_nan_reaches_only_those_who_hear_it(device):
    graph = ga.Graph.from_pattern("octagon", (5, 9))
    q, k, v = torch.randn(3, 1, 1, 45, 8, device=device)
    q[..., 0, :] = k[..., 0, :] = v[..., 0, :] = torch.nan
    out = ga.attention(q, k, v, graph, backend="triton")
    assert torch.equal(out[0, 0].isnan().any(-1).cpu(), graph.to_dense()[:, 0] > 0)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(device, axis, tmp_path):
    """Each stride fits in 32 bits, and twice that stride does not."""
    sizes, strides, length = [1, 1, 2, 16], [32, 32, 16, 1], 2**31 + 256
    sizes[axis], strides[axis] = 3, 2**30 + 64
    if device.type == "cpu":  # a sparse file takes no memory
        memory = torch.from_file(str(tmp_path / "sparse"), True, length, dtype=torch.float16)
        (tmp_path / "sparse").unlink()
    elif torch.cuda.mem_get_info(device)[0] < 3 * length:
        pytest.skip("it needs 6 GiB of free GPU memory")
    else:
        memory = torch.empty(length, dtype=torch.float16, device=device)
    far = memory.as_strided(sizes, strides).copy_(torch.randn(sizes))
    near, graph = far.contiguous(), ga.Graph.full(sizes[2])
    out, expected = (ga.attention(x, x, x, graph, backend="triton") for x in (far, near))
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(
    ("graph", "op"), [("window(2)", "dot"), (ga.TopK(2, calibrate=(2, 3)), "gat")]
)
def test_compiles_without_a_graph_break(device, graph, op):
    layer = ga.GraphAttention(16, 1, graph, op, backend="triton").to(device)
    x = torch.randn(1, 2, 3, 16, device=device, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(*(results(f, leaves, x) for f in (compiled, layer)))


def test_the_operators_describe_themselves_truly(device):
    from graphattn.backends.triton import table as _  # noqa: F401 (it defines them)

    q, k, v = (scattered(1, 2, 5, 3, layout=layout, device=device) for layout in (1, 2, 3))
    bias, terms, table = (
        torch.rand(shape, device=device, requires_grad=True)
        for shape in ((2, 1, 5, 5), (1, 2, 2, 5), (5, 5))
    )
    utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
    for name, inputs in (
        ("triton_tiles", (q, k, v, [bias], None, "", [5], 0)),
        ("triton_topk", (q, k, v, terms, [table, table + 1], 2, "all", True, False)),
    ):
        forward, backward = (getattr(torch.ops.graphattn, name + end) for end in ("", "_backward"))
        torch.library.opcheck(forward, inputs, test_utils=utilities)
        with torch.no_grad():
            kept = forward(*inputs)
            torch.library.opcheck(
                backward, (v, kept, "q k v", *inputs), test_utils="test_faketensor"
            )


def test_it_refuses_when_determinism_is_demanded(device):
    x = torch.zeros(1, 1, 2, 16, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(ValueError, match="deterministic algorithms"):
            ga.attention(x, x, x, ga.Graph.full(2), backend="triton")
    finally:
        torch.use_deterministic_algorithms(False)


def test_float32_follows_torchs_tf32_setting():
    from graphattn.backends.triton.launch import plan_fields

    x, before = torch.zeros(1, 1, 2, 16), torch.get_float32_matmul_precision()
    try:
        for setting, precision in (("highest", "tf32x3"), ("high", "tf32")):
            torch.set_float32_matmul_precision(setting)
            assert plan_fields(x, x)[-1] == precision
    finally:
        torch.set_float32_matmul_precision(before)
