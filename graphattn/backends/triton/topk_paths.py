"""The paths that the Top-k kernels serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, ungrouped
from graphattn.backends.fused import DTYPES, new_features
from graphattn.backends.kernel import Kernel
from graphattn.backends.table import Path, Table
from graphattn.backends.triton import check, topk
from graphattn.backends.triton.launch import INTERPRETED
from graphattn.backends.triton.topk_cases import TopKCase
from graphattn.forms.picking import picks
from graphattn.forms.ranked import Ranked


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    terms: Tensor
    """`(batch, heads, 2, nodes)`: GAT's update terms, then its sensor terms."""
    tables: list[Tensor]
    picks: int
    symmetrize: str
    self_loops: bool
    binary: bool


def _backward(i: Inputs, d_out: Tensor, kept: list[Tensor]) -> dict[str, Tensor | list[Tensor]]:
    dq, dk, dv, d_terms, *d_tables = topk.backward(
        d_out, kept[0], kept[1], kept[2], *i[:5], topk.TopKSettings(*i[5:])
    )
    return {"q": dq, "k": dk, "v": dv, "terms": d_terms, "tables": d_tables}


KERNEL = Kernel(
    "triton_topk",
    Inputs,
    forward=lambda i: topk.forward(*i[:5], topk.TopKSettings(*i[5:])),
    backward=lambda i, d_out, kept, wanted: _backward(i, d_out, list(kept)),
    new_results=lambda i: [new_features(i.v), *topk.new_notes(i.v)],
    keeps_output=True,
)


def _dtype(call: Call) -> torch.dtype:
    """That of `q`, `k` and `v`; float32 where autocast let them differ."""
    assert isinstance(call.form, Ranked)
    return call.v.dtype if call.form.q.dtype == call.form.k.dtype == call.v.dtype else torch.float32


def _run(call: Call) -> Tensor:
    dtype = _dtype(call)
    if INTERPRETED and dtype == torch.bfloat16:  # the interpreter multiplies its bits as ints
        dtype = torch.float32
    form, _, score, v, *_ = ungrouped(call)
    assert isinstance(form, Ranked)
    assert isinstance(score, Additive)
    q, k = ((x.detach() if form.binary else x).to(dtype) for x in (form.q, form.k))
    terms = torch.stack([score.update.float(), score.sensor.float()], dim=2)
    calibration = [table.float() for table in form.calibration or ()]
    settings = picks(form.amount, form.sensors), form.symmetrize, form.self_loops, form.binary
    return KERNEL(Inputs(q, k, v.to(dtype), terms, calibration, *settings), call)


def _refusal(call: Call) -> str | None:
    form = call.form
    assert isinstance(form, Ranked)
    if not form.plain:
        return "its Top-k has no pattern, padding mask or global tokens"
    if form.q.shape[:2] != (call.v.shape[0], call.heads) or form.q.dtype not in DTYPES:
        return "its Top-k needs a q for each sample and head of v, in float32 or a narrower type"
    if call.dropout is not None:
        return "it has no attention dropout"
    if form.sensors != form.updates or form.grid != form.sensor_grid:
        return "it takes one node set"
    return check.problem(call, TopKCase, _dtype(call)) if call.v.is_cuda else None


PATHS: Table = {("ranked", "softmax_sum", "additive"): Path(_run, _refusal)}
