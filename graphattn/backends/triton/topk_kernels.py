"""Top-k + `gat` on blocks of pairs, given the choice that `selection_kernels` made."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.backends.call import NEGATIVE_SLOPE
from graphattn.backends.triton.launch import Features, kernel, step
from graphattn.backends.triton.selection_kernels import (
    NOTES,
    SIDE,
    Layout,
    block_of,
    own_block,
    pairs,
)
from graphattn.backends.triton.steps import (
    NOTHING,
    Block,
    extend_softmax,
    finish_softmax,
    mean_d_alpha,
    mix,
    products,
    recall,
    start_softmax,
    store,
)
from graphattn.forms.ranked import MIN_WEIGHT

_SLOPE = tl.constexpr(NEGATIVE_SLOPE)
_MIN_WEIGHT = tl.constexpr(MIN_WEIGHT)


class Sums(NamedTuple):
    """Gradients that several programs contribute to."""

    terms: Tensor
    shift: Tensor
    gain: Tensor
    own: Tensor
    """Scratch: the gradient of `log Aᵢⱼ` through the edge `j → i`."""
    mirror: Tensor
    """Scratch: its gradient through the edge `i → j`."""
    rows: Tensor
    """`(batch, heads, nodes)`: the row sums of those two."""


@step
def _per_node(
    array: tl.tensor, count: tl.tensor, which: tl.tensor, graph: Layout, block: Block
) -> tl.tensor:
    """The block's places in row `which` of a `(planes, count, nodes)` array."""
    return array + (block.plane * count + which) * graph.nodes + block.nodes


@step
def _attention(
    q: Features,
    k: Features,
    graph: Layout,
    rows: Block,
    columns: Block,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """`softmax(QKᵀ/√d)`. The scale comes after the peak is taken off, which keeps that exact."""
    scores = products(q, rows, k, columns, plan.key_chunks, plan)
    return recall(
        scores, _per_node(graph.notes, NOTES, 0, graph, rows), graph.nodes, rows.live, scale
    )


@step
def _picked(
    q: Features,
    k: Features,
    graph: Layout,
    rows: Block,
    columns: Block,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """`A` before it is symmetrised, with −1 where there is no edge."""
    places = _per_node(graph.chosen, plan.blocks, columns.index, graph, rows)
    words = tl.load(places, rows.live, other=0)
    chosen = ((words[:, None] >> tl.arange(0, SIDE)[None, :]) & 1) != 0
    if plan.binary:
        marks = tl.where(chosen, 1.0, -1.0)
    else:
        attention = _attention(q, k, graph, rows, columns, scale, plan)
        marks = tl.where(chosen, attention * graph.nodes, -1.0)
    return marks


@step
def _symmetrized(
    q: Features,
    k: Features,
    graph: Layout,
    rows: Block,
    columns: Block,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """`A`, and how much of each entry is `Aᵢⱼ`'s and not its mirror's."""
    marks = _picked(q, k, graph, rows, columns, scale, plan)
    own_share = tl.full((SIDE, SIDE), 1.0, tl.float32)
    if plan.mirrored:
        mirror = tl.trans(_picked(q, k, graph, columns, rows, scale, plan))
        if plan.triangle == 0:
            own_share = tl.where(marks == mirror, 0.5, (marks > mirror).to(tl.float32))
            marks = tl.maximum(marks, mirror, propagate_nan=tl.PropagateNan.ALL)
        else:
            kept = (columns.nodes[None, :] - rows.nodes[:, None]) * plan.triangle >= 0
            own_share, marks = kept.to(tl.float32), tl.where(kept, marks, mirror)
    return marks, own_share


@step
def _calibrated(
    marks: tl.tensor, graph: Layout, rows: Block, columns: Block, plan: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """`A + A_I` and `A_w`."""
    gain = tl.full((SIDE, SIDE), 1.0, tl.float32)
    if plan.calibrated:
        marks += tl.load(pairs(graph.shift, 0, rows, columns, plan))
        gain = tl.load(pairs(graph.gain, 0, rows, columns, plan))
    return marks, gain


@step
def _logits(
    marks: tl.tensor, weights: tl.tensor, graph: Layout, rows: Block, columns: Block
) -> "tuple[tl.tensor, ...]":
    """`log wᵢⱼ + LeakyReLU(sᵢ + tⱼ)` on the edges, and the slope of that LeakyReLU."""
    update = tl.load(_per_node(graph.terms, 2, 0, graph, rows), rows.live, other=0.0)
    sensor = tl.load(_per_node(graph.terms, 2, 1, graph, columns), columns.live, other=0.0)
    sums = update[:, None] + sensor[None, :]
    slope = tl.where(sums > 0, 1.0, _SLOPE)
    floored = tl.where(weights < _MIN_WEIGHT, _MIN_WEIGHT, weights)  # `maximum` would drop a NaN
    return tl.where(marks < 0, NOTHING, sums * slope + tl.log(floored)), slope


@kernel()
def forward(
    q: Features,
    k: Features,
    v: Features,
    graph: Layout,
    out: Features,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each plane, block of update nodes, and chunk of `v`."""
    rows, chunk = own_block(graph, 0, plan), tl.program_id(1)
    peak, total, mixed = start_softmax(SIDE, plan)
    for index in range(plan.blocks):
        columns = block_of(graph, rows.plane, index)
        marks, _ = _symmetrized(q, k, graph, rows, columns, scale, plan)
        shifted, gain = _calibrated(marks, graph, rows, columns, plan)
        logits, _ = _logits(marks, shifted * gain, graph, rows, columns)
        peak, total, mixed = extend_softmax(peak, total, mixed, logits, v, columns, chunk, plan)
    notes = _per_node(graph.notes, NOTES, 2, graph, rows)
    mixed = finish_softmax(peak, total, mixed, notes, graph.nodes, rows.live & (chunk == 0))
    store(out, rows, chunk, mixed, plan)


@step
def _add_per_node(
    array: tl.tensor,
    count: tl.tensor,
    which: tl.tensor,
    graph: Layout,
    block: Block,
    values: tl.tensor,
    wanted: tl.tensor,
) -> None:
    places = _per_node(array, count, which, graph, block)
    tl.atomic_add(places, values, block.live & wanted, sem="relaxed")


@kernel("first")
def edges_backward(
    q: Features,
    k: Features,
    v: Features,
    graph: Layout,
    out: Features,
    d_out: Features,
    dv: Features,
    sums: Sums,
    first: tl.tensor,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """From `d_out` back to `log A`: a program for each plane, block of sensors and chunk of `v`.

    Only the programs of the first chunk write to `sums`.
    """
    columns, chunk = own_block(graph, first, plan), tl.program_id(1)
    leads, local = chunk == 0, columns.plane - first
    d_values = tl.full((SIDE, plan.chunk), 0.0, tl.float32)
    for index in range(plan.blocks):
        rows = block_of(graph, columns.plane, index)
        marks, own_share = _symmetrized(q, k, graph, rows, columns, scale, plan)
        shifted, gain = _calibrated(marks, graph, rows, columns, plan)
        weights = shifted * gain
        logits, slope = _logits(marks, weights, graph, rows, columns)
        notes = _per_node(graph.notes, NOTES, 2, graph, rows)
        alpha = recall(logits, notes, graph.nodes, rows.live, 1.0)
        d_values += mix(tl.trans(alpha), d_out, rows, chunk, plan)

        d_alpha = products(d_out, rows, v, columns, plan.value_chunks, plan)
        mean = mean_d_alpha(d_out, out, rows, plan)
        d_logits = tl.where(marks < 0, 0.0, alpha * (d_alpha - mean[:, None]))
        _add_per_node(sums.terms, 2, 0, graph, rows, tl.sum(d_logits * slope, 1), leads)
        _add_per_node(sums.terms, 2, 1, graph, columns, tl.sum(d_logits * slope, 0), leads)

        d_weights = tl.where(weights < _MIN_WEIGHT, 0.0, d_logits / weights)
        if plan.calibrated:
            d_shift, d_gain = d_weights * gain, d_weights * shifted
            tl.atomic_add(pairs(sums.shift, 0, rows, columns, plan), d_shift, leads, sem="relaxed")
            tl.atomic_add(pairs(sums.gain, 0, rows, columns, plan), d_gain, leads, sem="relaxed")
        if not plan.binary:
            d_log_marks = d_weights * gain * marks
            own = d_log_marks * own_share
            tl.store(pairs(sums.own, local, rows, columns, plan), own, leads)
            _add_per_node(sums.rows, 1, 0, graph, rows, tl.sum(own, 1), leads)
            if plan.mirrored:
                mirror = d_log_marks - own
                tl.store(pairs(sums.mirror, local, columns, rows, plan), tl.trans(mirror), leads)
                _add_per_node(sums.rows, 1, 0, graph, columns, tl.sum(mirror, 0), leads)
    store(dv, columns, chunk, d_values, plan)


@step
def _d_scores(
    q: Features,
    k: Features,
    graph: Layout,
    sums: Sums,
    local: tl.tensor,
    rows: Block,
    columns: Block,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """A score moves its own entry of `log A`, and through the softmax's total its whole row."""
    d_log_marks = tl.load(pairs(sums.own, local, rows, columns, plan))
    if plan.mirrored:
        d_log_marks += tl.load(pairs(sums.mirror, local, rows, columns, plan))
    row_sum = tl.load(_per_node(sums.rows, 1, 0, graph, rows), rows.live, other=0.0)
    attention = _attention(q, k, graph, rows, columns, scale, plan)
    return tl.where(columns.live[None, :], d_log_marks - attention * row_sum[:, None], 0.0)


@kernel("first")
def scores_backward(
    q: Features,
    k: Features,
    graph: Layout,
    sums: Sums,
    dq: Features,
    dk: Features,
    first: tl.tensor,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """From `log A` back to `q` and `k`: a program for each plane, block and chunk of them."""
    block, chunk = own_block(graph, first, plan), tl.program_id(1)
    local = block.plane - first
    d_queries = tl.full((SIDE, plan.chunk), 0.0, tl.float32)
    d_keys = tl.full((SIDE, plan.chunk), 0.0, tl.float32)
    for index in range(plan.blocks):
        other = block_of(graph, block.plane, index)
        hearing = _d_scores(q, k, graph, sums, local, block, other, scale, plan)
        d_queries += mix(hearing, k, other, chunk, plan)
        heard = _d_scores(q, k, graph, sums, local, other, block, scale, plan)
        d_keys += mix(tl.trans(heard), q, other, chunk, plan)
    store(dq, block, chunk, d_queries * scale, plan)
    store(dk, block, chunk, d_keys * scale, plan)
