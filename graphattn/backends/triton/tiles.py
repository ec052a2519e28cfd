"""Setting up the kernels of pattern + `dot`, one launch for each group of tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from graphattn.backends.fused import new_features
from graphattn.backends.triton import tile_kernels as kernels
from graphattn.backends.triton.launch import (
    Plan,
    block_size,
    blocks,
    features,
    launch,
    new_sums,
    padded,
    plan_fields,
    power_of_two,
    trimmed,
)
from graphattn.backends.triton.tile_kernels import Tables
from graphattn.forms.tables import Group

_MOST_SAMPLES = 8
"""How many samples a program of the backward pass sums before it adds to the bias gradient."""


@dataclass(frozen=True)
class TilePlan(Plan):
    """Update cells are the rows of a block, and sensor cells its columns."""

    rows: int
    columns: int
    row_blocks: int
    column_blocks: int
    samples: int


def new_notes(v: Tensor) -> list[Tensor]:
    """Room for the peak and the total of each node's softmax."""
    return [v.new_empty((*v.shape[:2], 2, v.shape[2]), dtype=torch.float32)]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor],
    mask: Tensor | None,
    groups: Sequence[Group],
) -> list[Tensor]:
    """The output and the notes."""
    batch, heads, nodes, key_dim = q.shape
    out, (notes,) = new_features(v), new_notes(v)
    inputs, mask = [features(x) for x in (q, k, v)], _full_mask(mask, batch)
    for group, bias in zip_longest(groups, biases):
        plan, tiles = _plan(q, v, group, samples=1), len(group.update)
        bias = None if bias is None else _padded(bias, plan)
        launch(
            kernels.forward,
            (batch * tiles * plan.row_blocks * heads, plan.value_chunks),
            v.device,
            *(*inputs, bias, mask, _tables(group, bias), features(out), notes),
            *(heads, nodes, tiles, key_dim**-0.5, plan),
            warps=_warps(plan, v),
        )
    return [out, notes]


def backward(
    d_out: Tensor,
    out: Tensor,
    notes: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor],
    mask: Tensor | None,
    groups: Sequence[Group],
) -> list[Tensor]:
    """The gradients of `q`, `k`, `v` and each bias."""
    batch, heads, nodes, key_dim = q.shape
    samples = min(power_of_two(batch), _MOST_SAMPLES)
    plans = [_plan(q, v, group, samples) for group in groups]
    dq = new_features(q) if all(plan.column_blocks == 1 for plan in plans) else new_sums(q)
    sums = [dq, new_sums(k), new_sums(v)]
    inputs, mask = [features(x) for x in (q, k, v)], _full_mask(mask, batch)
    results = [features(out), notes.contiguous(), *map(features, (d_out, *sums))]
    tables = list(map(_padded, biases, plans))
    d_tables = [table.new_zeros(table.shape) for table in tables]
    for group, plan, bias, d_bias in zip_longest(groups, plans, tables, d_tables):
        tiles = len(group.update)
        launch(
            kernels.backward,
            (blocks(batch, samples) * tiles * plan.row_blocks * plan.column_blocks * heads,),
            v.device,
            *(*inputs, bias, mask, _tables(group, bias), *results, d_bias),
            *(batch, heads, nodes, tiles, key_dim**-0.5, plan),
            warps=_warps(plan, v),
        )
    return [*(x.to(v.dtype) for x in sums), *map(trimmed, d_tables, biases)]


def _plan(q: Tensor, v: Tensor, group: Group, samples: int) -> TilePlan:
    updates, sensors = group.update.shape[1], group.sensor.shape[1]
    largest = 32 if v.dtype == torch.float32 else 64  # or a block would not fit in the registers
    rows, columns = block_size(updates, largest), block_size(sensors, largest)
    counts = blocks(updates, rows), blocks(sensors, columns)
    return TilePlan(*plan_fields(q, v), rows, columns, *counts, samples)


def _padded(bias: Tensor, plan: TilePlan) -> Tensor:
    return padded(bias, plan.row_blocks * plan.rows, plan.column_blocks * plan.columns)


def _warps(plan: TilePlan, v: Tensor) -> int:
    """A warp for every 2 KiB of the largest block. More would repeat one another's work."""
    largest = max(plan.rows * plan.columns, plan.rows * plan.chunk, plan.columns * plan.chunk)
    return min(max(largest * v.element_size() // 2048, 1), 4)


def _tables(group: Group, bias: Tensor | None) -> Tables:
    update, sensor, variant = (table.contiguous() for table in group)
    variants = 1 if bias is None else bias.shape[1]
    return Tables(update, sensor, variant, variants, update.shape[1], sensor.shape[1])


def _full_mask(mask: Tensor | None, batch: int) -> Tensor | None:
    return None if mask is None else mask.expand(batch, -1).int().contiguous()
