"""What the shared suite leaves to Triton's tile kernels: blocks, hubs, operators."""

import pytest
import torch
from cases import assert_agrees, results, scattered, skip_unless_available

import graphattn as ga
from graphattn.core.forms.tables import kernel_shapes
from graphattn.core.graphs.graph import form_of
from graphattn.patterns import Pattern


@pytest.fixture(autouse=True)
def _available(device):
    skip_unless_available("triton", device)


def dot_case(graph, device, batch=1, heads=1, dim=16, dtype=torch.float32, variants=False):
    leaves = [torch.randn(batch, heads, graph.nodes, dim) for _ in range(3)]
    shapes = kernel_shapes(form_of(graph).laid) if form_of(graph).kind == "tiles" else []
    leaves += [torch.randn(heads, *shape[0 if variants else 1 :]) for shape in shapes]
    leaves = [x.to(dtype).float().to(device).requires_grad_() for x in leaves]

    def compute(backend, dtype=torch.float32):
        return ga.attention(*(x.to(dtype) for x in leaves[:3]), graph, leaves[3:] or None, backend)

    return compute, leaves


def star(nodes):
    """Node 20 hears all and is heard by all, and each node hears the next."""
    node, hub = torch.arange(nodes), torch.full((nodes,), 20)
    ends = torch.cat([node, hub, node.roll(-1)]), torch.cat([hub, node, node])
    return ga.Graph.from_edge_index(torch.stack(ends), nodes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("path", ["pattern", "full", "edges"])
def test_narrow_dtypes_are_within_a_few_roundings(device, path, dtype):
    graph = {
        "pattern": ga.Graph.from_pattern("octagon", (3, 5)),
        "full": ga.Graph.full(70),
        "edges": star(30),
    }[path]
    compute, leaves = dot_case(graph, device, dtype=dtype)
    actual = results(lambda backend: compute(backend, dtype), leaves, "triton")
    assert actual[0].dtype == dtype
    for got, wanted in zip(actual, results(compute, leaves, "reference"), strict=True):
        assert (got - wanted).norm() <= 3 * torch.finfo(dtype).eps * wanted.norm()


def test_a_head_of_several_chunks(device):
    graph = ga.Graph.from_pattern("window(4)", (4, 12), global_tokens=1)
    assert_agrees(*dot_case(graph, device, dim=70), "triton")


def test_a_hub_is_shared_among_programs(device, monkeypatch):
    from graphattn.core.backends.triton import tiles

    graph, walks, sums = star(300), [], tiles._Pass.sums
    monkeypatch.setattr(
        tiles._Pass, "sums", lambda own, *a, **k: walks.append(own) or sums(own, *a, **k)
    )
    assert_agrees(*dot_case(graph, device), "triton")
    assert len(walks) == 3
    for own in walks:  # the hub's block has several pieces to join
        assert (own.walk.end - own.walk.begin).max() > 2 * own.run


def test_more_global_tokens_than_a_routed_tile_has_cells(device):
    q, k, v = (scattered(1, 1, 70 + 20, 16, device=device) for _ in range(3))
    graph = ga.Routed(4)(q, k, (4, 5))
    assert_agrees(lambda name: ga.attention(q, k, v, graph, backend=name), [q, k, v], "triton")


@pytest.mark.parametrize("op", ["dot", "gat", "gcn"])
def test_a_graph_without_edges(device, op):
    graph = ga.Graph.from_edge_index(torch.empty(2, 0, dtype=torch.long), 4, torch.empty(0))
    layer = ga.GraphAttention(16, 1, graph, op).to(device)
    x = torch.randn(1, 4, 16, device=device, requires_grad=True)

    def compute(backend):
        layer.backend = backend
        return layer(x)

    assert_agrees(compute, [x], "triton")


def test_a_bias_for_each_slide_of_a_kernel(device):
    graph = ga.Graph.from_pattern(Pattern.from_ascii("s s U s", ndim=1, border="slide"), 6)
    assert kernel_shapes(form_of(graph).laid)[0][0] > 1
    assert_agrees(*dot_case(graph, device, heads=2, variants=True), "triton")


def test_a_huge_bias_on_a_whole_row_keeps_its_gradient(device):
    compute, leaves = dot_case(ga.Graph.full(5), device)
    with torch.no_grad():
        leaves[3][:, 1] = torch.finfo(torch.float32).min
    assert_agrees(compute, leaves, "triton")


@pytest.mark.parametrize("pattern", ["octagon", "cross"])
def test_a_nan_reaches_only_those_who_hear_it(device, pattern):
    graph = ga.Graph.from_pattern(pattern, (5, 9))
    q, k, v = torch.randn(3, 1, 1, 45, 16, device=device)
    v[..., 0, :], v[..., 22, :], k[..., 44, :] = torch.nan, torch.inf, torch.nan
    out = ga.attention(q, k, v, graph, backend="triton")[0, 0].cpu()
    hears = graph.to_dense()[:, [0, 22, 44]].any(1)
    assert torch.equal(~out.isfinite().all(-1), hears)
    expected = ga.attention(q, k, v, graph, backend="reference")[0, 0].cpu()
    torch.testing.assert_close(out[~hears], expected[~hears], atol=2e-5, rtol=0)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "op"), [("window(2)", "dot"), (ga.Routed(2), "dot"), ("edges", "gat")]
)
def test_compiles_without_a_graph_break(device, graph, op):
    if graph == "edges":
        graph = ga.Graph.from_edge_index(torch.tensor([[0, 1, 4, 5], [1, 1, 2, 0]]), 6)
    layer = ga.GraphAttention(16, 1, graph, op, backend="triton").to(device)
    x = torch.randn(1, 2, 3, 16, device=device, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(*(results(f, leaves, x) for f in (compiled, layer)))


@pytest.mark.parametrize("use", ["dot", "additive", "sum", "scores"])
def test_the_operators_describe_themselves_truly(device, use, monkeypatch):
    from graphattn.core.backends.triton import tile_paths

    graph, given, kernel = ga.Graph.full(5), [], tile_paths.SOFTMAX
    q, k, v = (scattered(1, heads, 5, 16, layout=heads + 1, device=device) for heads in (2, 1, 1))
    edges = torch.rand(2, 25, device=device, requires_grad=True)
    for name in ("SOFTMAX", "LINEAR"):
        monkeypatch.setattr(tile_paths, name, lambda inputs, call: given.append(inputs) or call.v)
    {
        "dot": lambda: ga.attention(q, k, v, graph, edges.view(2, 5, 5), "triton"),
        "additive": lambda: ga.softmax_sum(
            graph, v, additive=(q[..., 0], k[..., 0]), edge_bias=edges, backend="triton"
        ),
        "sum": lambda: ga.weighted_sum(graph, v, weights=edges, backend="triton"),
        "scores": lambda: ga.edge_scores(graph, q, k, backend="triton"),
    }[use]()
    inputs, operators = kernel.arguments(*given), torch.ops.graphattn
    wanted = {"dot": "q k v on_pairs", "additive": "terms v on_pairs", "sum": "v on_pairs"}
    with torch.no_grad():
        torch.library.opcheck(operators.triton_tiles, tuple(inputs), test_utils="test_faketensor")
        kept = operators.triton_tiles(*inputs)
        arguments = (kept[0], kept, wanted.get(use, "q k"), *inputs)
        torch.library.opcheck(
            operators.triton_tiles_backward, arguments, test_utils="test_faketensor"
        )


def test_a_sum_and_scores_may_be_changed_in_place(device):
    graph, x = star(21), scattered(1, 1, 21, 16, device=device)

    def compute(backend):
        scores = ga.edge_scores(graph, x, x, backend=backend).add_(1)
        return ga.weighted_sum(graph, x, weights=scores, backend=backend).relu_()

    assert_agrees(compute, [x], "triton")


def test_results_repeat_and_deterministic_algorithms_take_them(device):
    compute, leaves = dot_case(ga.Graph.from_pattern("neighbourhood(3)", (3, 6)), device, batch=2)
    first = results(compute, leaves, "triton")
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(results(compute, leaves, "triton"), first, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_float32_follows_torchs_tf32_setting():
    from graphattn.core.backends.triton import launch

    before = torch.get_float32_matmul_precision()
    try:
        for setting, precision in (("highest", "tf32x3"), ("high", "tf32")):
            torch.set_float32_matmul_precision(setting)
            assert launch.precision(torch.float32) == precision
    finally:
        torch.set_float32_matmul_precision(before)
