"""Top-k within a pattern: the edge list's kernels score and sum, and torch picks in between."""

import dataclasses

import torch
from torch import Tensor

from graphattn.core.backends import ranked
from graphattn.core.backends.call import Call
from graphattn.core.backends.table import Path, Table, per_sample
from graphattn.core.backends.triton import check
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.within import Within


def _run_edges(call: Call) -> Tensor:
    return check.PATHS[call.key].run(call)


def _picked(call: Call) -> Edges:
    form = call.form
    assert isinstance(form, Within)
    scores = _run_edges(ranked.candidate_scores(call))
    weights = form.in_blocks(Within.weights_from, [scores], scores.shape[2])
    return form.picked(weights, ranked.is_weighted(call))


def _sum(call: Call) -> Tensor:
    return _run_edges(call._replace(form=_picked(call)))


def _degrees(call: Call) -> Tensor:
    return torch.cat(_picked(call).degrees(call.v.device, torch.float32), dim=-1)


def _refusal(call: Call) -> str | None:
    form = call.form
    assert isinstance(form, Within)
    if reason := ranked.refusal(call):
        return reason
    scoring = ranked.candidate_scores(call)
    reason = check.PATHS[scoring.key].refusal(scoring)
    if reason or call.primitive == "degrees":
        return reason
    # The first-use check asks only whether some edges are left out, and not which.
    summing = call._replace(form=dataclasses.replace(form.listed(), kept=form.q))
    return check.PATHS[summing.key].refusal(summing)


PATHS: Table = {
    **per_sample("within", Path(_sum, _refusal)),
    ("within", "degrees", "own"): Path(_degrees, _refusal),
}
