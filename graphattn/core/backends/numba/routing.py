"""A routed graph's choice on the CPU: setting up the kernels that group the keys and vote."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import group_kernel, shared_products, vote_kernel
from graphattn.core.backends.numba.job import allocate, floats_at, in_vectors, ints_at, strided
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.products import products_of
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.backends.routed import Question, new_choice
from graphattn.core.forms.routed import TILE_CELLS


def _choose(asked: Question) -> list[Tensor]:
    members, ranking = new_choice(asked)
    means, log_sizes = _group(asked, members)
    votes = means.new_empty(ranking.shape)
    _vote(asked, means, log_sizes, votes)
    # NumPy sorts several times as fast as torch.
    return [members, torch.from_numpy(votes.neg_().numpy().argsort())]


def _group(asked: Question, members: Tensor) -> tuple[Tensor, Tensor]:
    """Fill `members`, and give the groups' mean keys and the logarithms of their sizes."""
    k, (batch, heads, groups, size) = in_vectors(asked.k), members.shape
    sensors, dim = k.shape[2:]
    real = (
        k.new_ones(1, sensors, dtype=torch.bool) if asked.sensor_mask is None else asked.sensor_mask
    )
    real = real[:, asked.leaders :].expand(batch, -1)
    order = asked.leaders + (~real).argsort(dim=1, stable=True)
    members.flatten(2).copy_(F.pad(order, (0, groups * size - order.shape[1]), value=-1)[:, None])
    counts, means, tasks = (
        real.sum(1),
        k.new_empty(batch * heads, groups, dim),
        task_count(batch * heads),
    )
    _memory, scratch = allocate(
        tasks, keys=(sensors, dim), sample=(sensors, 0), heights=(1, sensors), vectors=(2, dim)
    )
    job = group_kernel.Job(
        tasks=tasks,
        planes=batch * heads,
        heads=heads,
        sensors=sensors,
        dim=dim,
        groups=groups,
        size=size,
        levels=(groups - 1).bit_length(),
        k=strided(k),
        real=ints_at(counts),
        members=ints_at(members),
        means=floats_at(means),
        **scratch,
    )
    launch(group_kernel.kernel, job)
    return means, (counts[:, None] - size * torch.arange(groups, device=k.device)).clamp(
        0, size
    ).float().log()


def _vote(asked: Question, means: Tensor, log_sizes: Tensor, votes: Tensor) -> None:
    q, (batch, heads, tiles, groups) = in_vectors(asked.q), votes.shape
    cells = F.pad(asked.tiles, (0, TILE_CELLS - asked.tiles.shape[1]), value=-1)
    if asked.update_mask is not None:
        cells = torch.where(asked.update_mask[:, cells], cells, -1).sort(descending=True).values
    cells, dim = cells.expand(batch, -1, -1).contiguous(), q.shape[3]
    tasks = task_count(batch * heads * tiles)
    _memory, scratch = allocate(
        tasks,
        zeros=(1, dim),
        q_rows=(TILE_CELLS, 0),
        mean_rows=(groups, 0),
        scores=(TILE_CELLS, groups),
        spare=(TILE_CELLS, dim),
        sums=(1, groups * WIDTH),
    )
    job = vote_kernel.Job(
        tasks=tasks,
        planes=batch * heads,
        heads=heads,
        tiles=tiles,
        groups=groups,
        dim=dim,
        scale=asked.q.shape[3] ** -0.5,
        pair=products_of(shared_products, False).pair,
        q=strided(q),
        cells=ints_at(cells),
        means=floats_at(means),
        log_sizes=floats_at(log_sizes),
        votes=floats_at(votes),
        **scratch,
    )
    launch(vote_kernel.kernel, job)


KERNEL = Kernel("cpu_routing", Question, _choose, lambda *unused: {}, new_choice)
