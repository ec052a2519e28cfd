"""Setting up the kernels of the tile forms, one launch for each group of tiles."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.numba import bundle_products, shared_products
from graphattn.core.backends.numba import tile_kernels as kernels
from graphattn.core.backends.numba.job import NOWHERE, feature_rows, ints_at, strided, vector_rows
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.operands import ZERO, Tensors, room, summed
from graphattn.core.backends.numba.pool import new_floats
from graphattn.core.backends.numba.products import products_of
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.backends.numba.tile_cells import Walk, room_for_lists
from graphattn.core.backends.numba.tile_sums import NO_SUM, Spills
from graphattn.core.backends.numba.tile_terms import EdgeValues, Table
from graphattn.core.forms import tables

_NO_SUMS = kernels.Sums(NO_SUM, NO_SUM, 0, NOWHERE)
_CPU = torch.device("cpu")
_LEAST_VISITS_A_TASK = 8
_MOST_SENSORS_FOR_ALL_HEADS = 256
"""Up to here a tile's heads go together, as they lie in memory; above, a head's tiles do."""


class Inputs(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    """None for the scores themselves."""
    terms: list[Tensor]
    scale: float
    softmax: bool
    self_loops: bool
    keys: list[Tensor]
    threshold: int
    rate: float
    update_mask: Tensor | None
    sensor_mask: Tensor | None
    batch: int
    heads: int

    updates: int
    sensors: int
    chosen: list[Tensor]
    """The tables of each group in turn, where no pattern gives them."""
    pattern: str
    grid: list[int]
    sensor_grid: list[int]
    global_tokens: int
    biases: list[Tensor]
    matrix: Tensor | None
    """A dense graph, `(batch or 1, heads or 1, updates, sensors)`: its weights, or its logits."""
    on_edges: Tensor | None
    sensor_bias: Tensor | None

    @property
    def layout(self) -> tables.Layout:
        return self.pattern, tuple(self.grid), tuple(self.sensor_grid), self.global_tokens


def forward(inputs: Inputs) -> list[Tensor]:
    t = _Tensors(inputs)
    out = t.new_for_updates(t.v)
    scores = t.new_on_edges() if out is None else None
    for index, group in enumerate(t.groups):
        if (walk := t.walk(group)).tiles:
            t.launch(index, walk, out, t.on_edges, scores)
    return [t.output(out) if scores is None else scores]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    t = _Tensors(inputs)
    dq, dk, dv = t.new_for_updates(t.q), t.new_for_sensors(t.k), t.new_for_sensors(t.v)
    d_edges = t.new_on_edges() if "on_edges" in wanted else None
    d_rows, read = (None, d_out.contiguous()) if dv is None else (feature_rows(d_out), t.on_edges)
    d_tables, first_group = [], 1
    for index, group in enumerate(t.groups):
        walk, d_table = t.walk(group), None
        if index < len(t.tables) and ("biases" in wanted or "matrix" in wanted):
            _, variants, *cells = t.tables[index].shape
            planes = (walk.tasks * t.heads, variants) if inputs.biases else (t.heads, t.batch)
            d_table = d_out.new_zeros(*planes, *cells)
        if walk.tiles:
            spills = Spills(walk, group.sensor, dk, dv)
            dk_sum, dv_sum = spills.sums()
            sums = kernels.Sums(dk_sum, dv_sum, first_group, strided(d_table))
            t.launch(index, walk, d_rows, read, d_edges, dq, sums)
            spills.add()
            first_group = 0
        if d_table is not None:
            d_tables.append(d_table[..., : walk.sensors])
    gradients = t.gradients(wanted, q=dq, k=dk, v=dv, on_edges=d_edges)
    if inputs.matrix is None:
        return gradients | {"biases": [d.unflatten(0, (-1, t.heads)).sum(0) for d in d_tables]}
    return gradients | {
        "matrix": [summed(d.transpose(0, 1), inputs.matrix).contiguous() for d in d_tables]
    }


class _Tensors(Tensors):
    inputs: Inputs

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, inputs.updates, inputs.sensors)
        chosen = [table.contiguous() for table in inputs.chosen]
        self.groups: Sequence[tables.Group] = [
            tables.Group(*chosen[i : i + 3]) for i in range(0, len(chosen), 3)
        ] or tables.groups(inputs.layout, _CPU)
        given = inputs.biases if inputs.matrix is None else [inputs.matrix]
        self.tables = [vector_rows(table) for table in given]
        if inputs.matrix is not None:
            self.tables = [self.tables[0].transpose(0, 1)]
        self.on_edges = None if inputs.on_edges is None else inputs.on_edges.contiguous()
        masks = inputs.update_mask, inputs.sensor_mask
        self.masks = [
            None if m is None else (m if m.ndim == 3 else m[:, None]).float() for m in masks
        ]

    def new_on_edges(self) -> Tensor:
        """No kernel writes the edges of padding."""
        values = new_floats(self.batch, self.heads, tables.edge_count(self.inputs.layout))
        return values.zero_() if any(mask is not None for mask in self.masks) else values

    def launch(
        self,
        index: int,
        walk: Walk,
        out: Tensor | None,
        read: Tensor | None,
        written: Tensor | None,
        dq: Tensor | None = None,
        sums: kernels.Sums = _NO_SUMS,
    ) -> None:
        """Run a group, backward if there are `sums`. `read` and `written` are on the edges."""
        inputs, backward = self.inputs, sums is not _NO_SUMS
        lanes, listed = walk.updates * walk.span, walk.sensors * walk.span
        dim, lists = max(self.key_dim, self.value_dim), (room_for_lists(walk), 0)
        _memory, scratches, own = room(walk.tasks, lanes, walk.sensors, listed, dim, lists=lists)
        products = products_of(shared_products if walk.span == 1 else bundle_products, backward)
        first = rank = None
        if read is not None or written is not None:
            first, *ranks = tables.edge_places(inputs.layout, _CPU)
            rank = ranks[index]
        table = strided(self.tables[index]) if index < len(self.tables) else NOWHERE
        job = kernels.Job(
            tasks=walk.tasks,
            walk=walk,
            op=self.operands(products, out, dq),
            self_loops=int(inputs.self_loops),
            table=Table(table, ints_at(self.groups[index].variant), int(inputs.matrix is not None)),
            edges=EdgeValues(strided(read), strided(written), ints_at(first), ints_at(rank)),
            sensor_bias=ZERO
            if inputs.sensor_bias is None
            else strided(inputs.sensor_bias, self.heads),
            sums=sums,
            scratches=scratches,
            lists=own["lists"],
        )
        launch(kernels.backward if backward else kernels.forward, job)

    def walk(self, group: tables.Group) -> Walk:
        update, sensor, _ = group
        (tiles, updates), sensors = update.shape, sensor.shape[-1]
        span = WIDTH if updates == 1 and tiles >= WIDTH // 2 else 1
        stops, by_sample, by_head = -(-tiles // span), 0, 0
        if sensor.ndim == 4:
            by_sample, by_head = (sensor.stride(i) * (sensor.shape[i] > 1) for i in (0, 1))
        enough = self.batch * stops >= _LEAST_VISITS_A_TASK * torch.get_num_threads()
        alike = (
            not by_head and self.inputs.matrix is None and sensors <= _MOST_SENSORS_FOR_ALL_HEADS
        )
        together = self.heads if enough and alike else 1
        return Walk(
            task_count(self.batch * self.heads // together * stops),
            self.batch, self.heads, together, stops, span, tiles, updates, sensors, self.sensors,
            ints_at(update), ints_at(sensor), by_sample, by_head, *map(strided, self.masks),
        )  # fmt: skip
