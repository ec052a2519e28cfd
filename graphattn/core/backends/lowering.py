"""From the graph that a user described to the layout that suits the call and its back end."""

from typing import Any

import torch

from graphattn.core.backends import budgets, numba, paths, ranked, reference, routed
from graphattn.core.backends.call import Call, Dot, Given, ungrouped
from graphattn.core.backends.modifying import renumbered
from graphattn.core.forms.base import Form
from graphattn.core.forms.masks import Mask, row_lengths
from graphattn.core.forms.ranked import Ranked
from graphattn.core.forms.routed import Routes
from graphattn.core.forms.tiles import Tiles
from graphattn.core.forms.within import Within
from graphattn.core.tensors.precision import no_autocast
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError

_MOST_KEYS_OF_ONE_BLOCK = 1024
_SPARSE = 16
"""On a GPU, a mask with an edge for each so many pairs, or fewer, runs as an edge list."""
_KEY = 4
"""The place of `kv_idx` among a score's arguments."""


def lowered(call: Call, backend: str) -> Call:
    """`call` on a layout, or on a graph for each head. `reference` takes graphs as described."""
    call = budgets.checked(call._replace(form=call.form.evaluated()))
    form = call.form
    if isinstance(form, Mask) and form.shared and _suits_edges(call, form, backend):
        return call._replace(form=form.as_edges(call.v.device))
    if backend == "reference" and call.v.shape[0]:
        return call
    if isinstance(form, Routes):
        by_key = call.score_mod is not None and call.score_mod.reads(_KEY)
        return _with_a_mean_for_each_key(call, form) if by_key else routed.as_tiles(call)
    if isinstance(form, Within):
        return call._replace(form=_picked(call, form, backend))
    if call.is_custom and isinstance(form, Ranked):
        return call._replace(form=Mask(**form.sides(), rows=form.matrices(form.home).exists))
    if call.is_custom and isinstance(form, Tiles) and _is_long_and_full(call, form):
        rows = torch.tensor([0, form.sensors], device=call.v.device).expand(form.updates, 2)
        return call._replace(form=Mask(**form.sides(), rows=rows))
    return call


def _picked(call: Call, form: Within, backend: str) -> Form:
    """Top-k within a pattern as an edge list. Plain torch picks as it goes, in less memory."""
    scoring = None if ranked.refusal_to_rank(form) else ranked.candidate_scores(call)
    if scoring is None or not (name := paths.fused(scoring, backend)):
        return form.on_edges() if call.is_custom or backend == "dgl" else form
    with no_autocast(call.v.device):
        scores, weighted = paths.path_of(scoring, name).run(scoring), ranked.is_weighted(call)
        if name == "numba":
            picking = scoring._replace(form=form, primitive="picks", score=Given(scores))
            weights = numba.pick(picking, weighted)
        else:
            weights = form.in_blocks(Within.weights_from, [scores], scores.shape[2])
        return form.picked(weights, weighted)


def _suits_edges(call: Call, form: Mask, backend: str) -> bool:
    if call.score.on_edges is not None or call.primitive == "scores" or backend == "triton":
        return True
    if call.is_custom or backend != "auto" or not call.v.is_cuda or form.plans is None:
        return False
    pairs = form.updates * form.sensors
    return is_eager() and form.plans.get(
        "sparse", lambda: _SPARSE * int(row_lengths(form.rows).sum()) <= pairs
    )


def _is_long_and_full(call: Call, form: Tiles) -> bool:
    """As a mask, it then takes memory for a few rows at a time."""
    assert isinstance(call.score, Dot)
    plain = call.score.tables is None and call.score.on_edges is None
    return plain and not form.pattern and form.sensors > _MOST_KEYS_OF_ONE_BLOCK


def _with_a_mean_for_each_key(call: Call, form: Routes) -> Call:
    """A score that tells keys apart cannot let one mean stand for a group, so it sees every key.

    The keys are followed by their groups' means, and each query takes one or the other.
    """
    call, count = ungrouped(call), form.sensors
    assert isinstance(call.score, Dot)
    if call.dropout is not None:
        raise InputError("on a routed graph, a score_mod that reads kv_idx takes no dropout")
    group = reference.places(form)[1]
    means = routed.group_means(call.score.k, form.members, form.sensor_mask)
    means = means.gather(2, group[..., None].expand_as(call.score.k))
    picked = form.matrices(call.v.device).exists
    exists = torch.cat([picked, form.without_padding(~picked)], dim=3)
    real = None if form.sensor_mask is None else form.sensor_mask.repeat(1, 2)
    sides: dict[str, Any] = form.sides() | {"sensors": 2 * count, "sensor_mask": real}
    return call._replace(
        form=Mask(**sides, rows=exists),
        score=call.score._replace(k=torch.cat([call.score.k, means], dim=2)),
        v=call.v.repeat(1, 1, 2, 1),
        score_mod=renumbered(call, lambda h, i, j: (h, i, j % count)),
    )
