"""Top-k within a pattern: the edge list's kernels score and sum, and torch picks in between."""

import dataclasses

import torch
from torch import Tensor

from graphattn.backends.call import Call, Dot
from graphattn.backends.fused import DTYPES
from graphattn.backends.table import Path, Table, per_sample
from graphattn.backends.triton import tile_paths
from graphattn.forms.edges import Edges
from graphattn.forms.within import Within


def _is_weighted(call: Call) -> bool:
    assert isinstance(call.form, Within)
    return not call.form.binary and call.score.kind != "dot"


def _scoring(call: Call) -> Call:
    """The candidates' scores, in float32 so that rounding makes no ties."""
    form = call.form
    assert isinstance(form, Within)
    q, k = (x if _is_weighted(call) else x.detach() for x in (form.q, form.k))
    q, k = (x.float().expand(form.planes()[0], -1, -1, -1) for x in (q, k))
    score = Dot(q, k, q.shape[3] ** -0.5)
    return Call(form.listed(), "scores", score, k, q.shape[1], forced=call.forced)


def _run_edges(call: Call) -> Tensor:
    return tile_paths.PATHS[call.key].run(call)


def _picked(call: Call) -> Edges:
    form = call.form
    assert isinstance(form, Within)
    scores = _run_edges(_scoring(call))
    weights = form.in_blocks(Within.weights_from, [scores], scores.shape[2])
    return form.picked(weights, _is_weighted(call))


def _sum(call: Call) -> Tensor:
    return _run_edges(call._replace(form=_picked(call)))


def _degrees(call: Call) -> Tensor:
    return torch.cat(_picked(call).degrees(call.v.device, torch.float32), dim=-1)


def _refusal(call: Call) -> str | None:
    form = call.form
    assert isinstance(form, Within)
    if form.q.dtype not in DTYPES:
        return f"its Top-k ranks in float32, got a q in {form.q.dtype}"
    scoring = _scoring(call)
    reason = tile_paths.PATHS[scoring.key].refusal(scoring)
    if reason or call.primitive == "degrees":
        return reason
    # The first-use check asks only whether some edges are left out, and not which.
    summing = call._replace(form=dataclasses.replace(form.listed(), kept=form.q))
    return tile_paths.PATHS[summing.key].refusal(summing)


PATHS: Table = {
    **per_sample("within", Path(_sum, _refusal)),
    ("within", "degrees", "own"): Path(_degrees, _refusal),
}
