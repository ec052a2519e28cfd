"""A user's operator or builder, written from public names alone, gets all that a built-in gets."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from cases import suited
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import graphattn as ga
from graphattn.core.tensors import private

GRID, NODES = (3, 5), 15


class Dot(ga.Operator):
    reads_weights, takes_bias = False, True

    def forward(self, graph, q, k, v, bias=None):
        return ga.attention(q, k, v, graph, bias)


class GAT(ga.Operator):
    reads_qk, takes_own, relu = False, True, True

    def __init__(self, heads, head_dim):
        super().__init__(heads, head_dim)
        self.a = nn.Parameter(torch.randn(heads, head_dim) * head_dim**-0.5)
        self.b = nn.Parameter(torch.randn(heads, head_dim) * head_dim**-0.5)

    def forward(self, graph, q, k, v, own=None):
        own = v if own is None else own
        terms = (own * self.a[:, None]).sum(-1), (v * self.b[:, None]).sum(-1)
        return ga.softmax_sum(graph, v, additive=terms)


class GCN(ga.Operator):
    reads_qk, attends, relu = False, False, True

    def forward(self, graph, q, k, v):
        into, out_of = (d.where(d > 0, 1).rsqrt()[..., None] for d in graph.degrees(v.device))
        return into * ga.weighted_sum(graph, out_of * v)


class GIN(ga.Operator):
    reads_qk, takes_own, attends, relu = False, True, False, True

    def __init__(self, heads, head_dim):
        super().__init__(heads, head_dim)
        self.eps = nn.Parameter(torch.zeros(1))
        self.mlp = nn.Sequential(
            nn.Linear(head_dim, head_dim), nn.ReLU(), nn.Linear(head_dim, head_dim)
        )

    def forward(self, graph, q, k, v, own=None):
        others = ga.weighted_sum(graph, v, self_loops=False) / graph.candidates
        return self.mlp((1 + self.eps) * (v if own is None else own) + others)


COPIES = {"dot": Dot, "gat": GAT, "gcn": GCN, "gin": GIN}
GRAPHS = {
    "pattern": lambda: "octagon",
    "two grids": lambda: "cross",
    "full": lambda: "full",
    "topk": lambda: ga.TopK(0.4, calibrate=GRID),
    "within": lambda: ga.TopK(3, within="cross"),
    "knn": lambda: ga.KNN(4),
    "edges": lambda: ga.Graph.from_dense(nn.Parameter(torch.randn(NODES, NODES).relu())),
    "dense": lambda: ga.Graph.from_dense(torch.randn(2, NODES, NODES).relu()),
    "routed": lambda: ga.Routed(4),
    "by head": lambda: ["cross", ga.TopK(3)],
}


def outcome(layer, x, **arguments):
    torch.manual_seed(2)
    with ga.record_paths() as taken:
        out = layer(x, **arguments)
    learning = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(out.square().sum(), [x, *learning.values()], allow_unused=True)
    return (out, dict(zip(["x", *learning], gradients, strict=True))), taken


@pytest.mark.parametrize("op", COPIES)
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_copy_of_a_built_in_operator_is_its_equal(graph, op):
    ga.register_operator(f"copy of {op}")(COPIES[op])
    options = {"dropout": 0.3} if op in ("dot", "gat") else {}
    if op == "dot" and graph == "full":
        options |= {"bias": "relative", "grid": GRID}
    if op in ("dot", "gat") and graph == "edges":
        options["edge_dim"] = 2
    layers = []
    for name in (op, f"copy of {op}"):
        torch.manual_seed(1)
        layers.append(ga.GraphAttention(8, 2, suited(GRAPHS[graph](), op), name, **options))
    assert_close(layers[1].state_dict(), layers[0].state_dict())
    x, arguments = (
        torch.randn(2, *GRID, 8, requires_grad=True),
        {"mask": torch.rand(2, *GRID) < 0.8},
    )
    if graph == "two grids":
        arguments["context"] = torch.randn(2, 2, 7, 8)
    if "edge_dim" in options:
        arguments["edge_features"] = torch.randn(len(layers[0].builder.graph.edges()[0]), 2)
    (theirs, their_paths), (ours, our_paths) = (outcome(own, x, **arguments) for own in layers)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert our_paths == their_paths != []


class Derives(ga.Operator):
    """Ordinary attention, on a graph that it makes itself."""

    def __init__(self, run=lambda function, *args: function(*args)):
        super().__init__(2, 4)
        self.run = run

    def forward(self, graph, q, k, v):
        return self.run(lambda q, k, v: ga.attention(q, k, v, ga.Graph.full(q.shape[2])), q, k, v)


RUNS = {
    "plain": lambda function, *args: function(*args),
    "checkpoint": lambda function, *args: checkpoint(function, *args, use_reentrant=False),
    "reentrant": lambda function, *args: checkpoint(function, *args, use_reentrant=True),
}


def with_gradient(function, x):
    torch.manual_seed(3)
    x = x.clone().requires_grad_()
    (out := function(x)).square().sum().backward()
    return out, x.grad


@pytest.mark.parametrize(
    ("around", "inside"),
    [
        *((around, "plain") for around in RUNS),
        pytest.param("compiled", "plain", marks=pytest.mark.slow),
        *((around, "checkpoint") for around in RUNS),
        *((around, "reentrant") for around in ("plain", "reentrant")),
    ],
)
def test_the_scope_reaches_a_derived_graph(inside, around, request):
    options = {"dropout": 0.4, "backend": "reference", "bias": "none", "project": False}
    built_in = ga.GraphAttention(8, 2, "full", **options)
    derived = ga.GraphAttention(8, 2, "cross", Derives(RUNS[inside]), **options)
    derived.load_state_dict(built_in.state_dict())
    x, mask = torch.randn(2, *GRID, 8), torch.rand(2, *GRID) < 0.7

    def bare(x):  # outside any layer, so it has no mask and no dropout in either pass
        flat = x.flatten(1, 2)[:, None]
        return ga.attention(flat, flat, flat, ga.Graph.full(NODES), backend="torch").view_as(x)

    def block(x, layer=derived):
        return layer(bare(x), mask=mask)

    if around == "compiled":
        request.getfixturevalue("recent_compiler")
        run = torch.compile(block, fullgraph=True, backend="aot_eager")
    else:
        run = functools.partial(RUNS[around], block)
    assert_close(with_gradient(run, x), with_gradient(lambda x: block(x, built_in), x))


def test_a_derived_graph_gets_the_back_end_and_gives_the_weights():
    layer, x = (
        ga.GraphAttention(8, 2, "octagon", Derives(), backend="reference"),
        torch.randn(1, *GRID, 8),
    )
    with ga.record_paths() as taken:
        _, weighted = layer(x, return_weights=True)
    assert [choice.backend for choice in taken] == ["reference"]
    assert weighted.weights.shape == (1, 2, NODES**2)


def test_threads_each_keep_their_scope():
    both = threading.Barrier(2, timeout=600)

    def meet(function, *args):
        both.wait()
        out = function(*args)
        both.wait()
        return out

    layer, x = ga.GraphAttention(8, 2, "full", Derives()), torch.randn(2, *GRID, 8)
    masks = [torch.rand(2, *GRID) < 0.5, None]
    expected = [layer(x, mask=mask) for mask in masks]
    layer.op.run = meet
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda mask: layer(x, mask=mask), masks)), expected)


def test_a_derived_graph_that_does_not_fit_the_mask_is_refused_and_spoils_nothing():
    pooled = Derives(lambda function, *args: function(*(x[:, :, :4] for x in args)))
    with pytest.raises(ValueError, match=r"mask is for 15 update nodes.*got 4"):
        ga.GraphAttention(8, 2, "full", pooled)(
            torch.ones(1, *GRID, 8), mask=torch.ones(1, *GRID) > 0
        )
    x = torch.ones(1, 1, 4, 2)
    assert_close(ga.attention(x, x, x, ga.Graph.full(4)), x)


def test_an_operator_without_attention_refuses_dropout():
    class Mean(ga.Operator):
        def forward(self, graph, q, k, v):
            return ga.weighted_sum(graph, v)

    layer = ga.GraphAttention(8, 2, "octagon", Mean(2, 4), dropout=0.5)
    with pytest.raises(ValueError, match=r"Mean has no attention to drop, got dropout=0\.5"):
        layer(torch.randn(1, *GRID, 8))


class Checkpointed(ga.Operator):
    def forward(self, graph, q, k, v):
        return RUNS["checkpoint"](lambda *qkv: ga.attention(*qkv, graph.with_self_loops()), q, k, v)


@pytest.mark.parametrize("missing", ["_saved_tensor_hooks", "_running_node", "_next_node_number"])
def test_a_checkpoint_on_a_torch_without_a_private_name(monkeypatch, missing):
    built_in, given, derived = (
        ga.GraphAttention(8, 2, "full", op, dropout=0.4)
        for op in ("dot", Checkpointed(2, 4), Derives(RUNS["checkpoint"]))
    )
    x, mask = torch.randn(2, *GRID, 8), torch.rand(2, *GRID) < 0.7
    expected = with_gradient(functools.partial(built_in, mask=mask), x)
    monkeypatch.setattr(private, missing, None)
    for layer in (built_in, given, derived):
        layer.load_state_dict(built_in.state_dict())
        refused = layer is derived and missing != "_saved_tensor_hooks"
        with pytest.raises(RuntimeError, match="cannot follow") if refused else nullcontext():
            assert_close(with_gradient(functools.partial(layer, mask=mask), x), expected)


def test_a_builder_that_asks_for_the_mask_picks_no_padding():
    class Top4(nn.Module):
        def forward(self, q, k, grid, mask=None):
            scores = (q @ k.mT).masked_fill(~mask[:, None, None], -torch.inf)
            return ga.Graph.from_dense(scores >= scores.topk(4).values[..., -1:])

    mask = (torch.arange(NODES) % 3 == 0).view(1, *GRID)
    _, weighted = ga.GraphAttention(8, 2, Top4())(
        torch.randn(1, *GRID, 8), mask=mask, return_weights=True
    )
    assert ((weighted.to_dense() > 0).sum(-1)[0, :, mask.flatten()] == 4).all()


@pytest.mark.parametrize("name", ["gha_nano", "pat_nano"])
def test_a_list_inside_a_models_list_means_heads(name):
    sizes = {"heads": 2} if name == "gha_nano" else {"heads": (2, 2, 4)}
    for option in ("graph", "pattern"):
        model = ga.create_model(name, **sizes, **{option: [["cross", "window(4)"], "octagon"]})
        again, images = ga.create_model(**model.spec()), torch.randn(1, 3, 16, 16)
        again.load_state_dict(model.state_dict())
        first = next(m for m in model.modules() if isinstance(m, ga.GraphAttention))
        assert len(first.builder) == 2
        assert torch.equal(again.eval()(images), model.eval()(images))
