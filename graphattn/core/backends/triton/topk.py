"""Setting up the kernels of Top-k.

Between the passes a plane (one sample and head) keeps a bit for each pair and five numbers for
each node. Within a pass, the kernels hand on matrices of pairs, for as many planes as fit. Every
input has the whole batch and all the heads.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.fused import new_features, new_rows
from graphattn.core.backends.ranked import Inputs
from graphattn.core.backends.triton import selection_kernels as selection
from graphattn.core.backends.triton import topk_kernels as kernels
from graphattn.core.backends.triton import topk_steps, weight_kernels
from graphattn.core.backends.triton.launch import (
    INTERPRETED,
    Plan,
    blocks,
    features,
    launch,
    numbers,
    plan_fields,
    varying,
)
from graphattn.core.backends.triton.topk_steps import Layout, Side
from graphattn.core.forms.picking import picks, picks_of_each

SCRATCH_PAIRS = 2**25
"""The size of a scratch matrix, unless one plane alone is larger."""
_OWN, _SIDE, _NOTES = (int(x.value) for x in (topk_steps.OWN, topk_steps.SIDE, topk_steps.NOTES))
_PROGRAMS = 2048
"""Enough to occupy a GPU."""
ON_A_GPU = not INTERPRETED
"""Whether to take the small blocks that suit registers. The interpreter pays by the step."""


@dataclass(frozen=True)
class TopKPlan(Plan):
    walk: int
    score: str = ""


def new_results(inputs: Inputs) -> list[Tensor]:
    """Room for the output, the choice and the notes."""
    like, v = inputs.ranking_q, inputs.v
    (batch, heads, updates, _), sensors = like.shape, inputs.ranking_k.shape[2]
    if v is None:
        out = like.new_empty((batch, heads, updates + sensors), dtype=torch.float32)
    else:
        out = new_rows(v, heads, updates)
    return [
        out,
        like.new_empty((batch, heads, blocks(sensors, _SIDE), updates), dtype=torch.int32),
        like.new_empty((batch, heads, _NOTES, updates), dtype=torch.float32),
    ]


def forward(inputs: Inputs) -> list[Tensor]:
    out, chosen, notes = new_results(inputs)
    p = _Pass(inputs, chosen, notes)
    if inputs.v is None:
        into, out_of = p.floats(*p.planes, p.updates), p.floats(*p.planes, p.rows, p.sensors)
        for layout, planes in p.marked(select=True):
            p.launch(weight_kernels.degrees, (p.rows, planes), layout, p.graph, into, out_of)
        return [torch.cat([into, out_of.sum(2)], dim=2), chosen, notes]
    plan, v, by = _sum_plan(inputs, inputs.v), features(inputs.v), p.scoring()
    for layout, planes in p.marked(select=True):
        arguments = v, layout, p.graph, by, features(out), notes, inputs.threshold, plan
        p.launch_products(kernels.forward, (p.rows, planes, plan.value_chunks), *arguments)
    return [out, chosen, notes]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    if not wanted:
        return {}
    *out, chosen, notes = kept  # only a softmax keeps its output
    p, dot = _Pass(inputs, chosen, notes), inputs.q is not None
    scored = ("q", "k") if dot else ("ranking_q", "ranking_k")
    of_scores = any(name in wanted for name in scored)
    of_pairs = of_scores or "calibration" in wanted
    d_scored = {name: new_features(getattr(inputs, name)) for name in scored if of_scores}
    d_pairs = p.scratch() if of_pairs else p.none
    sums = _DegreesBackward(p, d_out) if inputs.v is None else _SumBackward(p, inputs.v, out, d_out)
    d_tables = notes.new_zeros(p.groups, 2, *p.padded) if inputs.calibration else p.none
    for layout, planes in p.marked(select=False):
        sums.run(layout, planes, d_pairs)
        means = p.none
        if of_pairs and not dot:
            means = p.weights_backward(layout, planes, d_pairs, d_tables)
        if of_scores:
            p.scores_backward(layout, planes, d_pairs, means, *d_scored.values())
    found = sums.gradients() | d_scored
    if "calibration" in wanted:
        cells = slice(inputs.global_tokens, p.updates)
        found["calibration"] = [d_tables[:, which, cells, cells].sum(0) for which in range(2)]
    return found


class _Pass:
    """What the launches of one pass share, and the steps that concern the graph alone."""

    def __init__(self, inputs: Inputs, chosen: Tensor, notes: Tensor) -> None:
        self.inputs, self.chosen, self.notes = inputs, chosen, notes
        q, k = inputs.ranking_q, inputs.ranking_k
        self.planes, self.updates, self.sensors = q.shape[:2], q.shape[2], k.shape[2]
        self.rows, self.columns = blocks(self.updates, _OWN), blocks(self.sensors, _OWN)
        self.padded = [blocks(nodes, _SIDE) * _SIDE for nodes in (self.updates, self.sensors)]
        pairs = self.padded[0] * self.padded[1]
        self.at_once = max(min(SCRATCH_PAIRS // pairs, self.planes.numel()), 1)
        self.groups = min(blocks(_PROGRAMS * _SIDE**2, pairs), self.at_once)
        self.none = self.floats(0)
        """For an argument that is switched off."""
        self.ranking, self.scale = (features(q), features(k)), q.shape[3] ** -0.5
        shift, gain = [*map(self._table, inputs.calibration, (0.0, 1.0))] or [self.none] * 2
        marks, self.mirrored = self.scratch().view(torch.int32), inputs.symmetrize != "none"
        mirrored, calibrated = varying(self.mirrored), varying(bool(inputs.calibration))
        self.graph = weight_kernels.Weighing(marks, mirrored, calibrated, shift, gain)

    def floats(self, *shape: int) -> Tensor:
        return self.notes.new_empty(shape)

    def scratch(self) -> Tensor:
        return self.floats(self.at_once, *self.padded)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4) -> None:
        launch(kernel, grid, self.notes.device, *args, warps=warps)

    def launch_products(self, kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
        """Unless told the limit, ptxas may answer a few spills by using only 32 registers."""
        launch(kernel, grid, self.notes.device, *args, warps=4, maxnreg=255)

    def scoring(self) -> kernels.Scoring:
        inputs = self.inputs
        ends: list[Any] = [None if x is None else features(x) for x in (inputs.q, inputs.k)]
        terms = [numbers(term).data for term in inputs.terms] or [self.none] * 2
        keys = [x.contiguous() for x in inputs.keys] or [self.chosen] * 2
        dropout = varying(bool(inputs.keys)), keys[0], keys[1], 1 / (1 - inputs.rate)
        return kernels.Scoring(ends[0], ends[1], inputs.scale, terms[0], terms[1], *dropout)

    def marked(self, select: bool) -> Iterator[tuple[Layout, int]]:
        """Each launch's layout and number of planes, once the scratch holds their marks."""
        inputs, marks, total = self.inputs, self.graph.marks, self.planes.numel()
        sides = map(
            self._side, (self.updates, self.sensors), (inputs.update_mask, inputs.sensor_mask)
        )
        layout = Layout(varying(self.planes[1]), 0, varying(inputs.global_tokens), *sides)
        selected = (4, 256) if ON_A_GPU else (512, 64)  # rows and columns: a warp's worth
        counts, plan = self._picks() if select else (), _plan(inputs.ranking_q, inputs.ranking_k)
        triangles = inputs.symmetrize == "upper", inputs.symmetrize == "lower"
        switches = inputs.binary, inputs.adds_loops, inputs.self_loops, *triangles
        rule = selection.Marking(*map(varying, switches))
        for first in range(0, total, self.at_once):
            layout, planes = layout._replace(first=varying(first)), min(self.at_once, total - first)
            grid = self.rows, planes
            common = *self.ranking, layout, marks, self.notes, self.scale
            if select:
                self.launch_products(selection.score, grid, *common, plan)
                programs = (blocks(planes * self.updates, selected[0]),)
                arguments = layout, marks, self.chosen, planes, *counts, *selected
                self.launch(selection.select, programs, *arguments, warps=1)
            self.launch_products(selection.mark, grid, *common, self.chosen, rule, plan)
            yield layout, planes

    def weights_backward(
        self, layout: Layout, planes: int, d_pairs: Tensor, d_tables: Tensor
    ) -> Tensor:
        """Each update node's mean gradient of its marks."""
        rows, columns = (nodes // _SIDE for nodes in self.padded)
        parts = self.floats(planes, columns * (1 + self.mirrored), self.updates)
        arguments = layout, self.graph, self.notes, d_pairs, parts, d_tables, planes
        grid = columns, rows, min(self.groups, planes)
        self.launch(weight_kernels.weights_backward, grid, *arguments)
        return parts.sum(1)

    def scores_backward(
        self, layout: Layout, planes: int, d_pairs: Tensor, means: Tensor, dq: Tensor, dk: Tensor
    ) -> None:
        inputs, plan = self.inputs, _plan(dq, dk)
        sources, scale, mirrored = self.ranking, self.scale, self.mirrored
        if inputs.q is not None and inputs.k is not None:
            sources, scale, mirrored = (features(inputs.q), features(inputs.k)), inputs.scale, False
        grid = max(self.rows, self.columns), planes, plan.key_chunks
        pairs = varying(mirrored), self.graph.marks, d_pairs, means
        rest = features(dq), features(dk), scale, varying(inputs.q is None), plan
        self.launch_products(selection.scores_backward, grid, *sources, layout, *pairs, *rest)

    def _side(self, nodes: int, mask: Tensor | None) -> Side:
        given = self.none if mask is None else numbers(mask[None]).data
        return Side(varying(nodes), varying(mask is not None), given.view(torch.uint8))

    def _picks(self) -> tuple[int, Tensor]:
        """How many sensors a node picks; with padding, in each sample."""
        inputs, leaders = self.inputs, self.inputs.global_tokens
        amount = inputs.amount if inputs.is_share else int(inputs.amount)
        if inputs.sensor_mask is None:
            return picks(amount, self.sensors - leaders), self.none.new_empty(0, dtype=torch.int64)
        return 0, picks_of_each(amount, inputs.sensor_mask[:, leaders:].sum(1), self.sensors)

    def _table(self, table: Tensor, neutral: float) -> Tensor:
        before, after = self.inputs.global_tokens, self.padded[0] - self.updates
        if before or after:
            table = F.pad(table, (before, after, before, after), value=neutral)
        return table.contiguous()


class _SumBackward:
    """From the gradient of a sum to those of its values, its terms and its edges' weights."""

    def __init__(self, p: _Pass, v: Tensor, out: list[Tensor], d_out: Tensor) -> None:
        self.p, self.plan = p, _sum_plan(p.inputs, v)
        self.by, self.dv = p.scoring(), new_features(v)
        self.v, self.d_out, *self.out = map(features, (v, d_out, *out))
        self.means = p.floats(*p.planes, p.updates)
        self.d_terms = [p.none] * 2
        if p.inputs.terms:
            self.d_terms = [
                p.floats(*p.planes, p.columns, p.updates),
                p.floats(*p.planes, p.sensors),
            ]

    def run(self, layout: Layout, planes: int, d_pairs: Tensor) -> None:
        p, plan = self.p, self.plan
        if plan.score != "own":
            arguments = layout, *self.out, self.d_out, self.means, plan
            p.launch(kernels.softmax_backward, (p.rows, planes), *arguments)
        to = kernels.Gradients(varying(d_pairs is not p.none), d_pairs, *self.d_terms)
        given = self.v, layout, p.graph, self.by, self.d_out
        rest = features(self.dv), to, p.notes, self.means, p.inputs.threshold, plan
        p.launch_products(kernels.backward, (p.columns, planes, plan.value_chunks), *given, *rest)

    def gradients(self) -> dict[str, Any]:
        parts, d_sensor_terms = self.d_terms
        return {
            "v": self.dv,
            "terms": [parts.sum(2), d_sensor_terms] if self.p.inputs.terms else [],
        }


class _DegreesBackward:
    """An edge's weight counts once for each of its ends."""

    def __init__(self, p: _Pass, d_out: Tensor) -> None:
        self.left = d_out.flatten(0, 1)
        self.sides = [p.updates, p.sensors]

    def run(self, layout: Layout, planes: int, d_pairs: Tensor) -> None:
        (into, out_of), self.left = self.left[:planes].split(self.sides, 1), self.left[planes:]
        room = d_pairs[:planes, : self.sides[0], : self.sides[1]]
        torch.add(into[:, :, None], out_of[:, None], out=room)

    def gradients(self) -> dict[str, Any]:
        return {}


def _plan(q: Tensor, v: Tensor, score: str = "") -> TopKPlan:
    """Float32 takes three products, whose parts need the registers of half a block."""
    narrow = v.dtype == torch.float32 and ON_A_GPU
    return TopKPlan(*plan_fields(q, v), _SIDE // 2 if narrow else _SIDE, score)


def _sum_plan(inputs: Inputs, v: Tensor) -> TopKPlan:
    if inputs.q is not None:
        return _plan(inputs.q, v, "dot")
    return _plan(v, v, "additive" if inputs.terms else "own")
