"""Whole layers of `graphattn.pyg` against PyG's own, eager and compiled."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.bench import edge_lists
from graphattn.bench.contest import OURS, Contest, Contestant, Setup, Table
from graphattn.errors import InputError

try:
    import torch_geometric.nn as pyg
    from torch_geometric.utils import to_torch_csr_tensor

    from graphattn.fronts.pyg.conversion import swapped
except ModuleNotFoundError:
    raise InputError("this table needs PyG: pip install 'graphattn[pyg]'") from None

EDGE_DIM = 8
_ATTENTION = ("GATConv", "GATv2Conv", "TransformerConv")
_PLAIN = [(name, False) for name in (*_ATTENTION, "GCNConv", "GINConv")]
_WITH_FEATURES = [(name, True) for name in _ATTENTION]


def table(target: str, setup: Setup) -> Table:
    setup.takes(target, "edges", "heads", "head_dim")
    if setup.backend != "auto":
        raise InputError(f"--backend does not apply to {target}; leave it out")
    rows: dict[str, Callable[[], Contest]] = {}
    layers = [*_PLAIN, _WITH_FEATURES[-1]]
    graphs = [(path.stem, edge_lists.read_edges(path), layers) for path in setup.edges]
    graphs.append(("molecules", edge_lists.molecules(128), _WITH_FEATURES + _PLAIN[3:]))
    for graph, index, layers in graphs:
        for name, features in layers:
            row = f"{graph}, {name}" + f" with {EDGE_DIM} edge features" * features
            rows[row] = functools.partial(_contest, row, setup, index, name, features)
    return rows


def _contest(row: str, setup: Setup, index: Tensor, name: str, features: bool) -> Contest:
    """Our layers keep nothing of an `edge_index`, so each call sorts it as if it were new."""
    heads, head_dim, nodes = setup.heads or 4, setup.head_dim or 16, int(index.max()) + 1
    dim, index = heads * head_dim, index.to(setup.device).contiguous()
    theirs = _layer(name, heads, head_dim, features).to(setup.device, setup.dtype)
    x = setup.random(nodes, dim)
    attributes = [setup.random(index.shape[1], EDGE_DIM).detach()] * features

    def contestant(
        label: str, layer: nn.Module, edges: Tensor, compiled: bool = False
    ) -> Contestant:
        run = torch.compile(layer, dynamic=False) if compiled else layer
        # No score depends on the bias of TransformerConv's keys, so its gradient is mere rounding.
        leaves = [x, *(p for key, p in layer.named_parameters() if key != "lin_key.bias")]
        return Contestant(label, lambda: run(x, edges, *attributes), leaves, compiled=compiled)

    torch.compiler.reset()
    contestants = [
        contestant(OURS, swapped(theirs), index),
        contestant("PyG", theirs, index),
        contestant("PyG, compiled", theirs, index, compiled=True),
    ]
    if name == "GCNConv" and row.partition(",")[0] != "molecules":
        cached: Any = copy.deepcopy(theirs)
        cached.cached = True
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
            matrix = to_torch_csr_tensor(index.flip(0), size=(nodes, nodes)).to(setup.dtype)
        contestants.append(contestant("PyG, cached CSR", cached, matrix))
    title = f"{row}, {nodes:,} nodes, {index.shape[1]:,} edges, {heads} heads of {head_dim}"
    return Contest(title, contestants, tolerance=1e-3, rounds=3)


def _layer(name: str, heads: int, head_dim: int, features: bool) -> nn.Module:
    dim = heads * head_dim
    layer: nn.Module
    if name == "GINConv":
        layer = pyg.GINConv(nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim)))
    elif name == "GCNConv":
        layer = pyg.GCNConv(dim, dim)
    else:
        layer = getattr(pyg, name)(dim, head_dim, heads, edge_dim=EDGE_DIM if features else None)
    return layer
