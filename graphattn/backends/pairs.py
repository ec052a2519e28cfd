"""The inputs of the kernels for pattern + `dot` and for Top-k + `gat`, and the calls they cover."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, Dot, ungrouped
from graphattn.backends.fused import DTYPES
from graphattn.forms import tables
from graphattn.forms.picking import picks
from graphattn.forms.ranked import Ranked
from graphattn.forms.tiles import Tiles


class TileInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    biases: list[Tensor]
    mask: Tensor | None
    pattern: str
    grid: list[int]
    global_tokens: int


class TopKSettings(NamedTuple):
    picks: int
    symmetrize: str
    self_loops: bool
    binary: bool


class TopKInputs(NamedTuple):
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


def tile_refusal(call: Call) -> str | None:
    if call.form.update_mask is not call.form.sensor_mask:
        return "it takes one padding mask for both sides"
    return _refusal(call)


def topk_refusal(call: Call) -> str | None:
    form = call.form
    assert isinstance(form, Ranked)
    if not form.plain:
        return "its Top-k has no pattern, padding mask or global tokens"
    if form.q.shape[:2] != (call.v.shape[0], call.heads) or form.q.dtype not in DTYPES:
        return "its Top-k needs a q for each sample and head of v, in float32 or a narrower type"
    return _refusal(call)


def tile_inputs(call: Call, dtype: torch.dtype) -> TileInputs:
    form, _, score, v, *_ = ungrouped(call)
    assert isinstance(form, Tiles)
    assert isinstance(score, Dot)
    biases = [bias.float() for bias in score.tables or () if bias is not None]
    usual = score.q.shape[-1] ** -0.5
    q = score.q if score.scale == usual else score.q * (score.scale / usual)
    pattern, grid, _, leaders = form.layout
    features = q.to(dtype), score.k.to(dtype), v.to(dtype)
    return TileInputs(*features, biases, form.update_mask, pattern, list(grid), leaders)


def topk_inputs(call: Call, dtype: torch.dtype) -> TopKInputs:
    form, _, score, v, *_ = ungrouped(call)
    assert isinstance(form, Ranked)
    assert isinstance(score, Additive)
    q, k = ((x.detach() if form.binary else x).to(dtype) for x in (form.q, form.k))
    terms = torch.stack([score.update.float(), score.sensor.float()], dim=2)
    calibration = [table.float() for table in form.calibration or ()]
    settings = picks(form.amount, form.sensors), form.symmetrize, form.self_loops, form.binary
    return TopKInputs(q, k, v.to(dtype), terms, calibration, *settings)


def groups(inputs: TileInputs) -> tuple[tables.Group, ...]:
    grid = tuple(inputs.grid)
    layout = inputs.pattern, grid, grid, inputs.global_tokens
    return tables.groups(layout, inputs.v.device)


def named(gradients: list[Tensor], *names: str) -> dict[str, Tensor | list[Tensor]]:
    """`gradients` by name. The last name takes all that are left."""
    return {
        **dict(zip(names[:-1], gradients, strict=False)),
        names[-1]: gradients[len(names) - 1 :],
    }


def _refusal(call: Call) -> str | None:
    if call.dropout is not None:
        return "it has no attention dropout"
    if call.score.on_edges is not None:
        return "it has no bias for each edge"
    form = call.form
    if form.sensors != form.updates or form.grid != form.sensor_grid:
        return "it takes one node set"
    return None
