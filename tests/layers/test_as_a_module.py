"""A layer behaves as any torch module does, on every form and with every operator."""

import copy
import io

import pytest
import torch
from cases import skip_unless_available, suited
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import graphattn as ga
from graphattn.core.backends.fused import torch_problem

GRID, NODES = (3, 5), 15
EDGES = torch.tensor([(s, u) for s in range(NODES) for u in range(NODES) if (s + 2 * u) % 5 < 2]).T
MATRIX = (torch.arange(2 * NODES**2).view(2, NODES, NODES) % 7 - 2.0).relu()
POINTS = torch.arange(2 * NODES * 3).view(2, NODES, 3).float().sin()
GRAPHS = {
    "pattern": lambda: "octagon",
    "full": lambda: "full",
    "topk": lambda: ga.TopK(0.4, calibrate=GRID),
    "within": lambda: ga.TopK(3, within="cross"),
    "knn": lambda: ga.KNN(4),
    "edges": lambda: ga.Graph.from_edge_index(EDGES, NODES).with_self_loops(),
    "learned edges": lambda: ga.Graph.from_edge_index(
        EDGES, NODES, nn.Parameter(torch.ones(EDGES.shape[1], device="cpu"))
    ),
    "dense": lambda: ga.Graph.from_dense(MATRIX),
    "points": lambda: ga.Graph.from_points(POINTS, 4),
    "by head": lambda: ["cross", ga.TopK(3)],
    "routed": lambda: ga.Routed(4),
}
OPS = ("dot", "gat", "gcn", "gin")
each_graph = pytest.mark.parametrize("graph", GRAPHS)
each_op = pytest.mark.parametrize("op", OPS)
# Tracing is slow, so there each form and each operator comes up, but not each pair of them.
some_pairs = pytest.mark.parametrize(
    ("graph", "op"),
    [(graph, "dot" if graph == "routed" else OPS[i % 4]) for i, graph in enumerate(GRAPHS)],
)


def make(graph, op, **options):
    return ga.GraphAttention(8, 2, suited(GRAPHS[graph](), op), op, **options)


def tokens():
    return torch.randn(2, *GRID, 8)


def on_reference(layer):
    twin = copy.deepcopy(layer)
    twin.backend = "reference"
    return twin


def agree(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def step(layer, x, **arguments):
    x = x.clone().requires_grad_()
    out = layer(x, **arguments)
    return out, torch.autograd.grad(out.square().sum(), x)


@each_op
@each_graph
@pytest.mark.parametrize("backend", ["auto", "dgl"])
def test_second_derivatives(graph, op, backend):
    if backend == "dgl":
        skip_unless_available("dgl")
    layer = make(graph, op, backend=backend, dropout=0.2 * (op in ("dot", "gat")))
    x, direction = tokens(), tokens()

    def product(module):
        torch.manual_seed(1)
        return torch.autograd.functional.hvp(lambda x: module(x).square().sum(), x, direction)

    agree(product(layer), product(on_reference(layer)))


@each_op
@each_graph
def test_transforms_are_right_and_leave_nothing_behind(graph, op):
    ga.empty_cache()
    layer, x, direction = make(graph, op), tokens(), tokens()
    twin = on_reference(layer)
    tangent = torch.func.jvp(layer, (x,), (direction,))[1]
    gradient = torch.func.grad(lambda x: layer(x).square().sum())(x)
    mapped = torch.func.vmap(layer)(torch.stack([x, direction]))
    agree(step(layer, x), step(twin, x))
    agree(tangent, torch.autograd.functional.jvp(twin, x, direction)[1])
    agree(gradient, step(twin, x)[1][0])
    agree(mapped, torch.stack([twin(x), twin(direction)]))


@some_pairs
def test_a_vectorised_jacobian(graph, op):
    layer, x = make(graph, op), tokens()
    with ga.record_paths() as taken:
        layer(x)
    if taken[-1].backend == "dgl":  # where there is no fused back end
        layer.backend = "torch"  # DGL's backward pass cannot be vectorised
    found, expected = (
        torch.autograd.functional.jacobian(lambda x, m=m: m(x)[1, 2, 3], x, vectorize=m is layer)
        for m in (layer, on_reference(layer))
    )
    agree(found, expected)


@pytest.mark.slow
@some_pairs
def test_it_compiles_whole_with_dynamic_shapes(graph, op):
    options = {"dropout": 0.25} if op in ("dot", "gat") else {}
    if graph == "pattern":
        options |= {"bias": "relative", "rope": True}
    torch.compiler.reset()
    layer, x, mask = make(graph, op, **options), tokens(), torch.rand(2, *GRID) < 0.8
    if graph in ("pattern", "topk", "routed"):  # their sizes would depend on the mask's values
        mask = None
    outcomes = []
    compiled = torch.compile(layer, dynamic=True, fullgraph=True, backend="aot_eager")
    for module in (compiled, layer):
        torch.manual_seed(1)
        outcomes.append(step(module, x, mask=mask))
    agree(*outcomes)


@each_op
@each_graph
def test_made_on_meta_and_then_initialised(graph, op):
    with torch.device("meta"):
        layer = make(graph, op)
    layer.to_empty(device="cpu")
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.fill_(torch.nan)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    twin = make(graph, op)
    twin.load_state_dict(layer.state_dict())
    x = tokens()
    assert torch.equal(layer(x), twin(x))


@pytest.mark.parametrize("name", ["gha_nano", "pat_nano"])
def test_a_model_made_on_meta_and_then_initialised(name):
    with torch.device("meta"):
        model = ga.create_model(name)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert model(torch.randn(1, 3, 16, 16)).isfinite().all()


@each_op
@each_graph
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_graph_made_and_used_in_inference_mode_trains(graph, op, backend):
    ga.empty_cache()
    with torch.inference_mode(graph != "learned edges"):
        made = GRAPHS[graph]() if graph != "topk" else ga.TopK(3)
    layer, x = ga.GraphAttention(8, 2, made, op, backend=backend), tokens()
    with torch.inference_mode():
        expected = layer(x)
    agree(step(layer, x)[0], expected)


@each_op
@each_graph
def test_copies_pickles_and_checkpoints(graph, op):
    layer, x = make(graph, op), tokens()
    expected = step(layer, x)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    twins = [copy.deepcopy(layer), torch.load(file, weights_only=False)]
    for twin in (*twins, lambda x: checkpoint(layer, x, use_reentrant=False)):
        assert_close(step(twin, x), expected)


@pytest.mark.parametrize("name", ["gha_nano", "pat_nano"])
def test_a_replica_that_has_no_parameters(name):
    """`DataParallel` gives a replica its weights as plain attributes."""
    model, images = ga.create_model(name).eval(), torch.randn(1, 3, 16, 16)
    replica = copy.deepcopy(model)
    for module in replica.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            del module._parameters[key]
            object.__setattr__(module, key, parameter.detach())
    assert not list(replica.parameters())
    agree(replica(images), model(images))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", ["gha_nano", "pat_nano"])
def test_every_linear_layer_can_be_quantised(name):
    model, images = ga.create_model(name).eval(), torch.randn(2, 3, 32, 32)
    small = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not [module for module in small.modules() if isinstance(module, nn.Linear)]
    assert (small(images) - model(images)).norm() < 0.2 * model(images).norm()


@pytest.mark.parametrize("part", ["q", "k", "v", "proj"])
def test_a_projection_can_be_wrapped(part):
    layer, x = make("pattern", "dot"), tokens()
    expected = layer(x)
    setattr(layer, part, nn.Sequential(getattr(layer, part)))
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("backend", ["reference", "torch", "numba", "dgl"])
@pytest.mark.parametrize("pattern", ["window(3)", "cross"])
def test_a_row_of_the_lowest_bias_gives_the_mean(backend, pattern):
    skip_unless_available(backend)
    graph, (q, k, v) = ga.Graph.from_pattern(pattern, GRID), torch.randn(3, 1, 1, NODES, 16)
    bias = torch.full((1, 9 if pattern != "cross" else 1, 9), torch.finfo(torch.float32).min)
    mean = graph.to_dense() @ v / graph.to_dense().sum(-1, keepdim=True)
    agree(ga.attention(q, k, v, graph, bias, backend), mean)


def test_drop_path_acts_at_depth_one():
    model = ga.create_model("gha_nano", depth=1, drop_path=0.5)
    logits = model(torch.randn(1, 3, 16, 16).expand(32, -1, -1, -1))
    assert len(logits.round(decimals=4).unique(dim=0)) == 4  # two branches, each kept or dropped


@pytest.mark.parametrize("kind", ["pair", "relative", "alibi"])
@pytest.mark.parametrize("global_tokens", [0, 2])
def test_large_full_attention_computes_the_bias_that_its_table_holds(
    kind, global_tokens, monkeypatch
):
    layer = ga.GraphAttention(16, 2, "full", bias=kind, grid=(3, 4), global_tokens=global_tokens)
    x = torch.randn(2, global_tokens + 7 * 9, 16)
    for table in layer.bias.parameters():
        torch.nn.init.normal_(table)
    outcomes = []
    for most, score in ((2**20, "dot"), (0, "custom")):
        monkeypatch.setattr("graphattn.core.layers.position._MOST_PAIRS_IN_A_TABLE", most)
        with ga.record_paths() as taken:
            y = layer(x, grid=(7, 9))
        assert taken[0].path.rpartition("/")[2] == score
        assert taken[0].backend == ("torch" if torch_problem() else "numba")
        outcomes.append([y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))])
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def test_a_default_pat_takes_a_large_image():
    with torch.no_grad():
        logits = ga.create_model("pat_nano").eval()(torch.rand(1, 3, 644, 797))
    assert logits.shape == (1, 10)
    assert logits.isfinite().all()
