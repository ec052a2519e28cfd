"""Every form × primitive × option on every back end, against `reference` in float64.

Sizes are lopsided. The edge lists have empty rows and a node that hears everything, and a token
that is padding, or that no edge leaves, holds NaN.
"""

import itertools
import os
import random

import pytest
import torch
from cases import results, skip_unless_available
from graph_cases import BATCH, GRAPHS, HEADS, NODES

import graphattn as ga
from graphattn.core.backends.paths import BACKENDS
from graphattn.core.forms.tables import kernel_shapes
from graphattn.core.graphs import scope
from graphattn.core.graphs.graph import form_of

SUMS = ("dot", "additive", "sum", "sum of others", "degrees")
ON_EDGES = ("scores", "given scores", "given weights")


def case(name, use, seed):
    """`compute(backend)` and its leaves. Odd seeds have padding, and from 2 on there is dropout."""
    rng = random.Random(f"{name} {use} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    graph, leaves = GRAPHS[name]()
    form = form_of(graph)
    if use in ON_EDGES and not form.shared:
        return None
    padded, dropout = seed % 2, 0.3 * (seed >= 2 or rng.random() < 0.3)
    groups, dim = rng.choice([HEADS, HEADS, 2, 1]), rng.choice([3, 8, 16, 21])
    unheard = (graph.to_dense().detach() == 0).all(-2).reshape(-1, graph.sensors).all(0)
    unheard = unheard.to(torch.empty(0).device) & form.shared
    silent = unheard.expand(BATCH, -1)
    if name == "dense":
        silent = (torch.arange(graph.sensors) == 3).expand(BATCH, -1)
    deaf = torch.zeros(BATCH, graph.updates, dtype=torch.bool)
    if padded:
        deaf = torch.rand(BATCH, graph.updates) < 0.3
        mute = deaf if form.one_set else torch.rand(BATCH, graph.sensors) < 0.3
        graph, silent = graph.masked(~deaf, None if form.one_set else ~mute), silent | mute

    def features(heads, absent, *width):
        x = torch.randn(BATCH, absent.shape[1], heads, *width)
        x[absent] = torch.nan
        leaves.append(x.transpose(1, 2).requires_grad_())
        return leaves[-1]

    def on_edges():
        shape = rng.choice([(HEADS,), (BATCH, HEADS)])
        leaves.append(torch.randn(*shape, form.edge_count(), requires_grad=True))
        return leaves[-1]

    given = {"v": features(groups, silent, rng.choice([dim, 5, 40]))}
    if use in ("dot", "scores"):
        given |= {"q": features(HEADS, deaf, dim), "k": features(groups, silent, dim)}
    if use == "additive":
        given |= {"s": features(HEADS, deaf), "t": features(groups, silent)}
    if use.startswith("given") or (
        form.shared and use in ("dot", "additive") and rng.random() < 0.5
    ):
        given["edges"] = on_edges()
    if use == "dot" and form.kind == "tiles" and rng.random() < 0.6:
        tables = [torch.randn(HEADS, *s[1:], requires_grad=True) for s in kernel_shapes(form.laid)]
        leaves += tables
        given["bias"] = tables[0]
    scale = rng.choice([None, 0.7])

    class Use(ga.Operator):
        """It runs in a layer, which is what brings dropout to every primitive."""

        def forward(self, *unused):
            x = {key: value.to(self.dtype) for key, value in given.items()}
            v, edges = x["v"], x.get("edges")
            if use == "dot":
                out = ga.attention(
                    x["q"], x["k"], v, graph, x.get("bias"), edge_bias=edges, scale=scale
                )
            elif use == "additive":
                out = ga.softmax_sum(graph, v, additive=(x["s"], x["t"]), edge_bias=edges)
            elif use == "scores":
                out = ga.edge_scores(graph, x["q"], x["k"], scale=scale)
            elif use == "given scores":
                out = ga.softmax_sum(graph, v, scores=edges)
            elif use == "degrees":
                degrees = graph.degrees(v.device, v.dtype)
                out = torch.cat([d.expand(BATCH, HEADS, -1) for d in degrees], -1) + 0 * v.nansum()
            else:
                out = ga.weighted_sum(
                    graph, v, weights=edges, self_loops=use != "sum of others" and seed != 2
                )
            return out

    def compute(backend):
        operator = Use(HEADS, dim)
        operator.dtype = torch.float64 if backend == "reference" else torch.float32
        torch.manual_seed(0)
        return scope.within(scope.Scope(backend, dropout), operator)

    return compute, leaves


def place_of(name, use):
    return list(GRAPHS).index(name) + (SUMS + ON_EDGES).index(use)


def pytest_generate_tests(metafunc):
    """Triton's slow interpreter takes a fifth of the table, or all of it with WHOLE_SWEEP=1."""
    if metafunc.function is not test_it_agrees_with_reference:
        return
    whole = metafunc.config.getoption("--device") != "cpu" or os.environ.get("WHOLE_SWEEP")
    table = [
        pytest.param(backend, name, use, marks=[pytest.mark.slow] * (backend == "triton"))
        for backend, name, use in itertools.product(BACKENDS, GRAPHS, SUMS + ON_EDGES)
        if backend != "reference" and (backend != "triton" or whole or place_of(name, use) % 5 == 0)
    ]
    metafunc.parametrize(("backend", "name", "use"), table)


def triton_seeds(name, use, device, monkeypatch):
    """One, since each is a compile. The interpreter takes two heads."""
    if device.type == "cpu":
        heads = HEADS if name == "by head" else 2
        monkeypatch.setitem(globals(), "HEADS", heads)
        monkeypatch.setattr("graph_cases.HEADS", heads)
    return [place_of(name, use) % 4]


def test_it_agrees_with_reference(backend, name, use, device, monkeypatch):
    device = device if backend == "triton" else torch.device("cpu")
    skip_unless_available(backend, device)
    for seed in triton_seeds(name, use, device, monkeypatch) if backend == "triton" else range(3):
        with device:
            made = case(name, use, seed)
        if made is None:
            with pytest.raises(ValueError, match="whose edges the whole batch shares"):
                ga.edge_scores(GRAPHS[name]()[0], *torch.zeros(2, BATCH, HEADS, NODES, 4))
            return
        compute, leaves = made
        try:
            actual = gradients(compute, leaves, backend)
        except ValueError as error:
            may_lack = backend == "triton" and name == "dense"
            if not may_lack or "back end cannot run" not in str(error):
                raise
            continue
        for index, (got, wanted) in enumerate(
            zip(actual, gradients(compute, leaves, "reference"), strict=True)
        ):
            assert wanted.isfinite().all()
            tolerance = 1e-4 * max(float(wanted.abs().max()), 1)
            torch.testing.assert_close(
                got.double(),
                wanted.double(),
                rtol=0,
                atol=tolerance,
                msg=lambda m, i=(seed, index): f"seed and result {i}: {m}",
            )


def gradients(compute, leaves, backend):
    return results(compute, leaves, backend, retain_graph=True)


@pytest.mark.parametrize(
    "name", ["octagon", "edges", "topk", "topk, binary", "within", "knn", "routed"]
)
def test_one_node_set_with_another_mask_on_each_side(name):
    skip_unless_available("numba")
    graph, leaves = GRAPHS[name]()
    graph = graph.masked(*torch.rand(2, BATCH, graph.nodes) < 0.7)
    v = torch.randn(BATCH, HEADS, graph.nodes, 8, requires_grad=True)

    def compute(backend):
        return ga.softmax_sum(graph, v, additive=(v[..., 0], v[..., 1]), backend=backend)

    outcomes = [gradients(compute, [v, *leaves], backend) for backend in ("numba", "reference")]
    torch.testing.assert_close(*outcomes, atol=1e-3, rtol=1e-4)
