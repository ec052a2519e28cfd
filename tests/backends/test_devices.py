"""Nothing assumes the CPU. Tensors without data expose a stray device or a read by the host."""

from types import SimpleNamespace

import pytest
import torch
from cases import call_of, needs_dgl, suited
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphattn as ga
from graphattn.core.backends import dgl, paths
from graphattn.patterns import Pattern
from graphattn.vision.models.presets import PRESETS

GRAPHS = {
    "octagon": lambda: "octagon",
    "full": lambda: "full",
    "sliding": lambda: Pattern.from_ascii("s s H U", border="slide"),
    "topk": lambda: ga.TopK(0.3, calibrate=(4, 4)),
    "topk within": lambda: ga.TopK(0.5, symmetrize="upper", within="octagon"),
    "knn": lambda: ga.KNN(5, dilation=2),
    "routed": lambda: ga.Routed(10),
    "edges": lambda: ga.Graph.from_edge_index(torch.randint(45, (2, 90)), 45),
}


class HostTensors(TorchDispatchMode):
    """Notes each operation that takes or makes a CPU tensor other than a scalar or an empty one."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if any(x.is_cpu and x.ndim and x.numel() for x in tensors):
            self.operations.append(str(function))
        return result


def assert_stays_on_the_device(module, x, **arguments):
    """After the first step, which copies the index tables over, the host takes no part."""
    module(x, **arguments)
    with HostTensors() as host:
        out = module(x, **arguments)
        out.sum().backward()
    assert host.operations == []
    assert out.is_meta
    assert all(p.grad.is_meta for p in module.parameters() if p.requires_grad)


def test_a_stray_tensor_and_a_read_are_noticed():
    x = torch.empty(3, device="meta")
    with HostTensors() as host:
        x[torch.tensor([0, 1])]
    assert host.operations
    with pytest.raises((RuntimeError, NotImplementedError)):
        x.sum().item()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("op", ["dot", "gat", "gcn", "gin"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_the_torch_back_end(graph, op, padded):
    layer = ga.GraphAttention(12, 2, suited(GRAPHS[graph](), op), op, backend="torch").to("meta")
    x = torch.empty(2, 5, 9, 12, device="meta")
    mask = x.new_empty(2, 5, 9, dtype=torch.bool) if padded else None
    assert_stays_on_the_device(layer, x, mask=mask)


@pytest.mark.parametrize("graph", ["octagon", "full", "topk"])
def test_global_tokens_and_a_relative_bias(graph):
    op, bias = ("gat", None) if graph == "topk" else ("dot", "relative")
    layer = ga.GraphAttention(
        12, 2, suited(GRAPHS[graph](), op), op, bias=bias, grid=(5, 9), global_tokens=2
    )
    assert_stays_on_the_device(layer.to("meta"), torch.empty(2, 47, 12, device="meta"))


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset(name):
    with torch.device("meta"):
        model = ga.create_model(name)
    assert_stays_on_the_device(model, torch.empty(2, 3, *PRESETS[name].img_size, device="meta"))


@needs_dgl
def test_cuda_tensors_with_a_dgl_for_the_cpu(monkeypatch):
    monkeypatch.setattr(dgl, "has_cuda", lambda: False)
    v = SimpleNamespace(device=torch.device("cuda:0"), is_cuda=True, shape=(1, 1, 3, 1))
    monkeypatch.setattr(dgl, "Tensor", SimpleNamespace)  # or it is refused as a traced tensor
    call = call_of(ga.Graph.from_edge_index(torch.tensor([[0], [1]]), 3), v)
    with pytest.raises(ValueError, match=r"CPU only.*DGL 2\.3\.0.*install_dgl_cuda\.sh"):
        paths.choose(call, "dgl")
    assert paths.choose(call, "auto") == "torch"
