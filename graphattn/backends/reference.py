"""Dense matrices that read like the equations. Every other back end must agree with this one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, prepared
from graphattn.graphs.graph import MAX_DENSE_NODES, Dense
from graphattn.graphs.numerics import log_weights, masked_softmax
from graphattn.graphs.tiles import TileGraph


def refusal(call: Call) -> str | None:
    if call.graph.nodes > MAX_DENSE_NODES:
        return (
            f"its dense matrices take at most {MAX_DENSE_NODES:,} nodes, got {call.graph.nodes:,}"
        )
    return None


def run(call: Call) -> Tensor:
    call = prepared(call)
    alpha = coefficients(call, call.graph.dense(call.v.device))
    return F.dropout(alpha, call.dropout) @ call.v


def coefficients(call: Call, dense: Dense) -> Tensor:
    """`α[…, i, j]`: how much of `vⱼ` node `i` receives."""
    scores, (exists, weights) = call.scores, dense
    weights = None if weights is None else weights.to(call.v.dtype)
    if isinstance(scores, Dot):
        logits = scores.q @ scores.k.transpose(-2, -1) / math.sqrt(scores.q.shape[-1])
        if scores.biases is not None:
            assert isinstance(call.graph, TileGraph)
            sensor, update = call.graph.edge_list(call.v.device)
            bias = logits.new_zeros(logits.shape[1:])
            bias[:, update, sensor] = call.graph.edge_bias(scores.biases)
            logits = logits + bias
        return masked_softmax(logits, exists)
    if isinstance(scores, Additive):
        logits = F.leaky_relu(
            scores.update[..., None] + scores.sensor[..., None, :], NEGATIVE_SLOPE
        )
        return masked_softmax(logits if weights is None else logits + log_weights(weights), exists)
    if not call.self_loops:
        node = torch.arange(call.graph.nodes, device=call.v.device)
        exists = exists & (node != node[:, None])
    return exists.to(call.v.dtype) if weights is None else torch.where(exists, weights, 0)
