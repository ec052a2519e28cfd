"""DGL's message passing on edge lists, on a CPU or CUDA.

A graph shared by the batch becomes one sensor → update bipartite graph whose features carry the
batch and the heads. Per-sample graphs become one batched graph with a part a sample and head.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from graphattn.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, prepared
from graphattn.backends.torch.edges import edge_terms, plain_coefficients
from graphattn.graphs.caching import planned
from graphattn.graphs.dgl_import import dgl_problem, import_dgl
from graphattn.graphs.edges import EdgeGraph
from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import log_weights
from graphattn.graphs.tiles import TileGraph, tile_graph


def refusal(call: Call) -> str | None:
    if torch.compiler.is_compiling() or type(call.v) not in (Tensor, torch.nn.Parameter):
        return "DGL cannot be traced by torch.compile or torch.export"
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


def run(call: Call) -> Tensor:
    call = prepared(call)
    return _per_sample(call) if call.graph.per_sample else _shared(call)


def _shared(call: Call) -> Tensor:
    batch, heads = call.v.shape[:2]
    terms = plain_coefficients(call) if call.scores is None else edge_terms(call)
    if terms is not None:
        terms = rearrange(terms.expand(batch, heads, -1), "b h e -> e (b h) 1")
    out = _pass_messages(
        call,
        _bipartite(call.graph, call.v.device),
        terms,
        lambda x: rearrange(x, "b h n d -> n (b h) d"),
    )
    return rearrange(out, "n (b h) d -> b h n d", b=batch)


def _per_sample(call: Call) -> Tensor:
    batch, heads, nodes = call.v.shape[:3]
    exists, weights = call.graph.dense(call.v.device)
    if not call.self_loops:
        exists = exists & ~torch.eye(nodes, dtype=torch.bool, device=exists.device)
    exists = exists.expand(batch, heads, nodes, nodes)
    part, update, sensor = exists.flatten(0, 1).nonzero(as_tuple=True)
    graph = import_dgl().graph(
        (part * nodes + sensor, part * nodes + update), num_nodes=batch * heads * nodes
    )
    graph.set_batch_num_nodes(part.new_full((batch * heads,), nodes))
    graph.set_batch_num_edges(exists.sum((-2, -1)).flatten())
    terms = None
    if weights is not None and not isinstance(call.scores, Dot):
        terms = weights.to(call.v.dtype).expand_as(exists)[exists][:, None, None]
        terms = terms if call.scores is None else log_weights(terms)
    out = _pass_messages(call, graph, terms, lambda x: rearrange(x, "b h n d -> (b h n) 1 d"))
    return rearrange(out, "(b h n) 1 d -> b h n d", b=batch, h=heads)


def _pass_messages(
    call: Call, graph: Any, terms: Tensor | None, as_nodes: Callable[[Tensor], Tensor]
) -> Tensor:
    """`terms` are the weights of a plain sum, or else what to add to each edge's score."""
    ops, scores, alpha = import_dgl().ops, call.scores, terms

    def features(x: Tensor) -> Tensor:
        return as_nodes(x if x.ndim == 4 else x[..., None]).contiguous()

    if isinstance(scores, Dot):
        q = scores.q / math.sqrt(scores.q.shape[-1])
        alpha = _softmax(graph, ops.u_dot_v(graph, features(scores.k), features(q)), terms)
    elif isinstance(scores, Additive):
        sums = ops.u_add_v(graph, features(scores.sensor), features(scores.update))
        alpha = _softmax(graph, F.leaky_relu(sums, NEGATIVE_SLOPE), terms)
    if alpha is None:
        out: Tensor = ops.copy_u_sum(graph, features(call.v))
    else:
        out = ops.u_mul_e_sum(graph, features(call.v), F.dropout(alpha, call.dropout).contiguous())
    return out


def _softmax(graph: Any, logits: Tensor, terms: Tensor | None) -> Tensor:
    softmax: Callable[[Any, Tensor], Tensor] = import_dgl().ops.edge_softmax
    if terms is None:
        return softmax(graph, logits)
    dead = terms == -math.inf  # DGL gives NaN to a node whose scores are all −∞
    logits = (logits + terms).masked_fill(dead, torch.finfo(logits.dtype).min / 2)
    return softmax(graph, logits.contiguous()).masked_fill(dead, 0)


def _bipartite(graph: Graph, device: torch.device) -> Any:
    if isinstance(graph, TileGraph):
        return _of_tiles(graph.pattern, graph.grid, graph.global_tokens, device)
    assert isinstance(graph, EdgeGraph)
    if ("dgl", device) not in graph.copies:
        graph.copies["dgl", device] = _of_edges(graph, device)
    return graph.copies["dgl", device]


@planned
def _of_tiles(pattern: str, grid: tuple[int, ...], global_tokens: int, device: torch.device) -> Any:
    return _of_edges(tile_graph(pattern, grid, global_tokens), device)


def _of_edges(graph: Graph, device: torch.device) -> Any:
    edges = tuple(nodes.clone() for nodes in graph.edge_list(device))
    counts = {"sensor": graph.nodes, "update": graph.nodes}
    return import_dgl().heterograph({("sensor", "informs", "update"): edges}, counts)
