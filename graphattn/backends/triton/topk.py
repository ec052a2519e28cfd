"""Setting up the kernels of Top-k + `gat`.

Between the passes a plane (one sample and head) keeps a bit for each pair and four numbers for
each node. Within a pass, two kernels hand on nodes×nodes floats, for a few planes at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.backends.fused import new_features
from graphattn.backends.triton import selection_kernels as selection
from graphattn.backends.triton import topk_kernels as kernels
from graphattn.backends.triton.launch import (
    Plan,
    blocks,
    features,
    launch,
    padded,
    plan_fields,
    power_of_two,
    trimmed,
)
from graphattn.backends.triton.selection_kernels import Layout
from graphattn.backends.triton.topk_kernels import Sums

SCRATCH_PAIRS = 2**24
"""The size of a scratch matrix, unless one plane alone is larger."""
_SIDE, _NOTES = int(selection.SIDE.value), int(selection.NOTES.value)
_SCORES_OF_A_PROGRAM = 2048


class TopKSettings(NamedTuple):
    picks: int
    symmetrize: str
    self_loops: bool
    binary: bool


@dataclass(frozen=True)
class TopKPlan(Plan):
    blocks: int
    width: int
    """The nodes, rounded up to whole blocks."""
    words: int
    """`blocks`, rounded up to a power of two."""
    whole_rows: int
    """How many rows a program of the selection ranks."""
    self_loops: bool
    binary: bool
    calibrated: bool
    mirrored: bool
    triangle: int
    """1 mirrors the upper triangle, −1 the lower, and 0 takes the larger of each pair."""


def new_notes(v: Tensor) -> list[Tensor]:
    """Room for `Layout.chosen` and `Layout.notes`."""
    batch, heads, nodes, _ = v.shape
    return [
        v.new_empty((batch, heads, blocks(nodes, _SIDE), nodes), dtype=torch.int32),
        v.new_empty((batch, heads, _NOTES, nodes), dtype=torch.float32),
    ]


def forward(
    q: Tensor, k: Tensor, v: Tensor, terms: Tensor, tables: Sequence[Tensor], settings: TopKSettings
) -> list[Tensor]:
    """The output and the notes. `terms` is `(batch, heads, 2, nodes)`."""
    out, (chosen, notes) = new_features(v), new_notes(v)
    graph, plan = _layout(chosen, notes, terms, tables, _width(v)), _plan(q, v, tables, settings)
    inputs, scale, scores = [features(x) for x in (q, k, v)], q.shape[-1] ** -0.5, _scratch(v)
    for first, count in _launches(v):
        grid = (count * plan.blocks, plan.blocks)
        launch(selection.score, grid, v.device, *inputs[:2], graph, scores, first, plan, warps=2)
        grid = (count, blocks(graph.nodes, plan.whole_rows))
        warps = max(plan.words // 32, 4)
        arguments = (graph, scores, first, settings.picks, scale, plan)
        launch(selection.select, grid, v.device, *arguments, warps=warps)
    grid = (len(v) * graph.heads * plan.blocks, plan.value_chunks)
    launch(
        kernels.forward, grid, v.device, *inputs, graph, features(out), scale, plan, warps=_warps(v)
    )
    return [out, chosen, notes]


def backward(
    d_out: Tensor,
    out: Tensor,
    chosen: Tensor,
    notes: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Tensor,
    tables: Sequence[Tensor],
    settings: TopKSettings,
) -> list[Tensor]:
    """The gradients of `q`, `k`, `v`, `terms` and each table."""
    graph, plan = _layout(chosen, notes, terms, tables, _width(v)), _plan(q, v, tables, settings)
    dq, dk, dv = new_features(q), new_features(k), new_features(v)
    d_terms = terms.new_zeros(terms.shape)
    d_tables = [table.new_zeros(plan.width, plan.width) for table in tables]
    own = d_terms if plan.binary else _scratch(v)  # a tensor that goes unused needs no memory
    mirror = _scratch(v) if plan.mirrored and not plan.binary else own
    d_shift, d_gain = d_tables or (d_terms, d_terms)
    sums = Sums(d_terms, d_shift, d_gain, own, mirror, terms.new_zeros(v.shape[:3]))
    inputs, scale = [features(x) for x in (q, k, v)], q.shape[-1] ** -0.5
    of_edges = (*inputs, graph, *map(features, (out, d_out, dv)), sums)
    of_scores = (*inputs[:2], graph, sums, features(dq), features(dk))
    for first, count in _launches(v):
        grid, rest = (count * plan.blocks, plan.value_chunks), (first, scale, plan)
        launch(kernels.edges_backward, grid, v.device, *of_edges, *rest, warps=_warps(v))
        if not plan.binary:
            grid = (count * plan.blocks, plan.key_chunks)
            launch(kernels.scores_backward, grid, v.device, *of_scores, *rest, warps=_warps(v))
    if plan.binary:
        dq, dk = dq.zero_(), dk.zero_()
    return [dq, dk, dv, d_terms, *map(trimmed, d_tables, tables)]


def _layout(
    chosen: Tensor, notes: Tensor, terms: Tensor, tables: Sequence[Tensor], width: int
) -> Layout:
    tables = [padded(table, width, width) for table in tables]
    tensors = (chosen, notes, terms, *(tables or (notes, notes)))
    return Layout(terms.shape[1], terms.shape[3], *(x.contiguous() for x in tensors))


def _plan(q: Tensor, v: Tensor, tables: Sequence[Tensor], settings: TopKSettings) -> TopKPlan:
    count = blocks(v.shape[2], _SIDE)
    words = power_of_two(count)
    return TopKPlan(
        *plan_fields(q, v),
        blocks=count,
        width=_width(v),
        words=words,
        whole_rows=max(_SCORES_OF_A_PROGRAM // (words * _SIDE), 1),
        self_loops=settings.self_loops,
        binary=settings.binary,
        calibrated=bool(tables),
        mirrored=settings.symmetrize != "none",
        triangle={"upper": 1, "lower": -1}.get(settings.symmetrize, 0),
    )


def _warps(v: Tensor) -> int:
    return 4 if v.dtype == torch.float32 else 2


def _width(v: Tensor) -> int:
    return blocks(v.shape[2], _SIDE) * _SIDE


def _planes_at_once(v: Tensor) -> int:
    return max(min(SCRATCH_PAIRS // _width(v) ** 2, len(v) * v.shape[1]), 1)


def _scratch(v: Tensor) -> Tensor:
    return v.new_empty((_planes_at_once(v), _width(v), _width(v)), dtype=torch.float32)


def _launches(v: Tensor) -> Iterator[tuple[int, int]]:
    """The first plane and the number of planes of each launch that uses the scratch."""
    planes, step = len(v) * v.shape[1], _planes_at_once(v)
    return ((first, min(step, planes - first)) for first in range(0, planes, step))
