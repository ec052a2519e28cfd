"""Pattern + `dot`: a program gathers a block of a tile's cells by the group's index tables.

`plan` is a `tiles.TilePlan`. `bias` is `(heads, variants, update cells, sensor cells)`, padded to
whole blocks, `mask` is `(batch, nodes)`, and either may be None. `notes` is
`(batch, heads, 2, nodes)`.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.backends.triton.launch import Features, kernel, step
from graphattn.backends.triton.steps import (
    NOTHING,
    Rows,
    add,
    extend_softmax,
    finish_softmax,
    mean_d_alpha,
    mix,
    products,
    recall,
    start_softmax,
    store,
)


class Tables(NamedTuple):
    """A group's contiguous tables, and the sizes of its bias."""

    update: Tensor
    sensor: Tensor
    variant: Tensor
    variants: int
    updates: int
    sensors: int


@step
def _split(number: tl.tensor, count: tl.tensor) -> "tuple[tl.tensor, ...]":
    return number // count, (number % count).to(tl.int64)


@step
def _cells(
    table: tl.tensor, tile: tl.tensor, count: tl.tensor, block: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """The nodes of a block of this tile's cells: −1 where there is none."""
    cells = block * size + tl.arange(0, size)
    return tl.load(table + tile * count + cells, cells < count, other=-1)


@step
def _unpadded(
    sample: tl.tensor,
    head: tl.tensor,
    cell_nodes: tl.tensor,
    there: tl.tensor,
    mask: "tl.tensor | None",
    nodes: tl.tensor,
) -> Rows:
    if mask is not None:
        there = tl.load(mask + sample * nodes + cell_nodes, there, other=0) != 0
    return Rows(sample, head, cell_nodes, there)


@step
def _bias_places(
    group: Tables,
    tile: tl.tensor,
    head: tl.tensor,
    row_block: tl.tensor,
    column_block: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    table = head * group.variants + tl.load(group.variant + tile) % group.variants
    rows = (table * plan.row_blocks + row_block) * plan.rows + tl.arange(0, plan.rows)
    starts = (rows * plan.column_blocks + column_block) * plan.columns
    return starts[:, None] + tl.arange(0, plan.columns)[None, :]


@kernel("heads", "nodes", "tiles")
def forward(
    q: Features,
    k: Features,
    v: Features,
    bias: "tl.tensor | None",
    mask: "tl.tensor | None",
    group: Tables,
    out: Features,
    notes: tl.tensor,
    heads: tl.tensor,
    nodes: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each sample, tile, block of update cells, head, and chunk of `v`."""
    rest, head = _split(tl.program_id(0), heads)
    rest, row_block = _split(rest, plan.row_blocks)
    rest, tile = _split(rest, tiles)
    sample, chunk = rest.to(tl.int64), tl.program_id(1)
    updates = _cells(group.update, tile, group.updates, row_block, plan.rows)
    rows = _unpadded(sample, head, updates, updates >= 0, mask, nodes)

    peak, total, mixed = start_softmax(plan.rows, plan)
    for block in range(plan.column_blocks):
        sensors = _cells(group.sensor, tile, group.sensors, block, plan.columns)
        columns = _unpadded(sample, head, sensors, sensors >= 0, mask, nodes)
        logits = products(q, rows, k, columns, plan.key_chunks, plan) * scale
        if bias is not None:
            logits += tl.load(bias + _bias_places(group, tile, head, row_block, block, plan))
        logits = tl.where(rows.live[:, None] & columns.live[None, :], logits, NOTHING)
        peak, total, mixed = extend_softmax(peak, total, mixed, logits, v, columns, chunk, plan)

    own_notes = notes + (sample * heads + head) * 2 * nodes + updates
    mixed = finish_softmax(peak, total, mixed, own_notes, nodes, (updates >= 0) & (chunk == 0))
    store(out, Rows(sample, head, updates, updates >= 0), chunk, mixed, plan)


@kernel("batch", "heads", "nodes", "tiles")
def backward(
    q: Features,
    k: Features,
    v: Features,
    bias: "tl.tensor | None",
    mask: "tl.tensor | None",
    group: Tables,
    out: Features,
    notes: tl.tensor,
    d_out: Features,
    dq: Features,
    dk: Features,
    dv: Features,
    d_bias: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    nodes: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each block of a tile's pairs, head, and run of samples.

    It adds to `d_bias` once for the whole run. Tiles share sensors, so `dk` and `dv` are sums that
    start at zero, as is `dq` where a tile has several blocks of sensors.
    """
    rest, head = _split(tl.program_id(0), heads)
    rest, column_block = _split(rest, plan.column_blocks)
    rest, row_block = _split(rest, plan.row_blocks)
    run, tile = _split(rest, tiles)
    updates = _cells(group.update, tile, group.updates, row_block, plan.rows)
    sensors = _cells(group.sensor, tile, group.sensors, column_block, plan.columns)
    if bias is not None:
        places = _bias_places(group, tile, head, row_block, column_block, plan)
        own_bias = tl.load(bias + places)
    d_own_bias = tl.full((plan.rows, plan.columns), 0.0, tl.float32)

    for place in range(plan.samples):
        sample = run.to(tl.int64) * plan.samples + place
        present = Rows(sample, head, updates, (updates >= 0) & (sample < batch))
        rows = _unpadded(sample, head, updates, present.live, mask, nodes)
        columns = _unpadded(sample, head, sensors, (sensors >= 0) & (sample < batch), mask, nodes)
        edge = rows.live[:, None] & columns.live[None, :]
        logits = products(q, rows, k, columns, plan.key_chunks, plan) * scale
        if bias is not None:
            logits += own_bias
        own_notes = notes + (sample * heads + head) * 2 * nodes + updates
        alpha = recall(tl.where(edge, logits, NOTHING), own_notes, nodes, rows.live, 1.0)

        d_alpha = products(d_out, rows, v, columns, plan.value_chunks, plan)
        if plan.column_blocks == 1:
            mean = tl.sum(alpha * d_alpha, 1)
        else:
            mean = mean_d_alpha(d_out, out, rows, plan)
        d_logits = tl.where(edge, alpha * (d_alpha - mean[:, None]), 0.0)
        d_own_bias += d_logits

        for chunk in range(plan.value_chunks):
            add(dv, columns, chunk, mix(tl.trans(alpha), d_out, rows, chunk, plan), plan)
        for chunk in range(plan.key_chunks):
            add(dk, columns, chunk, mix(tl.trans(d_logits), q, rows, chunk, plan) * scale, plan)
            d_rows = mix(d_logits, k, columns, chunk, plan) * scale
            if plan.column_blocks == 1:
                store(dq, present, chunk, tl.where(rows.live[:, None], d_rows, 0.0), plan)
            else:
                add(dq, rows, chunk, d_rows, plan)

    if bias is not None:
        tl.atomic_add(d_bias + places, d_own_bias, sem="relaxed")
