"""Edge lists as a gather and a scatter."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends import edgewise
from graphattn.core.backends.call import NEGATIVE_SLOPE, Call, prepared
from graphattn.core.backends.modifying import modified, sinks_of
from graphattn.core.forms.biases import bias_on_edges
from graphattn.core.tensors.softmax import log_weights, segment_softmax


def run(call: Call) -> Tensor:
    call = prepared(edgewise.expanded(call))
    if call.primitive == "scores":
        return on_live_edges(call, _of_nodes(call), 0)
    sensor, update = call.form.edge_list(call.v.device)
    messages = dropped(call, coefficients(call))[..., None] * call.v[:, :, sensor]
    zeros = messages.new_zeros(*messages.shape[:2], call.form.updates, messages.shape[-1])
    return zeros.scatter_add(2, update[:, None].expand_as(messages), messages)


def coefficients(call: Call) -> Tensor:
    """`(…, edges)`: how much of its sensor's value each edge carries."""
    if call.primitive == "weighted_sum":
        return plain_coefficients(call)
    return normalised(call, _of_nodes(edgewise.expanded(call)))


def normalised(call: Call, scores: Tensor) -> Tensor:
    """The softmax, from the part of the scores that comes from the nodes."""
    (sensor, update), terms = call.form.edge_list(call.v.device), edge_terms(call)
    if call.score_mod is not None:
        live = torch.ones_like(sensor, dtype=torch.bool) if terms is None else terms != -math.inf
        scores = modified(call, scores, live, update, sensor)
    logits = scores if terms is None else scores + terms
    return segment_softmax(logits, update, call.form.updates, sinks_of(call, 3))


def plain_coefficients(call: Call) -> Tensor:
    """`(…, edges)`: the weights of a plain sum, 0 on the edges that it leaves out."""
    sensor, update = call.form.edge_list(call.v.device)
    weights = call.score.on_edges
    weights = call.form.edge_weights(call.v.device) if weights is None else weights
    weights = call.v.new_ones(len(sensor)) if weights is None else weights.to(call.v.dtype)
    weights = weights if call.self_loops else torch.where(sensor != update, weights, 0)
    return on_live_edges(call, weights, 0)


def edge_terms(call: Call) -> Tensor | None:
    """`(…, edges)`: the edges' own part of the scores, and −∞ on those of padding."""
    score: Any = call.score
    terms: Tensor | None = None
    if score.kind == "dot" and score.tables is not None:
        terms = bias_on_edges(call.form, score.tables)
    elif call.weighted and (weights := call.form.edge_weights(call.v.device)) is not None:
        terms = log_weights(weights.to(call.v.dtype))
    if score.on_edges is not None:
        terms = score.on_edges if terms is None else terms + score.on_edges
    if not call.form.masked:
        return terms
    return on_live_edges(call, call.v.new_zeros(()) if terms is None else terms, -math.inf)


def on_live_edges(call: Call, values: Tensor, otherwise: float) -> Tensor:
    live = call.form.live_edges(call.v.device)
    return values if live is None else torch.where(live, values, otherwise)


def dropped(call: Call, alpha: Tensor) -> Tensor:
    if (dropout := call.dropout) is None:
        return alpha
    update = call.form.edge_list(call.v.device)[1]
    return dropout.applied(alpha, dropout.update_keys[..., update], edgewise.edge_keys(call))


def _of_nodes(call: Call) -> Tensor:
    """The part of the scores that comes from the nodes at the two ends."""
    sensor, update = call.form.edge_list(call.v.device)
    score: Any = call.score
    if score.kind == "dot":
        products: Tensor = (score.q[:, :, update] * score.k[:, :, sensor]).sum(-1) * score.scale
        return products
    if score.kind == "leaky":
        leaky: Tensor = score.of_sums(score.q[:, :, update] + score.k[:, :, sensor])
        return leaky
    if score.kind == "additive":
        return F.leaky_relu(score.update[..., update] + score.sensor[..., sensor], NEGATIVE_SLOPE)
    return call.v.new_zeros(())
