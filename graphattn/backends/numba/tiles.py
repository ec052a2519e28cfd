"""Setting up the kernels of the tile forms, one launch for each group of tiles."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.backends.numba import bundle_products, shared_products
from graphattn.backends.numba import tile_kernels as kernels
from graphattn.backends.numba.blocks import DEPTH, POINTERS
from graphattn.backends.numba.job import NOWHERE, feature_rows, ints_at, strided, vector_rows
from graphattn.backends.numba.launch import launch, task_count
from graphattn.backends.numba.operands import ZERO, Tensors, room
from graphattn.backends.numba.pool import new_floats
from graphattn.backends.numba.products import products_of
from graphattn.backends.numba.simd import WIDTH
from graphattn.backends.numba.tile_cells import Walk
from graphattn.backends.numba.tile_sums import NO_SUM, Spills
from graphattn.backends.numba.tile_terms import EdgeValues, Table
from graphattn.forms import tables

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
    on_edges: Tensor | None
    sensor_bias: Tensor | None

    @property
    def layout(self) -> tables.Layout:
        return self.pattern, tuple(self.grid), tuple(self.sensor_grid), self.global_tokens


def forward(inputs: Inputs) -> list[Tensor]:
    tensors = _Tensors(inputs)
    out = tensors.new_for_updates(tensors.v)
    scores = tensors.new_on_edges() if out is None else None
    for index, group in enumerate(tensors.groups):
        if len(group.update):
            job, _memory = tensors.job(index, out, None, tensors.on_edges, scores, backward=False)
            launch(kernels.forward, job)
    return [tensors.output(out) if scores is None else scores]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    tensors = _Tensors(inputs)
    dq = tensors.new_for_updates(tensors.q)
    dk, dv = tensors.new_for_sensors(tensors.k), tensors.new_for_sensors(tensors.v)
    d_edges = tensors.new_on_edges() if "on_edges" in wanted else None
    d_rows, read = (
        (None, d_out.contiguous()) if dv is None else (feature_rows(d_out), tensors.on_edges)
    )
    d_biases = [bias.new_zeros(bias.shape) for bias in inputs.biases if "biases" in wanted]
    first_group = True
    for index, group in enumerate(tensors.groups):
        if not len(group.update):
            continue
        job, _memory = tensors.job(index, d_rows, dq, read, d_edges, backward=True)
        spills, table = Spills(job.walk, group.sensor, dk, dv), job.table
        if index < len(d_biases):
            parts = d_out.new_zeros(job.tasks, *tensors.biases[index].shape)
            table = table._replace(gradient=strided(parts.flatten(0, 1)))
        dk_sum, dv_sum = spills.sums()
        job = job._replace(table=table, dk=dk_sum, dv=dv_sum, first_group=int(first_group))
        launch(kernels.backward, job)
        spills.add()
        if index < len(d_biases):
            torch.sum(parts[..., : job.walk.sensors], 0, out=d_biases[index])
        first_group = False
    return tensors.gradients(wanted, q=dq, k=dk, v=dv, on_edges=d_edges) | {"biases": d_biases}


class _Tensors(Tensors):
    inputs: Inputs

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, inputs.updates, inputs.sensors)
        chosen = [table.contiguous() for table in inputs.chosen]
        self.groups: Sequence[tables.Group] = [
            tables.Group(*chosen[i : i + 3]) for i in range(0, len(chosen), 3)
        ] or tables.groups(inputs.layout, _CPU)
        self.biases = [vector_rows(bias) for bias in inputs.biases]
        self.on_edges = None if inputs.on_edges is None else inputs.on_edges.contiguous()
        masks = inputs.update_mask, inputs.sensor_mask
        self.masks = [None if mask is None else mask[:, None].float() for mask in masks]

    def new_on_edges(self) -> Tensor:
        """No kernel writes the edges of padding."""
        values = new_floats(self.batch, self.heads, tables.edge_count(self.inputs.layout))
        return values.zero_() if any(mask is not None for mask in self.masks) else values

    def job(
        self,
        index: int,
        out: Tensor | None,
        dq: Tensor | None,
        read: Tensor | None,
        written: Tensor | None,
        backward: bool,
    ) -> tuple[kernels.Job, Any]:
        """A group's job and its memory. `read` and `written` are on the edges."""
        update, sensor, variant = self.groups[index]
        walk = self._walk(update, sensor)
        lanes, listed = walk.updates * walk.span, walk.sensors * walk.span
        nodes = 2 * (lanes + WIDTH + listed) + DEPTH + POINTERS
        dim = max(self.key_dim, self.value_dim)
        memory, scratches, own = room(
            walk.tasks, lanes, walk.sensors, listed, dim, nodes=(nodes, 0)
        )
        products = products_of(shared_products if walk.span == 1 else bundle_products, backward)
        first = rank = None
        if read is not None or written is not None:
            first, *ranks = tables.edge_places(self.inputs.layout, _CPU)
            rank = ranks[index]
        bias, sensor_bias = self.biases[index : index + 1], self.inputs.sensor_bias
        job = kernels.Job(
            tasks=walk.tasks,
            walk=walk,
            op=self.operands(products, out, dq),
            self_loops=int(self.inputs.self_loops),
            table=Table(strided(bias[0]) if bias else NOWHERE, NOWHERE, ints_at(variant)),
            edges=EdgeValues(strided(read), strided(written), ints_at(first), ints_at(rank)),
            sensor_bias=ZERO if sensor_bias is None else strided(sensor_bias, self.heads),
            dk=NO_SUM,
            dv=NO_SUM,
            first_group=0,
            scratches=scratches,
            nodes=own["nodes"],
        )
        return job, (memory, first, rank)

    def _walk(self, update: Tensor, sensor: Tensor) -> Walk:
        (tiles, updates), sensors = update.shape, sensor.shape[-1]
        span = WIDTH if updates == 1 and tiles >= WIDTH // 2 else 1
        stops, by_sample, by_head = -(-tiles // span), 0, 0
        if sensor.ndim == 4:
            by_sample, by_head = (sensor.stride(i) * (sensor.shape[i] > 1) for i in (0, 1))
        enough = self.batch * stops >= _LEAST_VISITS_A_TASK * torch.get_num_threads()
        alike = not by_head and sensors <= _MOST_SENSORS_FOR_ALL_HEADS
        together = self.heads if enough and alike else 1
        return Walk(
            task_count(self.batch * self.heads // together * stops),
            self.batch, self.heads, together, stops, span, tiles, updates, sensors, self.sensors,
            ints_at(update), ints_at(sensor), by_sample, by_head, *map(strided, self.masks),
        )  # fmt: skip
