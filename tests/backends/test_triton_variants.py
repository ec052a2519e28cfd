"""Which calls share compiled kernels and a first-use check. No kernel runs here."""

import pytest
import torch

import graphattn as ga
from graphattn.core.backends import dispatch, fused, triton
from graphattn.core.backends.lowering import lowered
from graphattn.core.backends.triton import blocks
from graphattn.patterns.gallery import GALLERY

if reason := fused.torch_problem():
    pytest.skip(reason, allow_module_level=True)
pytest.importorskip("triton", minversion="3.6")

from graphattn.core.backends.triton import check, tiles
from graphattn.core.backends.triton.cases import TileCase


def edges(nodes):
    index = torch.randint(nodes, (2, 3 * nodes)).unique(dim=1)
    return ga.Graph.from_edge_index(index, nodes, torch.rand(index.shape[1]))


@pytest.fixture
def variants(monkeypatch):
    """The set of all that Triton tells the launches apart by."""
    from triton._C.libtriton import native_specialize_impl as specialise
    from triton.backends.compiler import BaseBackend

    def note(kernel, grid, device, *args, **options):
        kinds = specialise(BaseBackend, args[:-1], False, True, True)
        found.add((kernel.__name__, repr(kinds), args[-1], repr(options)))

    found = set()
    monkeypatch.setattr(tiles, "launch", note)
    monkeypatch.setattr(triton, "_device_problem", lambda device: None)
    return found


@pytest.mark.parametrize(
    ("graph", "op", "options"),
    [
        ("octagon", "dot", {}),
        ("neighbourhood(7)", "dot", {"bias": "relative", "global_tokens": 1, "dropout": 0.5}),
        ("halo", "gcn", {}),
        ("full", "dot", {"bias": None, "masked": True}),
        ("full", "gin", {}),
        (ga.Routed(3), "dot", {"global_tokens": 1}),
        (ga.Routed(3), "gat", {"masked": True}),
        (ga.KNN(3), "dot", {"dropout": 0.1}),
        (edges, "gat", {"masked": True}),
        (edges, "gcn", {}),
        (edges, "dot", {}),
    ],
)
@pytest.mark.parametrize("dim", [20, 32])
def test_no_size_compiles_or_checks_anew(variants, monkeypatch, graph, op, options, dim):
    """The check's cases also launch every kernel that the calls do."""
    options, run, fields, seen = dict(options), dispatch.run, [], []
    masked, leaders = options.pop("masked", False), options.get("global_tokens", 0)

    def record(call, backend):
        own = lowered(call, "triton")
        fields[-1].add(TileCase.fields_like(own))
        return run(call, backend)

    monkeypatch.setattr(dispatch, "run", record)
    for batch, heads, grid in [(1, 1, (2, 3)), (2, 3, (4, 8)), (16, 2, (17, 9))]:
        nodes = leaders + grid[0] * grid[1]
        own = graph(nodes) if graph is edges else graph
        layer = ga.GraphAttention(heads * dim, heads, own, op, backend="triton", **options)
        x = torch.randn(batch, nodes, heads * dim, requires_grad=True)
        fields.append(set())
        layer(x, grid, mask=torch.rand(batch, nodes) < 0.9 if masked else None).sum().backward()
        seen.append(set(variants))
        variants.clear()
    assert seen[0]
    assert seen[0] == seen[1] == seen[2]
    assert fields[0] == fields[1] == fields[2]
    for own in fields[0]:
        check._results(triton.paths(), TileCase(*own), x.device, x.dtype, x.dtype)
    assert seen[0] <= variants


@pytest.mark.parametrize("name", [name for name, make in GALLERY.items() if make().ndim == 2])
@pytest.mark.parametrize("by_sensor", [False, True])
def test_a_pattern_fills_a_third_of_its_blocks(name, by_sensor):
    fill = blocks.fill((GALLERY[name]()._json, (56, 56), (56, 56), 0), by_sensor)
    assert (1 / 6 if name == "cross" else 1 / 3) <= fill <= 1
