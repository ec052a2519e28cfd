"""Edge lists as a gather and a scatter."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, prepared
from graphattn.graphs.numerics import log_weights
from graphattn.graphs.tiles import TileGraph


def run(call: Call) -> Tensor:
    call = prepared(call)
    sensor, update = call.graph.edge_list(call.v.device)
    messages = F.dropout(coefficients(call), call.dropout)[..., None] * call.v[:, :, sensor]
    return torch.zeros_like(call.v).scatter_add(2, update[:, None].expand_as(messages), messages)


def coefficients(call: Call) -> Tensor:
    """`(…, edges)`: how much of its sensor's value each edge carries."""
    sensor, update = call.graph.edge_list(call.v.device)
    scores = call.scores
    if isinstance(scores, Dot):
        q, k = scores.q[:, :, update], scores.k[:, :, sensor]
        logits = (q * k).sum(-1) / math.sqrt(q.shape[-1])
    elif isinstance(scores, Additive):
        logits = F.leaky_relu(
            scores.update[..., update] + scores.sensor[..., sensor], NEGATIVE_SLOPE
        )
    else:
        return plain_coefficients(call)
    terms = edge_terms(call)
    return _softmax(logits if terms is None else logits + terms, update, call.graph.nodes)


def plain_coefficients(call: Call) -> Tensor:
    """`(…, edges)`: the weights of a plain sum, 0 on the edges that it leaves out."""
    graph, v = call.graph, call.v
    sensor, update = graph.edge_list(v.device)
    weights = v.new_ones(len(sensor)) if graph.weights is None else graph.weights.to(v)
    weights = weights if call.self_loops else weights * (sensor != update)
    live = graph.live_edges(v.device)
    return weights if live is None else weights * live


def edge_terms(call: Call) -> Tensor | None:
    """`(…, edges)` to add to the scores: bias or log weights, and −∞ on the edges of padding."""
    graph, scores, terms = call.graph, call.scores, None
    if isinstance(scores, Dot) and scores.biases is not None:
        assert isinstance(graph, TileGraph)
        terms = graph.edge_bias(scores.biases)
    elif isinstance(scores, Additive) and graph.weights is not None:
        terms = log_weights(graph.weights.to(call.v))
    if (live := graph.live_edges(call.v.device)) is None:
        return terms
    return torch.where(live, call.v.new_zeros(()) if terms is None else terms, -math.inf)


def _softmax(logits: Tensor, update: Tensor, nodes: int) -> Tensor:
    """A softmax over the edges into each node."""
    index = update.expand_as(logits)
    lowest = logits.new_full((*logits.shape[:-1], nodes), torch.finfo(logits.dtype).min)
    peak = lowest.scatter_reduce(-1, index, logits.detach(), "amax")
    raised = (logits - peak[..., update]).exp()
    total = torch.zeros_like(lowest).scatter_add(-1, index, raised)
    return raised / total.masked_fill(total == 0, 1)[..., update]
