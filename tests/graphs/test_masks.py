"""`from_mask`, `from_ranges` and `from_dense`: their meaning, and seeded ones on each back end."""

import math
import random

import pytest
import torch
from cases import assert_agrees, needs_dgl, scattered

import graphattn as ga
from graphattn.core.backends.torch import masks as in_torch
from graphattn.core.graphs import scope

BATCH, HEADS = 2, 4
BACKENDS = ["numba", "torch", pytest.param("dgl", marks=needs_dgl)]


def random_mask(rng, queries, keys):
    """A `mask_mod` that also broadcasts, of one to three usual parts."""
    document = (torch.rand(BATCH, max(queries, keys)) < 0.02).cumsum(1)
    noise, reach = torch.rand(queries, keys) < rng.choice([0.01, 0.3]), rng.randint(0, 40)
    width, period = rng.randint(9, 30), rng.randint(2, 5)
    parts = [
        lambda b, h, i, j: j <= i + reach,
        lambda b, h, i, j: (i - j).abs() <= reach,
        lambda b, h, i, j: (i - j).abs() <= 7 * h,
        lambda b, h, i, j: document[b, i] == document[b, j],
        lambda b, h, i, j: (i // width - j // width) ** 2 + (i % width - j % width) ** 2 <= 9,
        lambda b, h, i, j: (i + j) % period == 0,
        lambda b, h, i, j: (j < 3) | (i == 5),
        lambda b, h, i, j: noise[i, j],
    ]
    first, *others = rng.sample(parts, rng.randint(1, 3))
    joins = [rng.choice([torch.logical_and, torch.logical_or]) for _ in others]

    def mask_mod(*indices):
        kept = first(*indices)
        for join, other in zip(joins, others, strict=True):
            kept = join(kept, other(*indices))
        return kept

    return mask_mod


def as_matrix(mask_mod, queries, keys):
    axes = [torch.arange(size) for size in (BATCH, HEADS, queries, keys)]
    return mask_mod(*torch.meshgrid(axes, indexing="ij"))


def random_graph(seed):
    """A graph, by each of the three ways in turn, and its matrix."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries = rng.choice([1, 17, 70, 131, 330])
    keys = rng.choice([queries, queries, 1, 45, 610])
    if seed % 3 == 0:
        shape = rng.choice([(), (BATCH,), (BATCH, HEADS)])
        first = torch.arange(queries) - torch.randint(-3, rng.choice([9, 700]), (*shape, queries))
        stop = torch.arange(queries) + torch.randint(-3, rng.choice([9, 700]), (*shape, queries))
        key = torch.arange(keys)
        matrix = (first[..., None] <= key) & (key < stop[..., None])
        return ga.Graph.from_ranges(first, stop, keys), matrix[:, None] if len(
            shape
        ) == 1 else matrix
    mask_mod = random_mask(rng, queries, keys)
    matrix = as_matrix(mask_mod, queries, keys)
    if seed % 3 == 1:
        nodes = keys if keys == queries else (keys, queries)
        return ga.Graph.from_mask(mask_mod, nodes, batch=BATCH, heads=HEADS), matrix
    matrix = rng.choice([matrix, matrix[0, 0], matrix[:, :1]])
    return ga.Graph.from_dense(matrix), matrix


@pytest.mark.parametrize("seed", range(45))
def test_a_mask_has_the_edges_and_degrees_of_its_matrix(seed):
    graph, matrix = random_graph(seed)
    real = torch.rand(BATCH, graph.updates) < 0.8, torch.rand(BATCH, graph.sensors) < 0.8
    padded = matrix & real[0][:, None, :, None] & real[1][:, None, None]
    for own, expected in ((graph, matrix), (graph.masked(*real), padded)):
        assert (own.to_dense() == expected).all()
        into, out_of = own.degrees()
        assert (into == expected.sum(-1)).all()
        assert (out_of == expected.sum(-2)).all()
    one = matrix.expand(BATCH, HEADS, -1, -1)[1, 2]
    assert torch.equal(graph.sample(1, 2).to_edge_index(), one.nonzero().T.flip(0))
    if graph.sensors == graph.updates:
        looped = matrix | torch.eye(graph.updates, dtype=torch.bool)
        assert (graph.with_self_loops().to_dense() == looped).all()


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_primitive_agrees_with_reference_on_a_random_mask(backend, seed, monkeypatch):
    monkeypatch.setattr(in_torch, "PAIRS_ON_CPU", 1)
    graph, _ = random_graph(seed)
    rng = random.Random(seed)
    groups, dim, dropout = rng.choice([HEADS, 2]), rng.choice([5, 16, 27]), rng.choice([0, 0.3])
    q = scattered(BATCH, HEADS, graph.updates, dim, layout=seed)
    k, v = (scattered(BATCH, groups, graph.sensors, dim, layout=seed + n) for n in (1, 2))
    if rng.random() < 0.4:
        graph = graph.masked(*(torch.rand(BATCH, x.shape[2]) < 0.8 for x in (q, k)))
    use = rng.choice(
        [
            lambda: ga.attention(q, k, v, graph),
            lambda: ga.attention(q, k, v, graph, scale=1.5),
            lambda: ga.softmax_sum(graph, v, additive=(q[..., 0], k[..., 0])),
            lambda: ga.weighted_sum(graph, v, self_loops=seed % 2 == 0),
        ]
    )

    def compute(backend):
        torch.manual_seed(0)
        return scope.within(scope.Scope(backend, dropout), use)

    assert_agrees(compute, [q, k, v], backend)


@pytest.mark.parametrize("scattered_rows", [False, True])
def test_a_mask_for_each_head_follows_the_features_to_their_device(scattered_rows):
    step = 2 if scattered_rows else 60
    graph = ga.Graph.from_mask(lambda b, h, i, j: (j + h) // step % 2 == 0, 120, heads=HEADS)
    x = torch.zeros(BATCH, HEADS, 120, 8, device="meta")
    for out in (ga.attention(x, x, x, graph), ga.max_pool(graph, x)):
        assert (out.shape, out.device) == (x.shape, x.device)


@pytest.mark.slow
@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("way", ["export", "one graph", "too large for one"])
def test_from_mask_can_be_traced(way, by_head, monkeypatch, recent_compiler):
    class Documents(torch.nn.Module):
        def forward(self, x, document):
            def mask_mod(b, h, i, j):
                return (document[i] == document[j]) & (j <= i + (h if by_head else 0))

            graph = ga.Graph.from_mask(mask_mod, 50, heads=HEADS)
            return ga.attention(x, x, x, graph, score_mod=lambda s, b, h, i, j: s + document[j])

    x, token = torch.randn(BATCH, HEADS, 50, 8), torch.arange(50)
    torch.compiler.reset()
    if way == "export":
        traced = torch.export.export(Documents(), (x, token // 7)).module()
    else:
        whole = way == "one graph"
        monkeypatch.setattr("graphattn.core.graphs.masks.MOST_TRACED_PAIRS", 2**26 * whole)
        traced = torch.compile(Documents(), fullgraph=whole, backend="aot_eager", dynamic=True)
    for document in (token // 7, token // 20):
        torch.testing.assert_close(traced(x, document), Documents()(x, document))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_threads_share_one_head_of_uneven_rows(threads):
    i = torch.arange(900)
    graph = ga.Graph.from_ranges(torch.where(i < 700, 0, 650), i + 1)
    q, k, v = (scattered(1, 1, 900, 32) for _ in range(3))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_agrees(lambda name: ga.attention(q, k, v, graph, backend=name), [q, k, v], "numba")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_takes_a_matrix_as_its_bias(backend, monkeypatch):
    monkeypatch.setattr(in_torch, "PAIRS_ON_CPU", 1)
    i = torch.arange(150).expand(BATCH, -1)
    graph = ga.Graph.from_ranges(2 * i - 9, 2 * i + 300, sensors=333)
    q, k, v = (scattered(BATCH, HEADS, nodes, 8) for nodes in (150, 333, 333))
    bias = torch.randn(1, HEADS, 150, 333, requires_grad=True)
    assert_agrees(lambda name: ga.attention(q, k, v, graph, bias, name), [q, k, v, bias], backend)


def test_a_shared_mask_takes_values_on_its_edges():
    graph = ga.Graph.from_mask(lambda b, h, i, j: j <= i, 40)
    q, k, v = torch.randn(3, 1, 2, 40, 8)
    mixed = ga.softmax_sum(graph, v, scores=ga.edge_scores(graph, q, k))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(mixed, expected)


@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin", "gatv2"])
def test_every_operator_treats_a_mask_as_its_edge_list(op):
    mask = ga.Graph.from_mask(lambda b, h, i, j: (i - j).abs() <= 9, 50)
    layer, x = ga.GraphAttention(16, 2, None, op), torch.randn(2, 50, 16)
    listed = ga.Graph.from_edge_index(mask.to_edge_index(), 50)
    torch.testing.assert_close(layer(x, graph=mask), layer(x, graph=listed))


def test_a_scattered_mask_becomes_an_edge_list_and_a_window_does_not():
    assert "as edges" in repr(ga.Graph.from_dense(torch.rand(300, 300) < 0.01))
    assert "as mask" in repr(ga.Graph.from_mask(lambda b, h, i, j: (i - j).abs() < 30, 300))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_long_window_needs_no_matrix(backend):
    i = torch.arange(40_000)
    q = torch.zeros(1, 1, len(i), 1)
    out = ga.attention(
        q, q, i.float().view_as(q), ga.Graph.from_ranges(i - 2, i + 1), None, backend
    )
    torch.testing.assert_close(out.flatten()[2:], i[2:] - 1.0)


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: ~(j > i) & (i - j < 300) | (j < 2),
        lambda b, h, i, j: (i // 400 != j // 400) | ((i - j) ** 2 >= 90_000),
        lambda b, h, i, j: (i - 500) * (j - 700) > 1000 * h,
        lambda b, h, i, j: (i - j) * 2**60 > 0,
        lambda b, h, i, j: (i // 300).to(torch.uint8) - (j // 300).to(torch.uint8) > 9,
        lambda b, h, i, j: torch.sub(i, j, alpha=2) > 0,
        lambda b, h, i, j: ((i < 600) + (j < 600)) > 1,
        lambda b, h, i, j: (i - j).to(torch.int8) >= 0,
        lambda b, h, i, j: (i - j) / 7 < 40.5,
    ],
)
def test_blocks_are_skipped_only_where_the_function_is_constant(mask_mod):
    graph = ga.Graph.from_mask(mask_mod, (1100, 900), heads=HEADS)
    assert (graph.to_dense() == as_matrix(mask_mod, 900, 1100)).all()


def test_a_long_mask_is_made_from_its_borders():
    i, document = torch.arange(30_000), torch.arange(30_000) // 20_000
    graph = ga.Graph.from_mask(lambda b, h, i, j: (document[i] == document[j]) & (j <= i), len(i))
    assert torch.equal(graph.degrees()[0], i % 20_000 + 1.0)


def test_the_unused_end_of_a_cache_is_never_read():
    q, k, v = torch.randn(3, 1, 2, 50, 8)
    graph = ga.Graph.from_ranges(0, torch.arange(1, 21), sensors=50)
    expected = ga.attention(q[:, :, :20], k, v, graph)
    k[:, :, 20:] = v[:, :, 20:] = math.nan
    assert torch.equal(ga.attention(q[:, :, :20], k, v, graph), expected)


def test_later_edits_do_not_reach_a_graph():
    limit, matrix = torch.tensor([1, 2, 3]), torch.ones(2, 3, 3).tril()
    kept = matrix > 0
    graphs = [
        ga.Graph.from_ranges(0, limit),
        ga.Graph.from_mask(lambda b, h, i, j: j < limit[i], 3),
        *(ga.Graph.from_dense(x) for x in (matrix, matrix[0], kept, kept[0])),
        ga.Graph.from_pattern("causal(3)", 3),
    ]
    for x in (limit, matrix, kept, *(degree for graph in graphs for degree in graph.degrees())):
        x.zero_()
    for graph in graphs:
        assert (graph.to_dense() == torch.ones(3, 3).tril()).all()
        assert (graph.degrees()[0] == torch.tensor([1, 2, 3])).all()


@pytest.mark.parametrize("mode", ["eager", "vmap", "compiled"])
def test_an_additive_mask_is_no_matrix_of_weights(mode):
    def mixed(matrix):
        return ga.weighted_sum(ga.Graph.from_dense(matrix), torch.ones(1, 1, 3, 2), backend="torch")

    additive = torch.full((1, 1, 3, 3), -math.inf).triu(1)
    compiled = torch.compile(mixed, fullgraph=True, backend="aot_eager")
    run = {"eager": mixed, "vmap": torch.vmap(mixed), "compiled": compiled}[mode]
    assert run(additive.exp())[..., 0].flatten().tolist() == [1, 2, 3]
    with pytest.raises((ValueError, RuntimeError), match="finite and not negative"):
        run(additive)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ga.Graph.from_mask(lambda b, h, i, j: j <= i + b, 4), "reads b, so .* batch="),
        (
            lambda: ga.Graph.from_mask(lambda b, h, i, j: j <= h, 4, batch=2),
            "reads h, so .* heads=",
        ),
        (lambda: ga.Graph.from_mask(lambda b, h, i, j: i - j, 4), "must return booleans"),
        (lambda: ga.Graph.from_mask(lambda b, h, i, j: i > 0 and j > 0, 4), "torch.where, &"),
        (lambda: ga.Graph.from_mask(lambda b, h, i, j: torch.ones(3)[i] > 0, 4), "out of range"),
        (lambda: ga.Graph.from_mask(torch.ones(4, 4), 4), "must be a function"),
        (lambda: ga.Graph.from_ranges(0, torch.ones(4)), "integers, got torch.float32"),
        (lambda: ga.Graph.from_ranges(torch.arange(3), torch.arange(4)), r"got \(3,\) and \(4,\)"),
        (lambda: ga.Graph.from_ranges(0, 4), r"have shape \(queries,\)"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
