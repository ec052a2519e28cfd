"""`score_mod=` and `sinks=`: against plain torch, and seeded ones on every graph and back end."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from cases import assert_agrees, needs_dgl, results, scattered, skip_unless_available
from graph_cases import BATCH, GRAPHS, HEADS
from torch.utils.checkpoint import checkpoint

import graphattn as ga
from graphattn.core.backends.numba.scores import binding
from graphattn.core.backends.torch import masks as in_torch

NODES = 37
TOKEN = torch.arange(NODES)
WINDOW = ga.Graph.from_ranges(TOKEN - 5, TOKEN + 9)

generator = torch.Generator().manual_seed(0)
slopes, table, pairs, gain = (
    torch.randn(shape, generator=generator).requires_grad_()
    for shape in ((HEADS,), (HEADS, 2 * NODES), (BATCH, NODES, NODES), (1,))
)
small = torch.randint(0, 256, (NODES,), dtype=torch.uint8, generator=generator)
flags, huge = small > 100, small.long() << 40
CAPTURED = [slopes, table, pairs, gain]


def t5_bucket(distance):
    far = 4 + (torch.log(distance.clamp(min=1).float() / 4) / math.log(32 / 4) * 6).long()
    return torch.where(distance < 4, distance, torch.min(far, torch.full_like(far, 9)))


SCORES = {
    "soft cap": lambda s, b, h, i, j: 1.5 * torch.tanh(s / 1.5) + 1e4 * (s / 1e4).tanh(),
    "alibi": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
    "fixed alibi": lambda s, b, h, i, j: s + torch.exp2(-((h + 1) * 8.0 / HEADS)) * (j - i),
    "table": lambda s, b, h, i, j: s + table[h, i - j] + table[h, j] * pairs[b, i, j],
    "buckets": lambda s, b, h, i, j: s + table[h, t5_bucket((i - j).abs())],
    "exp and log": lambda s, b, h, i, j: (s.exp() + 1).log() + (s * s).log1p() * s.sigmoid(),
    "roots": lambda s, b, h, i, j: (s**2 + 1).sqrt() - torch.rsqrt(s.abs() + 1) + (i + 1.0) ** -2,
    "powers": lambda s, b, h, i, j: 2**s + (s.abs() + 1) ** 0.3 + (j + 1) ** slopes[h].tanh(),
    "clamps": lambda s, b, h, i, j: s.clamp(-1, 1).clamp(max=slopes[h]) + s.maximum(-s).relu(),
    "activations": lambda s, b, h, i, j: F.softplus(s) * F.leaky_relu(s, 0.2) + s.sin() * s.cos(),
    "removal": lambda s, b, h, i, j: torch.where((i + j) % 3 == b, -math.inf, s * gain[0]),
    "fills": lambda s, b, h, i, j: s.masked_fill(~flags[j], -2).where(i != j, s.new_zeros(())),
    "division": lambda s, b, h, i, j: s + (i - j) // 3 - (j - i) % -4 + j // (h - 7) + i / (j + 1),
    "truncation": lambda s, b, h, i, j: s + torch.div(i - j, 3, rounding_mode="trunc") + j / 4 % 2,
    "casts": lambda s, b, h, i, j: s * (i > j).float() + (j * 0.7).int() + (j % 2).bool(),
    "narrow": lambda s, b, h, i, j: s + (small[i] - small[j]) / 99 + (i * 0.37).bfloat16(),
    "wide": lambda s, b, h, i, j: s + ((huge[i] + j * 2**33) >> 33) % 5 + (i ^ j) % 2,
    "dtypes": lambda s, b, h, i, j: s + (i - j).to((s * 2).dtype) / 9 + s.detach() * 0.5,
}
UNCOMPILABLE = {
    "calls erf": lambda s, b, h, i, j: torch.erf(s) + slopes[h],
    "indexes a tensor": lambda s, b, h, i, j: s + table[:, j].sum(),
    "computes with a whole tensor": lambda s, b, h, i, j: s + slopes.type_as(s)[h].type_as(table),
    "computes in torch.float64": lambda s, b, h, i, j: (s.to(torch.float64) / 3).float(),
}


def plain(q, k, v, exists, score_mod=None, sinks=None):
    scores = q @ k.mT * q.shape[3] ** -0.5
    if score_mod is not None:
        indices = torch.meshgrid([torch.arange(size) for size in scores.shape], indexing="ij")
        scores = score_mod(scores, *indices)
    scores = scores.masked_fill(~exists, -math.inf)
    if sinks is None:
        return scores.softmax(-1) @ v
    return (
        torch.cat([scores, sinks[:, None, None].expand_as(scores)[..., :1]], -1).softmax(-1)[
            ..., :-1
        ]
        @ v
    )


def features(queries=NODES, keys=NODES):
    return [scattered(BATCH, HEADS, nodes, 12) for nodes in (queries, keys, keys)]


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_a_score_is_what_plain_torch_makes_of_it(backend, name):
    qkv, score_mod = features(), SCORES[name]

    def compute(backend):
        if backend == "plain":
            return plain(*qkv, WINDOW.to_dense() > 0, score_mod)
        return ga.attention(*qkv, WINDOW, backend=backend, score_mod=score_mod)

    outcomes = (results(compute, qkv + CAPTURED, own) for own in (backend, "plain"))
    torch.testing.assert_close(*outcomes, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_a_sink_is_a_logit_without_a_value(backend):
    i = torch.arange(700)
    graph, qkv = ga.Graph.from_ranges(0, i), features(700, 700)
    sinks = torch.tensor([-3.0, 0.0, 4.0, 90.0], requires_grad=True)

    def compute(backend):
        if backend == "plain":
            return plain(*qkv, i < i[:, None], sinks=sinks)
        return ga.attention(*qkv, graph, backend=backend, sinks=sinks)

    outcomes = (results(compute, [*qkv, sinks], own) for own in (backend, "plain"))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def random_score(rng, depth=3):
    """A random expression that stays finite, and whose kinks depend on indices alone."""
    if depth == 0:
        return rng.choice(
            [
                lambda s, b, h, i, j: s,
                lambda s, b, h, i, j: s * slopes[h],
                lambda s, b, h, i, j: table[h, (i - j) % 11],
                lambda s, b, h, i, j: pairs[b, i % NODES, j % 5] * (i // 7 - j // 9).abs() / 4,
            ]
        )
    x, y = random_score(rng, depth - 1), random_score(rng, rng.randrange(depth))
    return rng.choice(
        [
            lambda *a: x(*a) + y(*a),
            lambda *a: torch.tanh(x(*a)) * y(*a),
            lambda *a: x(*a) / (1 + y(*a) ** 2).sqrt(),
            lambda *a: torch.where(a[3] > a[4], x(*a), y(*a).sigmoid()),
            lambda *a: torch.log1p(x(*a) ** 2) - torch.exp(-(y(*a) ** 2)),
        ]
    )


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("backend", ["numba", "torch", pytest.param("dgl", marks=needs_dgl)])
def test_a_random_score_with_sinks_agrees_with_reference_on_every_graph(backend, name):
    rng = random.Random(name)
    torch.manual_seed(0)
    graph, leaves = GRAPHS[name]()
    qkv, score_mod = features(graph.updates, graph.sensors), random_score(rng)
    sinks = torch.randn(HEADS, requires_grad=True)
    if rng.random() < 0.5:
        real = [torch.rand(BATCH, x.shape[2]) < 0.8 for x in qkv[:2]]
        graph = graph.masked(*real[: 1 + (graph.updates != graph.sensors)])
    dropout = 0.25 * (rng.random() < 0.4 and "routed" not in name and "edge" not in name)

    def compute(backend):
        torch.manual_seed(0)
        return ga.attention(
            *qkv, graph, None, backend, dropout=dropout, score_mod=score_mod, sinks=sinks
        )

    assert_agrees(compute, [*qkv, *leaves, *CAPTURED, sinks], backend, tolerance=1e-4)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_score_on_long_rows_of_full_attention(backend):
    qkv, graph = features(70, 1100), ga.Graph.full((1100, 70))

    def compute(backend):
        score_mod = lambda s, b, h, i, j: s.tanh() + table[h, (i - j) // 20]  # noqa: E731
        return ga.attention(*qkv, graph, backend=backend, score_mod=score_mod)

    assert_agrees(compute, [*qkv, table], backend)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_what_a_score_captures_is_read_at_the_call(backend, monkeypatch):
    monkeypatch.setattr(in_torch, "PAIRS_ON_CPU", 1)
    i, qkv = torch.arange(150), features(150, 150)
    graph, slope, number = ga.Graph.from_ranges(i - 9, i + 1), torch.ones(HEADS), 1.0

    def score_mod(s, b, h, i, j):
        return s * number - slope[h] * (i - j)

    def both():
        ours = ga.attention(*qkv, graph, backend=backend, score_mod=score_mod)
        return ours, plain(*qkv, graph.to_dense() > 0, score_mod)

    torch.autograd.grad(both()[0].sum(), qkv)
    compilations, outs = binding.compiled.cache_info().misses, []
    slope.numpy()[:] = 0.5
    outs.append(both())
    slope, number = torch.rand(HEADS), -2.5
    outs.append(both())
    slope, number = None, None
    for ours, expected in outs:
        gradients = [(out, *torch.autograd.grad(out.sum(), qkv)) for out in (ours, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert binding.compiled.cache_info().misses == compilations


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_only_edges_must_be_within_a_table(backend):
    qkv, offsets = features(), torch.randn(14, requires_grad=True)

    def attend(shift):
        def score_mod(s, b, h, i, j):
            return s + offsets[j - i + shift] * torch.log(j - i + 6)

        return ga.attention(*qkv, WINDOW, backend=backend, score_mod=score_mod)

    assert torch.autograd.grad(attend(5).sum(), offsets)[0].isfinite().all()
    for shift in (6, -10, 2**40):
        with pytest.raises(ValueError, match="score_mod reads a tensor out of range"):
            attend(shift)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_tensor_may_be_indexed_axis_by_axis_or_hold_one_number(backend):
    qkv = features()
    outs = [
        ga.attention(*qkv, WINDOW, backend=backend, score_mod=score_mod)
        for score_mod in (
            lambda s, b, h, i, j: s * gain + pairs[b][i][j],
            lambda s, b, h, i, j: s * gain[0] + pairs[b, i, j],
        )
    ]
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_an_integer_divided_by_zero_is_an_error_and_no_crash(backend):
    if backend == "numba":
        skip_unless_available(backend)
    with pytest.raises(ValueError, match="score_mod divides an integer by zero"):
        ga.attention(
            *features(), WINDOW, backend=backend, score_mod=lambda s, b, h, i, j: s + i // (i - j)
        )
    with pytest.raises(ValueError, match="mask_mod divides an integer by zero"):
        ga.Graph.from_mask(lambda b, h, i, j: i % (i - j) == 0, NODES)


def test_plain_torch_checks_an_index_before_it_reads(monkeypatch):
    """A GPU's own check would end all further use of the device."""
    monkeypatch.setattr(torch.ops.aten, "index", lambda *args: pytest.fail("it read the tensor"))
    for score_mod in (lambda s, b, h, i, j: slopes[j], lambda s, b, h, i, j: table[:, 9 * j].sum()):
        with pytest.raises(ValueError, match="score_mod reads a tensor out of range: an axis of"):
            ga.attention(*features(), WINDOW, backend="torch", score_mod=score_mod)


def test_a_mask_and_a_score_run_inside_a_checkpoint():
    qkv = features()

    def attend(backend):
        graph = ga.Graph.from_mask(lambda b, h, i, j: (i - j) % 3 == 0, NODES)
        return ga.attention(*qkv, graph, backend=backend, score_mod=SCORES["alibi"])

    assert_agrees(
        lambda name: checkpoint(attend, name, use_reentrant=False), [*qkv, slopes], "torch"
    )


@pytest.mark.parametrize("reason", UNCOMPILABLE)
def test_what_is_not_compiled_runs_in_torch_and_the_path_says_why(reason):
    skip_unless_available("numba")
    qkv, score_mod = features(), UNCOMPILABLE[reason]
    with ga.record_paths() as taken:
        assert_agrees(
            lambda name: ga.attention(*qkv, WINDOW, backend=name, score_mod=score_mod),
            qkv + CAPTURED,
            "auto",
        )
    assert taken[0].backend == "torch"
    assert reason in taken[0].passed_over["numba"]


def test_a_score_has_a_second_derivative():
    qkv = features()

    def compute(backend):
        out = ga.attention(*qkv, WINDOW, backend=backend, score_mod=SCORES["alibi"], sinks=slopes)
        return torch.autograd.grad(out.square().sum(), qkv[0], create_graph=True)[0]

    assert_agrees(compute, [*qkv, slopes], "auto", tolerance=1e-4)


def test_a_score_and_ranges_compile_as_one_graph():
    qkv = features()

    def attend(backend):
        graph = ga.Graph.from_ranges(TOKEN - 5, TOKEN + 9)
        return ga.attention(*qkv, graph, backend=backend, score_mod=SCORES["table"], sinks=slopes)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_agrees(
        lambda name: (compiled if name == "numba" else attend)(name), qkv + CAPTURED, "numba"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORES | UNCOMPILABLE)
def test_a_score_in_plain_torch_compiles_as_one_graph(name, recent_compiler):
    """That is how a GPU runs it."""
    qkv, score_mod = features(), (SCORES | UNCOMPILABLE)[name]

    def attend(backend):
        return ga.attention(*qkv, WINDOW, backend=backend, score_mod=score_mod, sinks=slopes)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_agrees(
        lambda own: (compiled if own == "torch" else attend)(own), qkv + CAPTURED, "torch"
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "name", ["octagon", "weighted edges", "within", "knn", "routed", "by head"]
)
def test_a_score_compiles_on_every_kind_of_graph(name, backend):
    with torch.no_grad():
        graph, _ = GRAPHS[name]()
    qkv = features(graph.updates, graph.sensors)

    def attend(own):
        return ga.attention(*qkv, graph, backend=own, score_mod=SCORES["alibi"])

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager")
    assert_agrees(
        lambda own: (compiled if own == backend else attend)(own), [*qkv, slopes], backend
    )


def test_a_long_mask_needs_no_matrix_in_compiled_plain_torch():
    i = torch.arange(40_000)
    q, v = torch.zeros(1, 1, len(i), 1), i.float().view(1, 1, -1, 1)

    def attend():
        graph = ga.Graph.from_ranges(i - 2, i + 1)
        return ga.attention(q, q, v, graph, None, "torch", score_mod=lambda s, b, h, i, j: s - 1)

    out = torch.compile(attend, backend="eager")()
    torch.testing.assert_close(out.flatten()[2:], i[2:] - 1.0)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda s, b, h, i, j: s if h else -s}, "no single value"),
        ({"score_mod": lambda s, b, h, i, j: math.tanh(s)}, "no single value"),
        ({"score_mod": lambda s, b, h, i, j: None}, "must return a tensor"),
        ({"score_mod": lambda s, b, h, i, j: Rounding.apply(s)}, "autograd.Function"),
        ({"score_mod": lambda s, b, h, i, j: s + slopes}, r"one number for each pair"),
        ({"score_mod": 3}, "must be a function"),
        ({"sinks": torch.zeros(1)}, r"\(heads,\) = \(4,\), got \(1,\)"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ga.attention(*features(), WINDOW, **options)
