"""DGL's message passing on edge lists, on a CPU or CUDA.

An edge list becomes one sensor → update bipartite graph whose features carry the batch and the
heads. Graphs that differ by sample are first joined into one list.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.core.backends import edgewise
from graphattn.core.backends.call import NEGATIVE_SLOPE, Call, prepared
from graphattn.core.backends.dgl_import import dgl_problem, import_dgl
from graphattn.core.backends.table import Path, Table, never
from graphattn.core.backends.torch.edges import (
    dropped,
    edge_terms,
    normalised,
    on_live_edges,
    plain_coefficients,
)
from graphattn.core.forms.lists import as_edges
from graphattn.core.tensors.private import is_transformed


def paths() -> Table:
    return _PATHS


def refusal(call: Call) -> str | None:
    return None  # each path asks `_problem`, so that `auto` imports DGL only where it pays off


def _problem(call: Call) -> str | None:
    if call.with_lse:
        return "it gives no log-sum-exp"
    if torch.compiler.is_compiling() or type(call.v) not in (Tensor, nn.Parameter):
        return "DGL cannot be traced by torch.compile or torch.export"
    if is_transformed():
        return "DGL does not support forward-mode derivatives or torch.func transforms"
    if call.v.device.type not in ("cpu", "cuda"):
        return f"DGL runs on the CPU and on CUDA, got {call.v.device}"
    if problem := dgl_problem():
        return problem
    if call.v.is_cuda and not has_cuda():
        return (
            f"the tensors are on {call.v.device} but this DGL is built for the CPU only. Install "
            "conda-forge's CUDA 12 build of DGL 2.3.0 with torch 2.3.1: in graphattn's source, "
            '`scripts/install_dgl_cuda.sh FOLDER` makes that environment. Or use backend="torch"'
        )
    device = call.v.device
    if call.v.is_cuda and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return "DGL's kernels run on the default CUDA stream, and another one is current"
    return None


@functools.cache
def has_cuda() -> bool:
    try:
        import_dgl().graph(([0], [0])).to("cuda")
    except Exception:
        return False
    return True


def _run(call: Call) -> Tensor:
    batch, device = call.v.shape[0], call.v.device
    if not call.form.shared:
        return _run(edgewise.flattened(call)).view(batch, call.heads, call.form.updates, -1)
    call = prepared(edgewise.expanded(call))
    form = as_edges(call.form, device)
    graph = form.edges.plans.get(
        ("dgl", device), lambda: _bipartite(*form.edge_list(device), form.sensors, form.updates)
    )
    if call.primitive == "scores":
        return on_live_edges(call, _by_plane(call, _of_nodes(call, graph)), 0)
    alpha = (
        plain_coefficients(call) if call.primitive == "weighted_sum" else _attention(call, graph)
    )
    alpha = _by_edge(call, dropped(call, alpha)).contiguous()
    out: Tensor = import_dgl().ops.u_mul_e_sum(graph, _by_node(call.v), alpha)
    return rearrange(out, "n (b h) d -> b h n d", b=batch)


def _by_node(x: Tensor) -> Tensor:
    return rearrange(x, "b h n d -> n (b h) d").contiguous()


def _by_edge(call: Call, x: Tensor) -> Tensor:
    return rearrange(x.expand(call.v.shape[0], call.heads, -1), "b h e -> e (b h) 1")


def _by_plane(call: Call, x: Tensor) -> Tensor:
    return rearrange(x, "e (b h) 1 -> b h e", h=call.heads)


def _attention(call: Call, graph: Any) -> Tensor:
    """`(batch, heads, edges)`: the softmax."""
    logits = _of_nodes(call, graph)
    if call.is_custom:
        return normalised(call, _by_plane(call, logits))
    if (terms := edge_terms(call)) is None:
        return _by_plane(call, _Softmax.apply(graph, logits))
    terms = _by_edge(call, terms)
    dead = terms == -math.inf  # DGL gives NaN to a node whose scores are all −∞
    alpha = _Softmax.apply(graph, torch.where(dead, _dead_scores(graph, dead), logits + terms))
    return _by_plane(call, alpha.masked_fill(dead, 0))


def _dead_scores(graph: Any, dead: Tensor) -> Tensor:
    """−∞, but 0 on the edges into a node that has only dead ones."""
    alive = import_dgl().ops.copy_e_sum(graph, (~dead).float().contiguous()) > 0
    return torch.where(alive[graph.edges()[1]], -math.inf, 0)


def _of_nodes(call: Call, graph: Any) -> Tensor:
    """The part of the scores that comes from the nodes at the two ends."""
    ops = import_dgl().ops
    score: Any = call.score
    if score.kind == "dot":
        products: Tensor = ops.u_dot_v(graph, _by_node(score.k), _by_node(score.q * score.scale))
        return products
    if score.kind == "leaky":
        sums = ops.u_add_v(graph, _by_node(score.k), _by_node(score.q))
        leaky = score.of_sums(rearrange(sums, "e (b h) d -> b h e d", h=call.heads))
        return _by_edge(call, leaky)
    if score.kind == "additive":
        ends = _by_node(score.sensor[..., None]), _by_node(score.update[..., None])
        return F.leaky_relu(ops.u_add_v(graph, *ends), NEGATIVE_SLOPE)
    return call.v.new_zeros(())


class _Softmax(torch.autograd.Function):
    """DGL's softmax over the edges into each node. Its own backward has no true derivative."""

    @staticmethod
    def forward(ctx: Any, graph: Any, logits: Tensor) -> Tensor:
        alpha: Tensor = import_dgl().ops.edge_softmax(graph, logits.contiguous())
        ctx.graph = graph
        ctx.save_for_backward(alpha)
        return alpha

    @staticmethod
    def backward(ctx: Any, d_alpha: Tensor) -> tuple[None, Tensor]:
        (alpha,) = ctx.saved_tensors
        weighted = (alpha * d_alpha).contiguous()
        mean = import_dgl().ops.copy_e_sum(ctx.graph, weighted)
        return None, weighted - alpha * mean.index_select(0, ctx.graph.edges()[1])


def _bipartite(sensor: Tensor, update: Tensor, sensors: int, updates: int) -> Any:
    edges = {("sensor", "informs", "update"): (sensor.clone(), update.clone())}
    return import_dgl().heterograph(edges, {"sensor": sensors, "update": updates})


_PATHS = {
    "blocks": Path(_run, _problem, never),
    "edges": Path(_run, _problem),
    "ranked": Path(_run, _problem, never),
}
