"""Tile graphs as a gather and a batch of small matrix products."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, prepared
from graphattn.backends.fused import is_exporting, is_transformed
from graphattn.graphs.numerics import masked_softmax
from graphattn.graphs.tables import Group
from graphattn.graphs.tiles import TileGraph


def run(call: Call, graph: TileGraph) -> Tensor:
    if isinstance(call.scores, Dot) and _suits_sdpa(call, call.scores, graph):
        return _sdpa(call, call.scores)
    call = prepared(call)
    outputs = []
    for index, group in enumerate(graph.groups(call.v.device)):
        alpha = F.dropout(_coefficients(call, group, index), call.dropout)
        outputs.append((alpha @ _gather(call.v, group.sensor)).flatten(2, 3))
    out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
    out = out.index_select(2, graph.slot_of_node(call.v.device))
    return out if graph.mask is None else out.masked_fill(~graph.mask[:, None, :, None], 0)


def _coefficients(call: Call, group: Group, index: int) -> Tensor:
    """`(batch, heads, tiles, update cells, sensor cells)`, or broadcastable to it."""
    scores = call.scores
    heard = group.sensor >= 0
    if call.graph.mask is not None:
        heard = heard & call.graph.mask[:, None, group.sensor.clamp(min=0)]
    heard = heard[..., None, :]
    if isinstance(scores, Dot):
        q, k = _gather(scores.q, group.update), _gather(scores.k, group.sensor)
        logits = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        if scores.biases is not None and (bias := scores.biases[index]) is not None:
            logits = logits + (bias if bias.shape[1] == 1 else bias[:, group.variant])
        return masked_softmax(logits, heard)
    if isinstance(scores, Additive):
        update = _gather(scores.update[..., None], group.update)
        sensor = _gather(scores.sensor[..., None], group.sensor).transpose(-2, -1)
        return masked_softmax(F.leaky_relu(update + sensor, NEGATIVE_SLOPE), heard)
    counted = group.update[:, :, None] != group.sensor[:, None, :]
    return (heard & (counted | call.self_loops)).to(call.v.dtype)


def _gather(x: Tensor, table: Tensor) -> Tensor:
    """`(batch, heads, *table, dim)`. Absent cells read zeros, so that no NaN travels by them."""
    rows = F.pad(x, (0, 0, 1, 0)).index_select(2, table.flatten() + 1)
    return torch.unflatten(rows, 2, tuple(table.shape))


def _suits_sdpa(call: Call, scores: Dot, graph: TileGraph) -> bool:
    """Whether this is ordinary attention, for which torch has fused kernels."""
    if graph.pattern or graph.mask is not None or is_transformed():
        return False
    # With a bias, the passes of the ONNX exporter disagree about the strides of SDPA's result.
    if scores.biases is not None and (graph.global_tokens or is_exporting()):
        return False
    return call.v.shape[0] != 0


def _sdpa(call: Call, scores: Dot) -> Tensor:
    dtype = call.v.dtype
    bias = None if scores.biases is None else scores.biases[0]
    bias = None if bias is None else bias.transpose(0, 1).to(dtype)
    q, k = scores.q.to(dtype), scores.k.to(dtype)
    return F.scaled_dot_product_attention(q, k, call.v, bias, call.dropout)
