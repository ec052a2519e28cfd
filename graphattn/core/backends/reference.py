"""Dense matrices that read like the equations. Every other back end must agree with this one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends import edgewise, routed
from graphattn.core.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, Leaky, prepared
from graphattn.core.backends.modifying import modified, sinks_of
from graphattn.core.backends.table import Path, Table
from graphattn.core.forms.base import MAX_DENSE_NODES, Form, Matrices
from graphattn.core.forms.biases import bias_matrix
from graphattn.core.forms.routed import Routes
from graphattn.core.tensors.softmax import log_weights, masked_logsumexp, masked_softmax


def run(call: Call) -> Tensor:
    if isinstance(call.form.source, Routes) and isinstance(call.score, Dot):
        return _routed(call, call.form.source)
    repeats_differ = call.score.on_edges is not None or call.dropout is not None
    call = prepared(edgewise.expanded(call, repeats_differ or call.primitive == "scores"))
    matrices = call.form.matrices(call.v.device)
    if call.primitive == "scores":
        sensor, update = call.form.edge_list(call.v.device)
        return torch.where(matrices.exists, scores(call, matrices), 0)[..., update, sensor]
    out = mix(dropped(call, coefficients(call, matrices)), call.v, counted(call, matrices))
    return with_lse(call, matrices, out)


def with_lse(call: Call, matrices: Matrices, out: Tensor) -> Tensor:
    """`out`, followed by the log-sum-exp if the call asks for that."""
    if not call.with_lse:
        return out
    return torch.cat([out, masked_logsumexp(scores(call, matrices), matrices.exists)], dim=3)


def coefficients(call: Call, matrices: Matrices) -> Tensor:
    """`α[…, i, j]`: how much of `vⱼ` node `i` receives."""
    exists, alpha = counted(call, matrices), scores(call, matrices)
    if call.primitive == "softmax_sum":
        alpha = masked_softmax(alpha, exists, sinks_of(call, 4))
    return torch.where(exists, alpha, 0)


def scores(call: Call, matrices: Matrices) -> Tensor:
    weights = None if matrices.weights is None else matrices.weights.to(call.v.dtype)
    if weights is not None and call.score.kind == "own":
        return weights
    found = _modified(call, _of_nodes(call), matrices.exists)
    if isinstance(call.score, Dot) and call.score.tables is not None:
        found = found + bias_matrix(call.form, call.score.tables)
    if weights is not None and call.weighted and call.primitive == "softmax_sum":
        found = found + log_weights(weights)
    return (
        found if call.score.on_edges is None else found + call.form.as_matrix(call.score.on_edges)
    )


def _of_nodes(call: Call) -> Tensor:
    """The part of the scores that comes from the nodes at the two ends."""
    score = call.score
    if isinstance(score, Dot):
        return _dot(score)
    if isinstance(score, Additive):
        return F.leaky_relu(score.update[..., None] + score.sensor[..., None, :], NEGATIVE_SLOPE)
    if isinstance(score, Leaky):
        sums = finite(score.q)[:, :, :, None] + finite(score.k)[:, :, None]
        return score.of_sums(sums.flatten(2, 3)).view(sums.shape[:4]) + _spoiled(score.q, score.k)
    return call.v.new_full((), score.kind == "own")


def _modified(call: Call, found: Tensor, exists: Tensor) -> Tensor:
    if call.score_mod is None:
        return found
    query, key = (torch.arange(count, device=found.device) for count in found.shape[2:])
    return modified(call, found, exists, query[:, None], key)


def counted(call: Call, matrices: Matrices) -> Tensor:
    if call.self_loops:
        return matrices.exists
    node = torch.arange(call.form.updates, device=call.v.device)
    return matrices.exists & (node != node[:, None])


def dropped(call: Call, alpha: Tensor) -> Tensor:
    if (dropout := call.dropout) is None:
        return alpha
    return dropout.applied(alpha, dropout.update_keys[..., None], dropout.sensor_keys)


def mix(alpha: Tensor, v: Tensor, exists: Tensor) -> Tensor:
    """`alpha @ v`, in which a value that is not finite reaches only those who hear it."""
    hears_it = exists.to(v.dtype) @ (~v.isfinite()).to(v.dtype) > 0
    return torch.where(hears_it, math.nan, alpha @ finite(v))


def finite(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x, 0)


def _spoiled(q: Tensor, k: Tensor) -> Tensor:
    """A key that is not finite spoils its own scores, but not by 0·NaN every query's gradient."""
    return (0 * q.detach()).sum(-1)[..., None] + (0 * k.detach()).sum(-1)[..., None, :]


def _dot(score: Dot) -> Tensor:
    products = finite(score.q) @ finite(score.k).transpose(-2, -1)
    return products * score.scale + _spoiled(score.q, score.k)


def _routed(call: Call, routes: Routes) -> Tensor:
    """Ordinary attention, in which each key outside a node's picks is its group's mean key."""
    call = prepared(call)
    alpha, heard = routed_coefficients(call, routes)
    if (dropout := call.dropout) is not None:
        keys, (seat, group) = (
            routed.seat_keys(call.form, routes, dropout),
            places(call.form, routes),
        )
        own, of_group = keys[seat], keys[group - routes.members.shape[2]]
        picked = call.form.matrices(call.v.device).exists
        keys = torch.where(picked, own[:, :, None], of_group[:, :, None])
        alpha = dropout.applied(alpha, dropout.update_keys[..., None], keys)
    return mix(alpha, call.v, heard)


def routed_coefficients(call: Call, routes: Routes) -> tuple[Tensor, Tensor]:
    """`α`, and who is heard at all."""
    form, score = call.form, call.score
    assert isinstance(score, Dot)
    means = routed.group_means(score.k, routes.members, form.sensor_mask)
    group = places(form, routes)[1][..., None].expand_as(score.k)
    by_mean = _dot(score._replace(k=means.gather(2, group)))
    picked = form.matrices(call.v.device).exists
    heard = form.without_padding(torch.ones_like(picked))
    logits = _modified(call, torch.where(picked, _dot(score), by_mean), heard)
    return masked_softmax(logits, heard, sinks_of(call, 4)), heard


def places(form: Form, routes: Routes) -> tuple[Tensor, Tensor]:
    """Each sensor's place among the seats, and its group."""
    seat = routes.seats(form)[..., : form.sensors].argsort(dim=-1)
    return seat, (seat - form.global_tokens).clamp(min=0) // routes.members.shape[3]


def paths() -> Table:
    return {"blocks": Path(run), "edges": Path(run), "ranked": Path(run)}


def refusal(call: Call) -> str | None:
    if (nodes := max(call.form.sensors, call.form.updates)) > MAX_DENSE_NODES:
        return f"its dense matrices take at most {MAX_DENSE_NODES:,} nodes, got {nodes:,}"
    return None
