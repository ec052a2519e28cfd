"""From the graph that a user described to the layout that suits the call and its back end."""

import dataclasses
from typing import Any

import torch

from graphattn.core.backends import budgets, numba, paths, ranked, reference, routed
from graphattn.core.backends.call import Call, Dot, Given, ungrouped
from graphattn.core.backends.modifying import renumbered
from graphattn.core.forms import within
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.lists import as_edges
from graphattn.core.forms.masks import Mask, row_lengths
from graphattn.core.forms.nearest import Nearest
from graphattn.core.forms.ranked import Ranked
from graphattn.core.forms.routed import Routes
from graphattn.core.tensors.precision import no_autocast
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError

_SPARSE = 16
"""On a GPU, a mask with an edge for each so many pairs, or fewer, runs as an edge list."""
_KEY = 4
"""The place of `kv_idx` among a score's arguments."""


def lowered(call: Call, backend: str) -> Call:
    """`call` as back ends take it, or on a graph for each head. `reference` needs less help."""
    call = budgets.checked(call)
    form, source, device = call.form, call.form.source, call.v.device
    if isinstance(source, Mask) and form.shared and _suits_edges(call, source, backend):
        return call._replace(form=as_edges(form, device))
    if backend == "reference" and call.v.shape[0]:
        return call
    if isinstance(source, Routes) and call.score.kind == "dot":
        by_key = call.score_mod is not None and call.score_mod.reads(_KEY)
        return _with_a_mean_for_each_key(call, source) if by_key else routed.with_means(call)
    if isinstance(source, Routes | Nearest):
        return call._replace(form=dataclasses.replace(form, source=source.tiles(form)))
    if isinstance(form, Ranked) and form.within is not None:
        return call._replace(form=_picked(call, form, backend))
    if call.is_custom and isinstance(form, Ranked):
        return call._replace(form=Blocks(**form.sides(), source=Mask(form.matrices(device).exists)))
    return call


def _picked(call: Call, form: Ranked, backend: str) -> Form:
    """Top-k within a pattern as an edge list. Plain torch picks as it goes, in less memory."""
    scoring = None if ranked.refusal_to_rank(form) else ranked.candidate_scores(call)
    if scoring is None or not (name := paths.fused(scoring, backend)):
        return within.on_edges(form) if call.is_custom or backend == "dgl" else form
    with no_autocast(call.v.device):
        scores, weighted = paths.path_of(scoring, name).run(scoring), ranked.is_weighted(call)
        if name == "numba":
            picking = scoring._replace(form=form, primitive="picks", score=Given(scores))
            weights = numba.pick(picking, weighted)
        else:
            weights = form.in_blocks(within.weights_from, [scores], scores.shape[2])
        return within.picked(form, weights, weighted)


def _suits_edges(call: Call, mask: Mask, backend: str) -> bool:
    if call.score.on_edges is not None or call.primitive == "scores" or backend == "triton":
        return True
    if call.is_custom or backend != "auto" or not call.v.is_cuda or mask.plans is None:
        return False
    pairs = call.form.updates * call.form.sensors
    return is_eager() and mask.plans.get(
        "sparse", lambda: _SPARSE * int(row_lengths(mask.rows).sum()) <= pairs
    )


def _with_a_mean_for_each_key(call: Call, routes: Routes) -> Call:
    """A score that tells keys apart cannot let one mean stand for a group, so it sees every key.

    The keys are followed by their groups' means, and each query takes one or the other.
    """
    call, form, count = ungrouped(call), call.form, call.form.sensors
    assert isinstance(call.score, Dot)
    if call.dropout is not None:
        raise InputError("on a routed graph, a score_mod that reads kv_idx takes no dropout")
    group = reference.places(form, routes)[1]
    means = routed.group_means(call.score.k, routes.members, form.sensor_mask)
    means = means.gather(2, group[..., None].expand_as(call.score.k))
    picked = form.matrices(call.v.device).exists
    exists = torch.cat([picked, form.without_padding(~picked)], dim=3)
    real = None if form.sensor_mask is None else form.sensor_mask.repeat(1, 2)
    sides: dict[str, Any] = form.sides() | {"sensors": 2 * count, "sensor_mask": real}
    return call._replace(
        form=Blocks(**sides, source=Mask(exists)),
        score=call.score._replace(k=torch.cat([call.score.k, means], dim=2)),
        v=call.v.repeat(1, 1, 2, 1),
        score_mod=renumbered(call, lambda h, i, j: (h, i, j % count)),
    )
