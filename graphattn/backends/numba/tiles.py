"""Setting up the kernels of pattern + `dot`, one launch for each group of tiles."""

from collections.abc import Sequence
from types import ModuleType

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from graphattn.backends.numba import cell_kernels
from graphattn.backends.numba import tile_kernels as kernels
from graphattn.backends.numba.job import (
    NOWHERE,
    allocate,
    feature_rows,
    floats_at,
    ints_at,
    strided,
    trimmed,
    whole_vectors,
)
from graphattn.backends.numba.launch import launch, task_count
from graphattn.backends.numba.pool import new_features
from graphattn.backends.numba.simd import WIDTH
from graphattn.backends.numba.tile_cells import Sizes, Tables
from graphattn.backends.numba.tile_softmax import Bias
from graphattn.backends.numba.tile_sums import Spills, Sum
from graphattn.forms.tables import Group

_NO_SUM = Sum(NOWHERE, NOWHERE, ints_at(None))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor],
    mask: Tensor | None,
    groups: Sequence[Group],
) -> Tensor:
    inputs = _Inputs(q, k, v, biases, mask)
    out = inputs.new_like(inputs.v)
    for index, group in enumerate(groups):
        if len(group.update):
            module, group = _plan(group)
            job, _memory = inputs.job(index, group, out, module)
            launch(module.forward, job)
    return trimmed(out, v)


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor],
    mask: Tensor | None,
    groups: Sequence[Group],
) -> list[Tensor]:
    """The gradients of `q`, `k`, `v` and each bias."""
    inputs, d_out = _Inputs(q, k, v, biases, mask), feature_rows(d_out)
    dq, dk, dv = inputs.new_like(inputs.q), new_features(inputs.k), new_features(inputs.v)
    d_biases, first_group = [], True
    for index, group in enumerate(groups):
        updates, sensors = group.update.shape[1], group.sensor.shape[1]
        module, group = _plan(group)
        job, _memory = inputs.job(index, group, d_out, module)
        n = job.sizes
        stride = sensors if module is cell_kernels else n.lanes
        d_bias = q.new_zeros(job.tasks, n.heads, job.bias.variants, updates, stride)
        if n.tiles:
            spills = Spills(job.tasks, n, group.sensor, dk, dv)
            dk_sum, dv_sum = spills.sums()
            job = job._replace(
                bias=job.bias._replace(gradient=floats_at(d_bias)),
                dq=strided(dq),
                dk=dk_sum,
                dv=dv_sum,
                first_group=int(first_group),
            )
            launch(module.backward, job)
            spills.add()
            first_group = False
        if job.bias.variants:
            d_biases.append(d_bias[..., :sensors].sum(0))
    return [trimmed(dq, q), trimmed(dk, k), trimmed(dv, v), *d_biases]


def _plan(group: Group) -> tuple[ModuleType, Group]:
    """The kernels that suit a group, and its tables as they read them."""
    tiles, updates = group.update.shape
    if updates > 1 or tiles < WIDTH // 2:
        return kernels, group
    spare = -tiles % WIDTH
    update, sensor = (F.pad(table, (0, 0, 0, spare), value=-1) for table in group[:2])
    sensor = rearrange(sensor, "(strip lane) cell -> strip (cell lane)", lane=WIDTH).contiguous()
    return cell_kernels, Group(update.view(-1, WIDTH), sensor, F.pad(group.variant, (0, spare)))


class _Inputs:
    """The tensors as the kernels read them. It keeps any copies alive while they do."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor], mask: Tensor | None
    ) -> None:
        self.scale = float(q.shape[-1] ** -0.5)
        self.q, self.k, self.v = feature_rows(q), feature_rows(k), feature_rows(v)
        self.biases = [bias.contiguous() for bias in biases]
        self.mask = None if mask is None else mask.expand(len(q), -1).long().contiguous()

    def new_like(self, tensor: Tensor) -> Tensor:
        """Room for a row an update cell. No kernel writes those of padding."""
        return new_features(tensor) if self.mask is None else new_features(tensor).zero_()

    def job(
        self, index: int, group: Group, out: Tensor, module: ModuleType
    ) -> tuple[kernels.Job, Tensor]:
        batch, heads, nodes, key_dim = self.q.shape
        (tiles, updates), sensors = group.update.shape, group.sensor.shape[1]
        lanes, value_dim = whole_vectors(sensors), self.v.shape[-1]
        tasks, chunk = task_count(batch * tiles * heads), min(updates, kernels.CHUNK)
        by_tile = module is kernels
        memory, scratch = allocate(
            tasks,
            blank=(2, max(key_dim, value_dim)),
            nodes=(lanes + updates, 0),
            deaf=(1, lanes),
            **dict.fromkeys(("q_rows", "out_rows", "dq_rows"), (chunk, 0)),
            **dict.fromkeys(("k_rows", "v_rows", "dk_rows", "dv_rows"), (lanes, 0)),
            k_t=(key_dim * by_tile, lanes),
            v_t=(value_dim * by_tile, lanes),
            alpha=(chunk if by_tile else 1, lanes),
            d_alpha=(chunk if by_tile else 1, lanes),
        )
        bias = Bias(0, NOWHERE, floats_at(None))
        if index < len(self.biases):
            table = self.biases[index]
            bias = bias._replace(variants=table.shape[1], values=strided(table))
        update, sensor, variant = map(ints_at, group)
        job = kernels.Job(
            tasks=tasks,
            sizes=Sizes(batch, heads, nodes, tiles, updates, sensors, lanes, key_dim, value_dim),
            tables=Tables(update, sensor, variant, int(self.mask is not None), ints_at(self.mask)),
            scale=self.scale,
            bias=bias,
            q=strided(self.q),
            k=strided(self.k),
            v=strided(self.v),
            out=strided(out),
            dq=NOWHERE,
            dk=_NO_SUM,
            dv=_NO_SUM,
            first_group=0,
            **scratch,
        )
        return job, memory
