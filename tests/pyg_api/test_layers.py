"""`graphattn.pyg` against PyG's own layers."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphattn as ga

pyg = pytest.importorskip("torch_geometric.nn")

from torch_geometric import EdgeIndex  # noqa: E402
from torch_geometric.explain import Explainer, GNNExplainer  # noqa: E402
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor  # noqa: E402

import graphattn.pyg as fused  # noqa: E402

ATTENTION = ["GATConv", "GATv2Conv", "TransformerConv"]
NAMES = [*ATTENTION, "GCNConv", "GINConv"]
NODES, OTHERS, EDGES = 13, 9, 50

pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse", "ignore:.*torch.jit")


def make(library, name, inputs=6, outputs=5, **options):
    """The same parameters from either library. None is left at 0."""
    torch.manual_seed(1)
    sizes = [pyg.Linear(inputs, outputs)] if name == "GINConv" else [inputs, outputs]
    layer = getattr(library, name)(*sizes, **options)
    if getattr(layer, "bias", None) is not None:
        nn.init.normal_(layer.bias)
    return layer


def tensors(result):
    if isinstance(result, torch.Tensor):
        return [result.to_dense() if result.layout != torch.strided else result]
    each = result.values() if isinstance(result, dict) else result or ()
    return [tensor for part in each for tensor in tensors(part)]


def outcome(model, *args, **kwargs):
    """All results, and the gradients of all parameters and inputs."""
    torch.manual_seed(2)
    results = tensors(model(*args, **kwargs))
    torch.manual_seed(3)
    loss = sum((x * torch.randn(x.shape)).sum() for x in results if x.requires_grad)
    given = tensors([*args, *filter(torch.is_tensor, kwargs.values())])
    leaves = [x for x in (*model.parameters(), *given) if x.requires_grad]
    leaves = [x for x in leaves if not nn.parameter.is_lazy(x)]
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_same(ours, theirs, *args, backends=("numba",), tolerance=1e-4, **kwargs):
    with ga.record_paths() as taken:
        found = outcome(ours, *args, **kwargs)
    assert_close(found, outcome(theirs, *args, **kwargs), rtol=tolerance, atol=tolerance)
    assert {choice.backend for choice in taken} == set(backends), list(map(str, taken))
    return taken


def plain_input(name, nodes=NODES, edges=EDGES):
    """The options and the arguments of a layer with all that it can read from edges."""
    x, index = torch.randn(nodes, 6, requires_grad=True), torch.randint(nodes or 1, (2, edges))
    if name in ATTENTION:
        return {"heads": 2, "edge_dim": 3}, (x, index, torch.randn(edges, 3, requires_grad=True))
    return {}, (x, index, *[torch.rand(edges, requires_grad=True)] * (name == "GCNConv"))


def random_case(name, seed):
    rng = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)

    def flags(*names):
        return {flag: rng.random() < 0.5 for flag in names}

    form = rng.choice(["index", "index", "index", "int32", "EdgeIndex", "coo", "csr"])
    sparse, two = form in ("coo", "csr"), name != "GCNConv" and rng.random() < 0.4
    backwards = not sparse and rng.random() < 0.3
    options = {"flow": "target_to_source"} if backwards else {}
    counts = NODES, OTHERS if two and not backwards else NODES
    index = torch.stack([torch.randint(count - 1, (EDGES,)) for count in counts])
    if rng.random() < 0.3:
        index = index[:, index[0] != index[1]]
    x = [torch.randn(count, 6, requires_grad=True) for count in counts]
    call, edges = {}, index.shape[1]
    if name in ATTENTION:
        options |= flags("concat", "bias") | {"heads": rng.choice([1, 2, 3, 4, 8])}
        options |= {"outputs": rng.choice([1, 5, 16]), "inputs": rng.choice([6, -1, (6, 6)])}
        if rng.random() < 0.4:
            call["return_attention_weights"] = seed % 4 > 0
        if not sparse and rng.random() < 0.6:
            width = rng.choice([1, 3, 9])
            options["edge_dim"] = rng.choice([width, -1])
            shape = (edges,) if width == 1 and name != "TransformerConv" else (edges, width)
            call["edge_attr"] = torch.randn(shape, requires_grad=True)
    if name == "TransformerConv":
        options |= flags("beta", "root_weight")
    elif name in ATTENTION:
        options |= flags("add_self_loops", "residual", *["share_weights"] * (name == "GATv2Conv"))
        options["negative_slope"] = rng.choice([0.2, 0.0, -0.4, 1.7])
        options["fill_value"] = rng.choice(["mean", "max", "add", 0.5, torch.tensor(2.0)])
    elif name == "GCNConv":
        options |= flags("improved", "normalize", "cached", "bias")
        options["add_self_loops"] = options["normalize"] and rng.random() < 0.7
        if not sparse and rng.random() < 0.6:
            call["edge_weight"] = torch.rand(edges, requires_grad=rng.random() < 0.5)
    else:
        options |= {"eps": 0.3} | flags("train_eps")
    if name in ("GCNConv", "GINConv") and not sparse and rng.random() < 0.3:
        x = [torch.randn(2, count, 6, requires_grad=True) for count in counts]
    if two and name in ("GATConv", "GINConv") and not backwards and rng.random() < 0.4:
        x[1], call["size"] = None, counts
        options |= {"inputs": 6} | ({"residual": False} if name == "GATConv" else {})
    if sparse:
        convert = to_torch_coo_tensor if form == "coo" else to_torch_csr_tensor
        index = convert(index.flip(0), torch.rand(edges), counts[::-1])
    elif form == "EdgeIndex":
        index = EdgeIndex(index, sparse_size=counts)
    elif form == "int32" and name != "TransformerConv" and options.get("add_self_loops"):
        index = index.int()
    return options, (tuple(x) if two else x[0], index), call


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("name", NAMES)
def test_a_sweep_over_the_options_agrees(monkeypatch, name, seed):
    if seed % 2:
        monkeypatch.setattr("graphattn.fronts.pyg.sums._MOST_UNSORTED", 0)
    options, args, call = random_case(name, seed)
    ours, theirs = (make(library, name, **options) for library in (fused, pyg))
    assert_same(ours, theirs, *args, **call)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize("name", NAMES)
def test_autocast_and_half_precision_give_pygs_dtypes(name):
    options, args = plain_input(name)
    ours, theirs = (make(library, name, **options) for library in (fused, pyg))
    for given in (args, args[:2]) if name != "TransformerConv" else (args,):
        with torch.autocast("cpu"):
            assert_close(ours(*given), theirs(*given), rtol=0.05, atol=0.05)
    args = [x.bfloat16() if x.is_floating_point() else x for x in args]
    assert_close(ours.bfloat16()(*args), theirs.bfloat16()(*args), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_and_changes_in_place(name):
    options, args = plain_input(name)

    def penalised(layer):
        (slope,) = torch.autograd.grad(
            layer(*args).relu_().square().sum(), args[0], create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), [*layer.parameters()], allow_unused=True)

    options |= {} if name == "GINConv" else {"bias": False}
    found, expected = (penalised(make(library, name, **options)) for library in (fused, pyg))
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_vectorised_jacobian():
    x, index = plain_input("GINConv")[1]

    def jacobian(layer):
        return torch.autograd.functional.jacobian(lambda x: layer(x, index), x, vectorize=True)

    assert_close(jacobian(make(fused, "GCNConv")), jacobian(make(pyg, "GCNConv")))


@pytest.mark.parametrize(("nodes", "edges"), [(0, 0), (4, 0), (1, 2)])
@pytest.mark.parametrize("name", NAMES)
def test_the_smallest_graphs(name, nodes, edges):
    options, args = plain_input(name, nodes, edges)
    ours, theirs = (make(library, name, **options) for library in (fused, pyg))
    assert_same(ours, theirs, *args, backends=["numba" if edges else "pyg"])


@pytest.mark.parametrize("node", [-1, NODES])
@pytest.mark.parametrize("name", NAMES)
def test_an_index_is_read_anew_and_checked(name, node):
    options, args = plain_input(name)
    ours, theirs = (make(library, name, **options) for library in (fused, pyg))
    ours(*args)
    args[1].numpy()[0, :20] = 1
    assert_same(ours, theirs, *args)
    args[1][1, 0] = node
    with pytest.raises(IndexError, match=f"run from 0 to {NODES - 1}, got {node}"):
        ours(*args)


@pytest.mark.parametrize("edges", [EDGES, 900_000])
def test_a_cached_gcn_keeps_its_first_graph_until_it_is_reset(edges):
    layers = [make(library, "GCNConv", cached=True) for library in (fused, pyg)]
    for step in range(3):
        assert_same(*layers, *plain_input("GCNConv", 3000, edges)[1][:2], tolerance=1e-3)
        for layer in layers * step:
            torch.manual_seed(0)
            layer.reset_parameters()


@pytest.mark.parametrize("name", ATTENTION)
def test_dropout_drops_each_repeat_by_itself_and_only_in_training(name):
    options = {"root_weight": False} if name == "TransformerConv" else {"add_self_loops": False}
    layer = make(fused, name, outputs=1, dropout=0.25, bias=False, **options)
    x, index = torch.ones(2000, 6), torch.arange(2000).repeat(2, 4)
    survivors = layer(x, index) / layer.eval()(x, index) * 4 * 0.75
    assert_close(survivors, survivors.round(), rtol=0, atol=1e-3)
    assert_close([survivors.mean().item(), survivors.var().item()], [3.0, 0.75], rtol=0, atol=0.1)
    out, (_, alpha) = layer.train()(x, index, return_attention_weights=True)
    if name != "TransformerConv":  # whose weights are those before dropout
        assert_close(out, layer.eval()(x, index) * alpha.view(4, -1, 1).sum(0))


def hooked(layer):
    layer.register_message_forward_hook(lambda module, inputs, out: 2 * out)


def patched(layer):
    layer.update = lambda inputs: inputs.tanh()


def edge_hooked(layer):
    layer.lin_edge.register_forward_hook(lambda module, inputs, out: out.tanh())


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"aggr": "max"}, None, "aggr=max"),
        ({}, hooked, "hooks"),
        ({}, patched, "update is overridden"),
        ({}, edge_hooked, "lin_edge"),
        ({"dropout": 1.0}, None, "drop out"),
    ],
)
def test_what_is_not_fused_runs_pygs_code_and_says_so(options, change, reason):
    usual, args = plain_input("GATv2Conv")
    layers = [make(library, "GATv2Conv", **usual, **options) for library in (fused, pyg)]
    for layer in layers if change else ():
        change(layer)
    (choice,) = assert_same(*layers, *args, backends=["pyg"])
    assert reason in str(choice)


class Squared(fused.GINConv):
    def message(self, x_j):
        return x_j.square()


class Doubled(fused.GINConv):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)


def test_subclasses_and_float64():
    x, index = torch.randn(NODES, 6), torch.randint(NODES, (2, EDGES))
    summed = pyg.GINConv(nn.Identity())
    with ga.record_paths() as taken:
        assert_close(Squared(nn.Identity())(x, index), summed((x.square(), x), index))
        assert_close(Doubled(nn.Identity())(x, index), 2 * summed(x, index))
        assert_close(Doubled(nn.Identity())(x.double(), index), 2 * summed(x.double(), index))
    assert [choice.backend for choice in taken] == ["pyg", "numba", "pyg"]


def test_an_explainer_finds_the_same_edges():
    theirs, (_, (x, index)) = pyg.GAT(6, 8, 2, 3, heads=2), plain_input("GINConv")
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    fused.GATConv(1, 1)  # PyG rewrites a class when its first layer is made
    ours, masks = ga.convert(theirs), []
    for model in (ours, theirs):
        torch.manual_seed(0)
        explainer = Explainer(model, GNNExplainer(3), "phenomenon", config, edge_mask_type="object")
        masks.append(explainer(x.detach(), index, target=x[:, :3].detach(), index=0).edge_mask)
    assert_close(*masks)
    assert_same(ours, theirs, x, index)


@pytest.mark.parametrize(
    "model",
    [
        lambda: pyg.GAT(6, 8, 2, heads=2, v2=True),
        lambda: pyg.GIN(6, 8, 2),
        lambda: pyg.GPSConv(6, pyg.TransformerConv(6, 3, 2), heads=2, norm=None),
        lambda: pyg.Sequential("x, i", [(pyg.GCNConv(6, 4), "x, i -> x"), nn.ReLU()]),
        lambda: pyg.GATConv(6, 4),
    ],
)
def test_convert_swaps_the_layers_of_a_trained_copy(model):
    theirs, (_, args) = model(), plain_input("GINConv")
    optimizer = torch.optim.Adam(theirs.parameters(), 0.05)
    for _ in range(3):
        theirs(*args).square().mean().backward()
        optimizer.step()
    ours = ga.convert(theirs)
    assert not any(type(module).__module__.startswith("graphattn") for module in theirs.modules())
    assert_same(ours, theirs, *args)
    assert_same(pickle.loads(pickle.dumps(ga.convert(ours))), theirs, *args)
    fresh = ga.convert(model())
    fresh.load_state_dict(theirs.state_dict())
    assert_same(copy.deepcopy(fresh), theirs, *args)


class Net(nn.Module):
    def __init__(self, library):
        super().__init__()
        torch.manual_seed(1)
        self.first = library.GATConv((-1, -1), 4, heads=2, add_self_loops=False)
        self.second = library.TransformerConv((-1, -1), 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def test_graphs_with_several_kinds_of_node():
    x = {"user": torch.randn(NODES, 6), "item": torch.randn(OTHERS, 4)}
    buys = torch.stack([torch.randint(NODES, (EDGES,)), torch.randint(OTHERS, (EDGES,))])
    index = {("user", "buys", "item"): buys, ("item", "suits", "user"): buys.flip(0)}
    traced = [pyg.to_hetero(Net(library), (list(x), list(index))) for library in (fused, pyg)]
    assert_same(*traced, x, index)
    convs = {kind: pyg.GATv2Conv((-1, -1), 4, add_self_loops=False, bias=False) for kind in index}
    theirs = pyg.HeteroConv(convs)
    assert_same(ga.convert(theirs), theirs, x, index)
    assert_same(ga.convert(traced[1]), traced[1], x, index)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = fused.GCNConv(6, 4), fused.TransformerConv(4, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index), edge_index)


def test_torchscript_gets_pygs_layers():
    model, (_, args) = Scripted(), plain_input("GINConv")
    expected = model(*args)
    assert_close(torch.jit.script(model)(*args), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_dense_graph_on_several_threads(threads, name):
    threads(2)
    options, args = plain_input(name, 300, 70_000)
    options |= {"outputs": 8, "heads": 4} if name in ATTENTION else {"outputs": 64}
    if name == "GCNConv":
        args = args[0], args[1][:, args[1][0] != args[1][1]]
    assert_same(make(fused, name, **options), make(pyg, name, **options), *args, tolerance=5e-3)


@pytest.mark.parametrize(
    "name",
    [name if name == "GATv2Conv" else pytest.param(name, marks=pytest.mark.slow) for name in NAMES],
)
def test_it_compiles_whole_and_once_for_all_sizes(name, recent_compiler):
    torch.compiler.reset()
    options, graphs = plain_input(name)[0], []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours = torch.compile(
        make(fused, name, **options), backend=backend, fullgraph=True, dynamic=True
    )
    for nodes, edges in ((NODES, EDGES), (17, 31)):
        args = plain_input(name, nodes, edges)[1]
        graphs.clear()
        assert_same(ours, make(pyg, name, **options), *args, backends=[])
        assert {"graphattn.cpu_edges" in graph for graph in graphs} == (
            {True} if nodes == NODES else set()
        )
