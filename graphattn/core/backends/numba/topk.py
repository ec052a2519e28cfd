"""Setting up the kernels of Top-k."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends import ranked
from graphattn.core.backends.call import Call
from graphattn.core.backends.fused import new_rows
from graphattn.core.backends.inputs import call_fields
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import shared_products
from graphattn.core.backends.numba import topk_kernels as kernels
from graphattn.core.backends.numba.blocks import LANES_OF_A_BLOCK, POINTERS
from graphattn.core.backends.numba.job import (
    feature_rows,
    floats_at,
    ints_at,
    strided,
    whole_vectors,
)
from graphattn.core.backends.numba.launch import Kernel as Pass
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.operands import ZERO, Tensors, room
from graphattn.core.backends.numba.pool import new_features
from graphattn.core.backends.numba.products import products_of
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.backends.numba.topk_weights import Weighing
from graphattn.core.backends.ranked import Inputs
from graphattn.core.forms.picking import picks
from graphattn.core.forms.ranked import SYMMETRIES
from graphattn.core.tensors.caching import cached


def run(call: Call) -> Tensor:
    q, k = (x.float() for x in ranked.features(call))
    return KERNEL(ranked.inputs_of(call, q, k, call_fields(call)), call)


def new_results(x: Inputs) -> list[Tensor]:
    found = x.ranking_q.new_empty(x.batch, x.heads, 4, whole_vectors(x.updates))
    if x.v is None:
        return [found.new_empty(x.batch, x.heads, x.updates + x.sensors), found]
    return [new_rows(x.v, x.heads, x.updates), found]


def forward(inputs: Inputs) -> list[Tensor]:
    """The result, and each update node's `Cut`."""
    t = _Tensors(inputs)
    found = t.ranking_q.new_empty(t.batch, t.heads, 4, t.lanes)
    if t.v is None:
        into, out_of = (found.new_zeros(t.batch, t.heads, size) for size in (t.lanes, t.sensors))
        t.launch(kernels.forward, found, into, out_of, {})
        return [torch.cat([into[..., : t.updates], out_of], dim=2), found]
    out = t.new_for_updates(t.v)
    t.launch(kernels.forward, found, out, None, {})
    return [t.output(out), found]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    t = _Tensors(inputs)
    full = {"q": t.new_for_updates(t.q), "k": t.new_for_sensors(t.k), "v": t.new_for_sensors(t.v)}
    if "ranking_q" in wanted or "ranking_k" in wanted:
        full["ranking_q"] = t.new_for_updates(t.ranking_q)
        full["ranking_k"] = t.new_for_sensors(t.ranking_k)
    d_tables = d_out.new_zeros(t.tasks, 2, *t.tables[0].shape) if t.tables else None
    sums = full | {"tables": d_tables}
    if t.v is None:
        t.launch(kernels.backward, kept[0], d_out[..., : t.updates], d_out[..., t.updates :], sums)
    else:
        t.launch(kernels.backward, kept[0], feature_rows(d_out), None, sums)
    gradients = t.gradients(wanted, **full)
    if d_tables is not None:
        cells = slice(inputs.global_tokens, t.updates)
        tables = d_tables.sum(0).transpose(2, 3).contiguous().flatten(1, 2)[:, cells, cells]
        gradients["calibration"] = [table.clone() for table in tables.unbind()]
    return gradients


KERNEL = Kernel("cpu_topk", Inputs, forward, backward, new_results)


class _Tensors(Tensors[Inputs]):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.ranking_q, self.ranking_k = map(feature_rows, (inputs.ranking_q, inputs.ranking_k))
        self.lanes, self.tasks = whole_vectors(self.updates), task_count(self.batch * self.heads)
        self.tables = list(map(self._as_strips, inputs.calibration, (0.0, 1.0)))

    def new_for_updates(self, like: Tensor | None) -> Any:
        """Room for a row as wide as `like`'s for each query. No kernel writes those of padding."""
        rows = self._new(like, self.updates)
        return rows if rows is None or self.inputs.update_mask is None else rows.zero_()

    def new_for_sensors(self, like: Tensor | None) -> Any:
        return self._new(like, self.sensors)

    def _new(self, like: Tensor | None, nodes: int) -> Tensor | None:
        return None if like is None else new_features(self.batch, self.heads, nodes, like.shape[3])

    def _as_strips(self, table: Tensor, neutral: float) -> Tensor:
        """From `(update, sensor)` on the grid to `(strip, sensor, lane)` on all nodes."""
        leaders, spare = self.inputs.global_tokens, self.lanes - self.updates
        if leaders or spare:
            table = F.pad(table, (leaders, 0, leaders, spare), value=neutral)
        return table.reshape(-1, WIDTH, self.sensors).transpose(1, 2).contiguous()

    def _nodes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The lists of `Nodes`, and `Ranking.counts`."""
        i = self.inputs
        sizes = self.batch, self.updates, self.sensors, i.global_tokens, i.amount, i.is_share
        if i.update_mask is None and i.sensor_mask is None:
            return _nodes_without_padding(*sizes)
        return _nodes(*sizes, i.update_mask, i.sensor_mask)

    def launch(
        self,
        kernel: Pass,
        found: Tensor,
        out: Tensor,
        out_degrees: Tensor | None,
        gradients: dict[str, Any],
    ) -> None:
        inputs, sensors, backward = self.inputs, self.sensors, kernel is kernels.backward
        dim, block = self.ranking_q.shape[3], (min(self.lanes, LANES_OF_A_BLOCK), sensors)
        _memory, scratches, own = room(
            self.tasks, self.updates, sensors, sensors, max(dim, self.key_dim, self.value_dim),
            marks=(self.lanes, sensors), d_marks=(self.lanes * backward, sensors),
            weights=block, mirrors=block, heard=(sensors, 0),
        )  # fmt: skip
        update_lists, sensor_lists, counts = self._nodes()
        ranking = kernels.Ranking(
            q=strided(self.ranking_q, self.heads),
            k=strided(self.ranking_k, self.heads),
            dq=strided(gradients.get("ranking_q")),
            dk=strided(gradients.get("ranking_k")),
            dim=dim,
            scale=inputs.ranking_q.shape[3] ** -0.5,
            leaders=inputs.global_tokens,
            self_loops=int(inputs.adds_loops),
            binary=int(inputs.binary),
            counts=ints_at(counts),
            found=strided(found),
            searching=int(not backward),
        )
        shift, gain = map(floats_at, self.tables or (None, None))
        job = kernels.Job(
            tasks=self.tasks,
            planes=self.batch * self.heads,
            heads=self.heads,
            nodes=kernels.Nodes(
                self.updates, sensors, ints_at(update_lists), ints_at(sensor_lists)
            ),
            ranking=ranking,
            weighing=Weighing(sensors, SYMMETRIES.index(inputs.symmetrize), shift, gain),
            op=self.operands(products_of(shared_products, backward), out, gradients.get("q")),
            out_degrees=strided(out_degrees),
            self_loops=int(inputs.self_loops),
            zero=ZERO,
            dk=strided(gradients.get("k")),
            dv=strided(gradients.get("v")),
            d_tables=floats_at(gradients.get("tables")),
            scratches=scratches,
            **own,
        )
        launch(kernel, job)


def _nodes(
    batch: int,
    updates: int,
    sensors: int,
    leaders: int,
    amount: float,
    is_share: bool,
    update_mask: Tensor | None = None,
    sensor_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    update_lists = _listed(batch, updates, whole_vectors(updates), update_mask)
    sensor_lists = _listed(batch, sensors, sensors, sensor_mask)
    real = sensor_lists.numpy()[: batch * sensors].reshape(batch, sensors) >= 0
    among = real[:, leaders:].sum(1)
    picked = [picks(amount if is_share else int(amount), count) for count in among.tolist()]
    counts = np.stack([real.sum(1), among, picked], axis=1, dtype=np.int64)
    return update_lists, sensor_lists, torch.from_numpy(counts)


_nodes_without_padding = cached(_nodes)


def _listed(batch: int, nodes: int, length: int, mask: Tensor | None) -> Tensor:
    """Each sample's list, and room behind them for reading ahead."""
    lists = np.full(batch * length + LANES_OF_A_BLOCK + POINTERS, -1, np.int64)
    own = lists[: batch * length].reshape(batch, length)[:, :nodes]
    np.copyto(own, np.arange(nodes), where=True if mask is None else mask.numpy())
    return torch.from_numpy(lists)
