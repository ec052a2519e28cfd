"""Contests of attention alone, with no projections: on a pattern, on Top-k or on an edge list."""

import functools
import importlib.util
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.bench import edge_peers, pattern_peers
from graphattn.bench.contest import OURS, Contest, Contestant, Setup, describe
from graphattn.core.backends.call import NEGATIVE_SLOPE
from graphattn.core.forms.picking import picks
from graphattn.core.forms.ranked import MIN_WEIGHT
from graphattn.core.forms.tables import kernel_shapes
from graphattn.core.graphs import scope
from graphattn.core.graphs.builders import TopK
from graphattn.core.graphs.given import pattern_form
from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.gcn import GCN
from graphattn.core.operators.primitives import attention, softmax_sum, weighted_sum
from graphattn.errors import InputError, check_choice
from graphattn.patterns import Pattern

GRIDS = {1: (3136,), 2: (56, 56), 3: (4, 28, 28)}
TOPK_SHARE = 0.45
TOPK_TOLERANCE = 5e-3  # the order of summation alone flips a near-tie in a few rows


def pattern_core(name: str, pattern: Pattern, setup: Setup) -> Contest:
    graph = pattern_form(pattern, setup.grid_or(GRIDS[pattern.ndim]), None, 0)
    batch, heads, head_dim = setup.batch or 8, setup.heads or 3, setup.head_dim or 32
    q, k, v = (setup.random(batch, heads, graph.updates, head_dim) for _ in range(3))
    biases = [
        setup.random(heads, *shape[1:], dtype=torch.float32)
        for shape in kernel_shapes(graph.laid)
        if setup.bias
    ]
    leaves = (q, k, v, *biases)

    def ours(label: str, backend: str) -> Contestant:
        laid = Graph(graph)
        return Contestant(label, lambda: attention(q, k, v, laid, biases or None, backend), leaves)

    def peer(attend: pattern_peers.Attend) -> Tensor:
        return attend(q, k, v, torch.cat([b.flatten(1) for b in biases], 1) if biases else None)

    peers = [
        Contestant(label, functools.partial(peer, attend), leaves, compiled="compiled" in label)
        for label, attend in pattern_peers.peers(pattern, graph, setup.device).items()
    ]
    title = describe(name, graph.grid, batch, heads, head_dim) + (", with bias" if biases else "")
    return Contest(title, [ours(OURS, setup.backend), *peers, ours("DGL", "dgl")])


def _dense_gha(
    q: Tensor, k: Tensor, v: Tensor, s: Tensor, t: Tensor, shift: Tensor, gain: Tensor
) -> Tensor:
    """GHA's core on dense matrices, in as few passes as plain PyTorch allows."""
    nodes = q.shape[2]
    logits = ((q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)).float()
    chosen = logits.detach().topk(picks(TOPK_SHARE, nodes), sorted=False).indices
    picked = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, chosen, True)
    picked.diagonal(dim1=-2, dim2=-1).fill_(True)
    own = logits.softmax(-1) * picked
    weights = torch.addcmul(shift * gain, torch.maximum(own, own.transpose(-2, -1)), gain * nodes)
    scores = F.leaky_relu(s[..., None] + t[..., None, :], NEGATIVE_SLOPE)
    scores = scores + weights.clamp(min=MIN_WEIGHT).log()
    alpha = torch.where(picked | picked.transpose(-2, -1), scores, -math.inf).softmax(-1)
    return alpha.to(v.dtype) @ v


def topk_core(setup: Setup) -> Contest:
    grid = setup.grid_or((16, 16))
    batch, heads, head_dim = setup.batch or 16, setup.heads or 3, setup.head_dim or 64
    builder = TopK(TOPK_SHARE, calibrate=grid).to(setup.device)
    q, k, v = (setup.random(batch, heads, math.prod(grid), head_dim) for _ in range(3))
    s, t = (setup.random(*v.shape[:3], dtype=torch.float32) for _ in range(2))
    leaves = (q, k, v, s, t, *builder.parameters())

    def ours(backend: str) -> Tensor:
        return softmax_sum(builder(q, k, grid), v, additive=(s, t), backend=backend)

    def ordinary() -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)

    contestants = [
        Contestant(OURS, lambda: ours(setup.backend), leaves),
        Contestant("dense PyTorch", lambda: _dense_gha(*leaves), leaves),
        Contestant("DGL", lambda: ours("dgl"), leaves),
        Contestant("ordinary SDPA", ordinary, (q, k, v), same_result=False),
    ]
    what = f"Top-k + GAT core, k = {picks(TOPK_SHARE, math.prod(grid))}"
    return Contest(describe(what, grid, batch, heads, head_dim), contestants, TOPK_TOLERANCE)


def edge_core(name: str, edge_index: Tensor, setup: Setup) -> Contest:
    """All contestants read the same `(nodes, batch·heads, dim)`, as a layer would make them."""
    op, nodes = setup.op or "dot", int(edge_index.max()) + 1
    check_choice("operator for an edge list", op, ("dot", "gat", "gcn", "gin"))
    if setup.dropout and op in ("gcn", "gin"):
        raise InputError(f"{op} has no attention to drop, got --dropout {setup.dropout}")
    batch, heads, head_dim = setup.batch or 1, setup.heads or 4, setup.head_dim or 16
    widths = {"dot": (head_dim, head_dim), "gat": (1, 1)}.get(op, ())
    leaves = [setup.random(nodes, batch * heads, width) for width in (*widths, head_dim)]
    graph = Graph.from_edge_index(edge_index.to(setup.device), nodes)
    sensor, update = graph.edges()
    what = f"{op} on {name}, {len(sensor):,} edges"
    mask = setup.padding(1, nodes)
    live = sensor != update if op == "gin" else torch.ones_like(sensor, dtype=torch.bool)
    if mask is not None:
        graph, live = graph.masked(mask), live & mask[0, sensor] & mask[0, update]
    gcn = GCN(heads, head_dim)

    def operator() -> Tensor:
        *ends, v = (x.unflatten(1, (batch, heads)).permute(1, 2, 0, 3) for x in leaves)
        if op == "dot":
            return softmax_sum(graph, v, dot=(ends[0], ends[1]))
        if op == "gat":
            return softmax_sum(graph, v, additive=(ends[0].squeeze(3), ends[1].squeeze(3)))
        return (
            gcn.forward(graph, v, v, v) if op == "gcn" else weighted_sum(graph, v, self_loops=False)
        )

    def ours(backend: str) -> Tensor:
        out = scope.within(scope.Scope(backend, setup.dropout), operator)
        return out.permute(2, 0, 1, 3).flatten(1, 2)

    def peer(label: str, plan: Callable[[Tensor, Tensor, int], edge_peers.Run]) -> Contestant:
        """It draws its own dropout, and its graph has lost the padding's edges beforehand."""
        ready = functools.cache(lambda: plan(sensor[live], update[live], nodes))
        return Contestant(
            label, lambda: ready()(op, leaves, setup.dropout), leaves, not setup.dropout
        )

    contestants = [
        Contestant(OURS, lambda: ours(setup.backend), leaves),
        peer("DGL", edge_peers.dgl),
    ]
    if importlib.util.find_spec("torch_geometric"):
        contestants.append(peer("PyG", edge_peers.pyg))
    if setup.dropout:
        contestants.append(Contestant("the same on plain PyTorch", lambda: ours("torch"), leaves))
    title = describe(what, (nodes,), batch, heads, head_dim) + setup.extras()
    return Contest(title, contestants)
