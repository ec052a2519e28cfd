"""The CPU kernels beside threads, forks, the compiler, other vector widths and a bad cache."""

import ctypes
import dataclasses
import math
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import assert_agrees, random_pattern, results, skip_unless_available
from torch.utils._pytree import tree_any_only, tree_map_only

import graphattn as ga
from graphattn.core.backends.kernel import Kernel
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.tables import Group, kernel_shapes
from graphattn.core.forms.tiles import Tiles
from graphattn.core.graphs import scope
from graphattn.core.graphs.graph import form_of
from graphattn.core.operators import OPERATORS


@pytest.fixture(autouse=True)
def _available():
    skip_unless_available("numba")


@pytest.fixture(params=["pattern", "topk"])
def layer(request):
    if request.param == "pattern":
        return ga.GraphAttention(48, 3, "octagon", backend="numba")
    return ga.GraphAttention(48, 3, ga.TopK(0.3, calibrate=(7, 11)), "gat", backend="numba")


def step(layer, x):
    return results(lambda _: layer(x), [x.requires_grad_(), *layer.parameters()], None)


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("graph", ["octagon", ga.TopK(0.3)], ids=["pattern", "topk"])
def test_auto_fuses_every_operator(graph, op):
    layer = ga.GraphAttention(16, 2, graph, op, dropout=0.1 * (op in ("dot", "gat")))
    with ga.record_paths() as taken:
        layer(torch.randn(2, 5, 9, 16), mask=torch.rand(2, 5, 9) < 0.8)
    assert {choice.backend for choice in taken} == {"numba"}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("batch", [1, 3])
def test_any_thread_count_is_right_repeats_and_is_left_alone(layer, threads, count, batch):
    threads(count)
    x = torch.randn(batch, 7, 11, 48)

    def compute(backend):
        layer.backend = backend
        return layer(x)

    first = assert_agrees(compute, [x.requires_grad_(), *layer.parameters()], "numba", 1e-4)
    layer.backend = "numba"
    assert all(torch.equal(a, b) for a, b in zip(first, step(layer, x), strict=True))
    assert torch.get_num_threads() == count


@pytest.mark.parametrize("seed", range(40))
def test_tasks_that_share_a_sample(threads, seed):
    threads(2 + seed % 6)
    pattern, grid = random_pattern(seed) if seed % 4 else ("cross", (9, 11))
    graph = ga.Graph.from_pattern(pattern, grid, global_tokens=seed % 3 // 2)
    shape = (1 + seed % 5 // 3, 1 + seed % 3, graph.nodes, 20)
    q, k, v = (torch.randn(shape, requires_grad=True) for _ in range(3))
    assert_agrees(lambda backend: ga.attention(q, k, v, graph, backend=backend), [q, k, v], "numba")


@pytest.mark.parametrize("seed", range(12))
def test_values_on_the_edges_of_any_pattern(threads, seed):
    threads(1 + seed % 3)
    pattern, grid = random_pattern(seed) if seed % 4 else ("shifted_window(3)", (6, 9))
    graph = ga.Graph.from_pattern(pattern, grid, global_tokens=seed % 2)
    q, k, v = (torch.randn(2, 2, graph.nodes, 12, requires_grad=True) for _ in range(3))

    def compute(backend):
        scores = ga.edge_scores(graph, q, k, backend=backend)
        ramp = torch.linspace(-1, 1, scores.shape[2])  # so that the edges' order shows
        return ga.weighted_sum(graph, v, weights=scores * ramp, backend=backend)

    assert_agrees(compute, [q, k, v], "numba", 1e-4)


@pytest.mark.parametrize(("cells", "picks"), [(1, 7), (11, 30), (70, 205)])
@pytest.mark.parametrize(("planes", "count"), [((2, 3), 4), ((1, 3), 2), ((2, 1), 5)])
def test_tiles_chosen_for_each_sample_and_head(threads, cells, picks, planes, count):
    threads(count)
    updates, sensors, tiles = 150, 230, -(-149 // cells)
    update = torch.full((tiles * cells,), -1)
    update[:149] = 1 + torch.randperm(149)
    sensor = torch.rand(*planes, tiles, sensors).argsort(-1)[..., :picks]
    sensor = sensor.masked_fill(torch.rand(sensor.shape) < 0.1, -1)
    groups = (
        Group(update.view(tiles, cells), sensor),
        Group(torch.tensor([[0]]), torch.arange(sensors)[None, None, None]),
    )
    slots = torch.cat([torch.tensor([tiles * cells]), update[:149].argsort()])
    form = Blocks(updates=updates, sensors=sensors, source=Tiles(groups, slots))
    bias = torch.randn(2, 3, sensors)
    q = torch.randn(2, 3, updates, 40, requires_grad=True)
    k, v = (torch.randn(2, 3, sensors, 40, requires_grad=True) for _ in range(2))

    def compute(backend):
        if backend == "numba":
            graph = ga.Graph(dataclasses.replace(form, source=Tiles(groups, slots, bias)))
            return ga.attention(q, k, v, graph, scale=0.2, backend=backend)
        logits = 0.2 * q @ k.mT + bias[:, :, None]
        return logits.masked_fill(~form.matrices(q.device).exists, -torch.inf).softmax(-1) @ v

    assert_agrees(compute, [q, k, v], "numba", 1e-4)


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
def test_topk_on_several_blocks_with_ties_padding_and_global_tokens(threads, op):
    threads(2)
    builder, operator = ga.TopK(0.2, calibrate=(9, 15)), OPERATORS.create(op, 3, 9)
    q, k = (torch.randint(-2, 3, (2, 3, 137, 4)).float() for _ in range(2))
    v, mask = torch.randn(2, 3, 137, 9, requires_grad=True), torch.rand(2, 137) < 0.8

    def compute(backend):
        graph = builder(q, k, (9, 15)).masked(mask)
        return scope.within(scope.Scope(backend, 0.0), lambda: operator(graph, q, k, v))

    assert_agrees(compute, [v, *([] if op == "dot" else builder.parameters())], "numba", 1e-4)


def test_a_nan_that_no_node_picks_goes_nowhere():
    q, k, v = torch.rand(3, 1, 2, 70, 8)
    k[:, :, 5], v[:, :, 5] = -1, torch.nan
    graph = ga.TopK(9, symmetrize="none", self_loops=False)(q.requires_grad_(), k)
    out = ga.weighted_sum(graph, v.requires_grad_(), backend="numba")
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, v))))


def test_two_threads_at_once(layer, threads):
    threads(2)
    inputs = [torch.randn(3, 7, 11, 48) for _ in range(12)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda x: step(layer, x), inputs))
    for x, outcome in zip(inputs, together, strict=True):
        torch.testing.assert_close(outcome, step(layer, x))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers(layer, threads):
    threads(2)
    inputs = torch.randn(4, 7, 11, 48)
    expected = layer(inputs).detach()
    loader = torch.utils.data.DataLoader(
        inputs,
        batch_size=2,
        num_workers=1,
        collate_fn=lambda batch: layer(torch.stack(batch)).detach(),
        multiprocessing_context="fork",
        timeout=600,
    )
    torch.testing.assert_close(torch.cat(list(loader)), expected)


@pytest.mark.slow
def test_compiles_without_a_graph_break(layer):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for shape in ((2, 7, 11, 48), (3, 5, 9, 48)):
        x = torch.randn(shape)
        torch.testing.assert_close(step(compiled, x), step(layer, x))


def test_the_operators_describe_themselves_truly(monkeypatch):
    seen, run = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *args: seen.append(args[:2]) or run(*args))
    q, k, v = (torch.randn(5, 6, heads, 2).permute(3, 2, 1, 0) for heads in (4, 2, 2))
    bias, on_edges = torch.randn(4, 6, 6), torch.randn(4, 36)
    q, k, v, bias, on_edges = (x.requires_grad_() for x in (q, k, v, bias, on_edges))
    full, ranked = ga.Graph.full(6), ga.TopK(2, calibrate=(6,))(q, q, (6,))
    ga.attention(q, k, v, full, bias, edge_bias=on_edges, dropout=0.5)
    ga.edge_scores(full, q, k)
    ga.softmax_sum(ranked, v, additive=(q[..., 0], k[..., 0]))
    ranked.degrees()
    listed = ga.Graph.from_dense(torch.ones(6, 6, dtype=torch.bool))
    ga.attention(q, k, v, listed, edge_bias=on_edges, dropout=0.5)
    within = ga.TopK(2, within="causal")(q, q, (6,))
    ga.softmax_sum(within, v, additive=(q[..., 0], k[..., 0]))  # scores, picks and a sum
    assert len(seen) == 8
    checks = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
    for kernel, inputs in seen:
        inputs = tree_map_only(torch.Tensor, as_leaf, tuple(kernel.arguments(inputs)))
        forward = getattr(torch.ops.graphattn, kernel.name)
        assert set(torch.library.opcheck(forward, inputs, **checks).values()) == {"SUCCESS"}
        wanted = [
            name
            for name, value in zip(kernel.fields, inputs, strict=True)
            if tree_any_only(torch.Tensor, lambda x: x.requires_grad, value)
        ]
        inputs = tree_map_only(torch.Tensor, torch.detach, inputs)
        out, *kept = forward(*inputs)
        backward = getattr(torch.ops.graphattn, f"{kernel.name}_backward")
        outcome = torch.library.opcheck(backward, (out, kept, " ".join(wanted), *inputs), **checks)
        assert set(outcome.values()) == {"SUCCESS"}


def as_leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)


def test_a_second_derivative_raises(layer):
    x = torch.randn(1, 7, 11, 48, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


def test_auto_gives_true_forward_derivatives(layer):
    x, direction = torch.randn(2, 1, 7, 11, 48)
    tangents = []
    for layer.backend in ("auto", "reference"):
        tangents.append(torch.func.jvp(layer, (x,), (direction,))[1])
    torch.testing.assert_close(*tangents)


def test_full_attention_has_forward_derivatives_too():
    test_auto_gives_true_forward_derivatives(ga.GraphAttention(48, 3, "full"))


def test_a_flop_counter_sees_the_attention(layer):
    from torch.utils.flop_counter import FlopCounterMode

    layer.requires_grad_(False)  # torch 2.4's counter fails on a view of a parameter
    counts = []
    for layer.backend in ("auto", "torch"):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            layer(torch.randn(1, 7, 11, 48))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_bias_is_read_in_place_with_any_strides(per_sample):
    graph, shape = ga.Graph.from_pattern("window(5)", (5, 9)), (3, 25, 25)
    if per_sample:
        graph, shape = ga.Graph.from_dense(torch.rand(2, 45, 45) < 0.5), (2, 3, 45, 45)
    x, table = (torch.randn(own, requires_grad=True) for own in ((2, 3, 45, 16), shape))
    views = [
        lambda: table,
        lambda: table.mT,
        lambda: table[..., :1, :].expand(shape),
        lambda: table[..., :1].expand(shape),
        lambda: table[:1].expand(shape),
        lambda: torch.cat([table, table * math.nan], -1)[..., : shape[-1]],
    ]
    for view in views:

        def compute(backend, view=view):
            return ga.attention(x, x, x, graph, view(), backend)

        assert_agrees(compute, [x] if view is views[-1] else [x, table], "numba")


@pytest.mark.parametrize(("slow", "expected"), [(False, "torch"), (True, "numba")])
def test_auto_leaves_large_full_attention_to_sdpa_unless_mkl_is_slow(monkeypatch, slow, expected):
    monkeypatch.setattr("graphattn.core.backends.numba.block_paths.MKL_IS_SLOW", slow)
    for nodes, backend in ((1024, "numba"), (1025, expected)):
        x = torch.randn(1, 1, nodes, 8)
        with ga.record_paths() as taken:
            ga.attention(x, x, x, ga.Graph.full(nodes))
        assert taken[0].backend == backend


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("queries", "keys"), [(257, 40), (300, 700)])
def test_threads_share_one_head_of_full_attention(threads, count, queries, keys):
    threads(count)
    q, k, v = (torch.randn(2, 1, n, 20, requires_grad=True) for n in (queries, keys, keys))
    graph = ga.Graph.full((keys, queries))
    real = [torch.rand(2, n) < torch.tensor([[0.7], [0.0]]) for n in (queries, keys)]
    for own in (graph, graph.masked(*real), graph.masked(None, real[1])):

        def compute(backend, own=own):
            torch.manual_seed(0)
            heard = ga.attention(q, k, v, own, backend=backend, dropout=0.2)
            return heard + ga.weighted_sum(own, v, backend=backend) / keys

        assert_agrees(compute, [q, k, v], "numba")


def fenced(*shape, at_end):
    """A random tensor that touches a page whose reading or writing kills the process."""
    values, page = torch.randn(shape), mmap.PAGESIZE
    size = values.numel() * 4
    inner = -(-size // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), page, 0) == 0
    offset = page + (inner - size if at_end else 0)
    tensor = torch.frombuffer(memory, dtype=torch.float32, count=values.numel(), offset=offset)
    return tensor.view(shape).copy_(values).requires_grad_()


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("grid", "dim"), [((5, 9), 16), ((4, 4), 32), ((3, 7), 27), ((1, 3), 5)])
def test_reads_nothing_outside_its_arrays(grid, dim, at_end):
    nodes = grid[0] * grid[1]
    q, k, v, d_out = (fenced(2, 2, nodes, dim, at_end=at_end) for _ in range(4))
    outputs = []
    for name in ("octagon", "cross", "neighbourhood(3)", "window(3)"):
        graph = ga.Graph.from_pattern(name, grid)
        bias = fenced(2, *kernel_shapes(form_of(graph).laid)[0][1:], at_end=at_end)
        outputs.append(ga.attention(q, k, v, graph, bias, "numba"))
    masks = ga.Graph.from_dense(torch.rand(2, nodes, nodes) < 0.7)
    outputs.append(ga.attention(q, k, v, masks, fenced(2, 2, nodes, nodes, at_end=at_end), "numba"))
    builder = ga.TopK(2, calibrate=grid)
    for table in builder.parameters():
        table.data = fenced(nodes, nodes, at_end=at_end).data
    terms = (v[..., 0], v[..., 1])
    outputs.append(ga.softmax_sum(builder(q, k, grid), v, additive=terms, backend="numba"))
    listed = ga.Graph.from_dense(torch.rand(nodes, nodes) < 0.3)
    for graph in (listed, ga.TopK(2, within="cross")(q, k, grid)):
        outputs.append(ga.attention(q, k, v, graph, backend="numba"))
    for out in outputs:
        assert all(g.isfinite().all() for g in torch.autograd.grad(out, (q, k, v), d_out))


@pytest.mark.parametrize("width", [4, 8, 16])
@pytest.mark.slow
def test_other_vector_widths(width):
    from graphattn.core.backends.numba.simd import WIDTH

    if width == WIDTH:
        pytest.skip("the rest of the suite runs at this width")
    suite = Path(__file__).with_name("test_contract.py")
    arguments = ["-q", "-p", "no:cacheprovider", str(suite), "-k", "numba"]
    code = f"import pytest, sys; sys.exit(pytest.main({arguments!r}))"
    assert " passed" in python(code, GRAPHATTN_VECTOR_WIDTH=str(width)).stdout


SMALL_KERNEL = """
from numba import types
from graphattn.core.backends.numba.compiling import c_function

def double(numbers):
    numbers[0] *= 2

import ctypes
value = ctypes.c_int64(21)
c_function(double, types.CPointer(types.int64)).ctypes(ctypes.byref(value))
print(value.value)
"""


@pytest.mark.slow
def test_a_cache_that_is_fresh_damaged_or_out_of_reach(tmp_path):
    script, cache = tmp_path / "kernel.py", tmp_path / "cache"
    script.write_text(SMALL_KERNEL)

    def compiles(**environment):
        code = f"import runpy; runpy.run_path({str(script)!r})"
        done = python(code, **{"NUMBA_CACHE_DIR": str(cache)} | environment)
        assert done.stdout == "42\n"
        return "compiling" in done.stderr

    assert compiles()
    assert not compiles()
    (data,) = cache.rglob("*.nbc")
    damaged = bytearray(data.read_bytes())
    damaged[len(damaged) // 2] ^= 0xFF
    data.write_bytes(damaged)
    assert compiles()
    next(cache.rglob("*.nbi")).write_bytes(b"")
    assert compiles()
    assert not compiles()
    # Files stand where each cache folder would go, which stops even root from writing.
    (tmp_path / "__pycache__").touch()
    nowhere = str(script / "cache")
    assert compiles(NUMBA_CACHE_DIR=nowhere, XDG_CACHE_HOME=nowhere, HOME=nowhere)


@pytest.mark.slow
def test_the_first_call_keeps_torchs_threads_and_the_work_queue_takes_turns():
    python(
        """
import torch, graphattn as ga
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(3)
x, graph = torch.randn(4, 2, 400, 16), ga.Graph.from_pattern("octagon", (20, 20))
attend = lambda backend: ga.attention(x, x, x, graph, backend=backend)
attend("numba")
assert torch.get_num_threads() == 3
with ThreadPoolExecutor(2) as pool:
    for out in pool.map(attend, ["numba"] * 20):
        torch.testing.assert_close(out, attend("torch"))
""",
        NUMBA_THREADING_LAYER="workqueue",
    )


def test_memory_is_reused_only_after_every_view_of_a_result_is_gone():
    from graphattn.core.backends.numba import pool

    graph = ga.Graph.from_pattern("window(4)", (64, 68))
    x = torch.randn(1, 2, graph.nodes, 32)
    assert 4 * x.numel() >= pool.LEAST_BYTES
    out = ga.attention(x, x, x, graph, backend="numba")
    address, view, expected = out.data_ptr(), out[0, 1].numpy(), out[0, 1].clone()
    del out
    other = ga.attention(x, x, 2 * x, graph, backend="numba")
    assert other.data_ptr() != address
    assert torch.equal(torch.from_numpy(view), expected)
    del view
    assert ga.attention(x, x, x, graph, backend="numba").data_ptr() == address


def test_idle_memory_is_bounded(monkeypatch):
    from graphattn.core.backends.numba import pool

    ga.empty_cache()
    monkeypatch.setattr(pool, "MOST_IDLE_BYTES", 3 * pool.LEAST_BYTES)
    held = [pool.new_features(1, 1, 2**14, 16) for _ in range(5)]
    del held
    assert len(pool._idle) == 3


def test_a_thousand_sizes_leave_a_few_idle_blocks():
    from graphattn.core.backends.numba import pool

    ga.empty_cache()
    for rows in range(1024, 2024):
        pool.new_floats(rows, 256)
    assert len(pool._idle) <= 2


def test_the_cache_key_covers_a_constant_from_outside_the_kernels_folder(monkeypatch):
    from graphattn.core.backends.numba import block_kernels, compiling, strips

    version = compiling._version.__wrapped__
    before = version(block_kernels.__name__)
    monkeypatch.setattr(strips, "NEGATIVE_SLOPE", 0.3)
    assert version(block_kernels.__name__) != before
