"""DGL's message passing on edge lists, on a CPU or CUDA.

A graph shared by the batch becomes one sensor → update bipartite graph whose features carry the
batch and the heads. Per-sample graphs become one such graph with a part for each sample and head.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.core.backends import edgewise
from graphattn.core.backends.call import NEGATIVE_SLOPE, Call, Dot, prepared
from graphattn.core.backends.dgl_import import dgl_problem, import_dgl
from graphattn.core.backends.table import Path, Table, custom, edge_lists, never, per_sample, shared
from graphattn.core.backends.torch.edges import (
    dropped,
    edge_terms,
    normalised,
    on_live_edges,
    on_picks,
    plain_coefficients,
)
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.tiles import Tiles
from graphattn.core.scores.traced import on_pairs
from graphattn.core.tensors.private import is_transformed
from graphattn.core.tensors.softmax import log_weights, segment_softmax

Change = Callable[[Tensor], Tensor]


def paths() -> Table:
    return _PATHS


def refusal(call: Call) -> str | None:
    return None  # each path asks `_problem`, so that `auto` imports DGL only where it pays off


def _problem(call: Call) -> str | None:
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


def _on_tiles(call: Call) -> Tensor:
    assert isinstance(call.form, Tiles)
    return _shared(prepared(call), call.form.as_edges(call.v.device))


def _on_edges(call: Call) -> Tensor:
    call = edgewise.expanded(call)
    assert isinstance(call.form, Edges)
    return _shared(prepared(call), call.form)


def _shared(call: Call, form: Edges) -> Tensor:
    (batch, heads), device = call.v.shape[:2], call.v.device
    graph = form.edges.plans.get(
        ("dgl", device), lambda: _bipartite(*form.edge_list(device), form.sensors, form.updates)
    )

    def as_nodes(x: Tensor) -> Tensor:
        return rearrange(x, "b h n d -> n (b h) d").contiguous()

    def as_edges(x: Tensor) -> Tensor:
        return rearrange(x.expand(batch, heads, -1), "b h e -> e (b h) 1")

    if call.primitive == "scores":
        scores = rearrange(_of_nodes(call, graph, as_nodes), "e (b h) 1 -> b h e", b=batch)
        return on_live_edges(call, scores, 0)
    alpha: Tensor | None
    if call.is_custom:
        scores = rearrange(_of_nodes(call, graph, as_nodes), "e (b h) 1 -> b h e", b=batch)
        alpha = as_edges(normalised(call, scores))
    else:
        terms = plain_coefficients(call) if call.primitive == "weighted_sum" else edge_terms(call)
        alpha = _coefficients(call, graph, None if terms is None else as_edges(terms), as_nodes)
    if alpha is not None and call.dropout is not None:
        alpha = as_edges(dropped(call, rearrange(alpha, "e (b h) 1 -> b h e", b=batch)))
    return rearrange(_sum(graph, as_nodes(call.v), alpha), "n (b h) d -> b h n d", b=batch)


def _per_sample(call: Call) -> Tensor:
    call = prepared(call)
    (batch, heads, sensors), updates = call.v.shape[:3], call.form.updates
    exists, weights = call.form.matrices(call.v.device)
    if not call.self_loops:
        exists = exists & ~torch.eye(updates, dtype=torch.bool, device=exists.device)
    exists = exists.expand(batch, heads, updates, sensors)
    part, update, sensor = exists.flatten(0, 1).nonzero(as_tuple=True)
    parts, update = batch * heads, part * updates + update
    graph = _bipartite(part * sensors + sensor, update, parts * sensors, parts * updates)

    def as_nodes(x: Tensor) -> Tensor:
        return rearrange(x, "b h n d -> (b h n) 1 d").contiguous()

    terms = None
    if weights is not None and call.weighted:
        terms = weights.to(call.v.dtype).expand_as(exists)[exists][:, None, None]
        terms = terms if call.primitive == "weighted_sum" else log_weights(terms)
    if (bias := getattr(call.form, "sensor_bias", None)) is not None:
        terms = bias.expand(batch, heads, -1).flatten()[part * sensors + sensor][:, None, None]
    if isinstance(call.score, Dot) and call.score.tables is not None:
        bias = call.form.bias_matrix(call.score.tables).expand_as(exists)[exists][:, None, None]
        terms = bias if terms is None else terms + bias
    alpha: Tensor | None
    if call.is_custom:
        logits, sinks = _of_nodes(call, graph, as_nodes).flatten(), call.sinks
        if call.score_mod is not None:
            indices = part // heads, part % heads, update % updates, sensor
            logits = on_pairs(call.score_mod, logits, exists[exists], *indices)
        logits = logits if terms is None else logits + terms.flatten()
        sinks = None if sinks is None else sinks.repeat(batch).repeat_interleave(updates)
        alpha = segment_softmax(logits, update, parts * updates, sinks)[:, None, None]
    else:
        alpha = _coefficients(call, graph, terms, as_nodes)
    if alpha is not None and (dropout := call.dropout) is not None:
        keys = dropout.update_keys.flatten()[update], dropout.sensor_keys[sensor]
        alpha = dropout.applied(alpha.flatten(), *keys)[:, None, None]
    out = _sum(graph, as_nodes(call.v), alpha)
    return rearrange(out, "(b h n) 1 d -> b h n d", b=batch, h=heads)


def _coefficients(call: Call, graph: Any, terms: Tensor | None, as_nodes: Change) -> Tensor | None:
    """`terms` are the weights of a plain sum, or else what to add to each edge's score."""
    if call.primitive == "weighted_sum":
        return terms
    logits = _of_nodes(call, graph, as_nodes)
    if terms is None:
        return _softmax(graph, logits)
    dead = terms == -math.inf  # DGL gives NaN to a node whose scores are all −∞
    alpha = _softmax(graph, torch.where(dead, _dead_scores(graph, dead), logits + terms))
    return alpha.masked_fill(dead, 0)


def _dead_scores(graph: Any, dead: Tensor) -> Tensor:
    """−∞, but 0 on the edges into a node that has only dead ones."""
    alive = import_dgl().ops.copy_e_sum(graph, (~dead).float().contiguous()) > 0
    return torch.where(alive[graph.edges()[1]], -math.inf, 0)


def _of_nodes(call: Call, graph: Any, as_nodes: Change) -> Tensor:
    """The part of the scores that comes from the nodes at the two ends."""
    ops = import_dgl().ops
    score: Any = call.score
    if score.kind == "dot":
        products: Tensor = ops.u_dot_v(graph, as_nodes(score.k), as_nodes(score.q * score.scale))
        return products
    if score.kind == "leaky":
        sums = ops.u_add_v(graph, as_nodes(score.k), as_nodes(score.q))
        leaky = score.of_sums(rearrange(sums, "e (b h) d -> b h e d", h=call.heads))
        return rearrange(leaky, "b h e -> e (b h) 1")
    if score.kind == "additive":
        ends = as_nodes(score.sensor[..., None]), as_nodes(score.update[..., None])
        return F.leaky_relu(ops.u_add_v(graph, *ends), NEGATIVE_SLOPE)
    return call.v.new_zeros(())


def _sum(graph: Any, v: Tensor, alpha: Tensor | None) -> Tensor:
    ops = import_dgl().ops
    out: Tensor = (
        ops.copy_u_sum(graph, v) if alpha is None else ops.u_mul_e_sum(graph, v, alpha.contiguous())
    )
    return out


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


def _softmax(graph: Any, logits: Tensor) -> Tensor:
    alpha: Tensor = _Softmax.apply(graph, logits)
    return alpha


def _bipartite(sensor: Tensor, update: Tensor, sensors: int, updates: int) -> Any:
    edges = {("sensor", "informs", "update"): (sensor.clone(), update.clone())}
    return import_dgl().heterograph(edges, {"sensor": sensors, "update": updates})


_PATHS = {
    **edge_lists(Path(_on_edges, _problem)),
    **shared("tiles", Path(_on_tiles, _problem, never)),
    **per_sample("mask", Path(_per_sample, _problem, never)),
    **per_sample("ranked", Path(_per_sample, _problem, never)),
    **per_sample("within", Path(lambda call: _on_edges(on_picks(call)), _problem, never)),
    **per_sample("chosen", Path(_per_sample, _problem, never)),
    **custom(Path(_on_edges, _problem), "edges"),
    **custom(Path(_on_tiles, _problem, never), "tiles"),
    **custom(Path(_per_sample, _problem, never), "mask", "chosen"),
}
