"""Setting up the kernels of Top-k + `gat`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphattn.backends.numba import topk_kernels as kernels
from graphattn.backends.numba.job import (
    NOWHERE,
    allocate,
    feature_rows,
    floats_at,
    strided,
    trimmed,
    vector_rows,
    whole_vectors,
)
from graphattn.backends.numba.launch import launch, task_count
from graphattn.backends.numba.pool import new_features
from graphattn.backends.numba.topk_rows import Calibration, Setup
from graphattn.backends.pairs import TopKSettings
from graphattn.forms.ranked import SYMMETRIES


def forward(
    q: Tensor, k: Tensor, v: Tensor, terms: Tensor, tables: Sequence[Tensor], settings: TopKSettings
) -> tuple[Tensor, Tensor]:
    """The output, and each row's threshold and ties. Those and `terms` are `(b, h, 2, nodes)`."""
    inputs = _Inputs(q, k, v, terms, tables, settings)
    out, found = new_features(inputs.v), torch.empty_like(inputs.terms)
    job, _memory = inputs.job(out, found, backward=False)
    launch(kernels.forward, job)
    return trimmed(out, v), found[..., : q.shape[2]].contiguous()


def backward(
    d_out: Tensor,
    found: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Tensor,
    tables: Sequence[Tensor],
    settings: TopKSettings,
) -> list[Tensor]:
    """The gradients of `q`, `k`, `v`, `terms` and each table."""
    inputs = _Inputs(q, k, v, terms, tables, settings)
    d_out, found = feature_rows(d_out), vector_rows(found)
    dq, dk, dv = new_features(inputs.q), new_features(inputs.k), new_features(inputs.v)
    d_terms = torch.empty_like(inputs.terms)
    job, _memory = inputs.job(d_out, found, backward=True)
    nodes = job.setup.nodes
    d_tables = q.new_zeros(job.tasks, len(tables), nodes, job.setup.lanes)
    job = job._replace(
        calibration=job.calibration._replace(gradients=floats_at(d_tables)),
        dq=strided(dq),
        dk=strided(dk),
        dv=strided(dv),
        d_terms=floats_at(d_terms),
    )
    launch(kernels.backward, job)
    if settings.binary:
        dq, dk = dq.zero_(), dk.zero_()
    return [
        *(trimmed(dq, q), trimmed(dk, k), trimmed(dv, v), d_terms[..., :nodes].contiguous()),
        *(d_tables[:, index, :, :nodes].sum(0) for index in range(len(tables))),
    ]


class _Inputs:
    """The tensors as the kernels read them. It keeps any copies alive while they do."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        terms: Tensor,
        tables: Sequence[Tensor],
        settings: TopKSettings,
    ) -> None:
        self.q, self.k, self.v = feature_rows(q), feature_rows(k), feature_rows(v)
        self.terms, *self.tables = (vector_rows(x) for x in (terms, *tables))
        batch, heads, nodes, key_dim = self.q.shape
        self.setup = Setup(
            planes=batch * heads,
            heads=heads,
            nodes=nodes,
            lanes=whole_vectors(nodes),
            key_dim=key_dim,
            value_dim=self.v.shape[-1],
            picks=settings.picks,
            symmetry=SYMMETRIES.index(settings.symmetrize),
            self_loops=int(settings.self_loops),
            binary=int(settings.binary),
            scale=float(q.shape[-1] ** -0.5),
        )

    def job(self, out: Tensor, found: Tensor, backward: bool) -> tuple[kernels.Job, Tensor]:
        s, tasks = self.setup, task_count(self.setup.planes)
        dim = max(s.key_dim, s.value_dim)
        memory, scratch = allocate(
            tasks,
            zeros=(1, dim),
            rows=(s.lanes, 0),
            other_rows=(s.lanes, 0),
            marks=(s.lanes, s.lanes),
            d_marks=(s.lanes if backward else 0, s.lanes),
            **dict.fromkeys(("picks", "weights", "alpha", "d_alpha"), (kernels.CHUNK, s.lanes)),
            transposed=(dim, s.lanes),
            dense=(s.nodes, dim),
            sums=(s.nodes, dim),
        )
        shift, gain = self.tables or (None, None)
        nothing = floats_at(None)
        job = kernels.Job(
            tasks=tasks,
            setup=s,
            calibration=Calibration(len(self.tables), floats_at(shift), floats_at(gain), nothing),
            q=strided(self.q),
            k=strided(self.k),
            v=strided(self.v),
            terms=floats_at(self.terms),
            found=floats_at(found),
            out=strided(out),
            dq=NOWHERE,
            dk=NOWHERE,
            dv=NOWHERE,
            d_terms=nothing,
            **scratch,
        )
        return job, memory
