"""A routed graph's choice on a GPU, where plain torch would spend its time starting kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.routed import TAME, Question, group_means, new_choice
from graphattn.core.backends.triton import routing_kernels as kernels
from graphattn.core.backends.triton.launch import (
    Numbers,
    block_size,
    blocks,
    features,
    launch,
    numbers,
    varying,
)
from graphattn.core.forms.routed import TILE_CELLS
from graphattn.core.forms.tiles import present

WIDEST_HEAD = 128


@dataclass(frozen=True)
class RoutingPlan:
    chunk: int
    """It holds a whole head."""
    rows: int = TILE_CELLS


def choose(asked: Question) -> list[Tensor]:
    k = torch.where(asked.k.abs() < TAME, asked.k, 0)
    plan = RoutingPlan(block_size(k.shape[3], WIDEST_HEAD))
    members = _members(asked, k, plan)
    return [members, _votes(asked, k, members, plan).argsort(dim=-1, descending=True)]


def _members(asked: Question, k: Tensor, plan: RoutingPlan) -> Tensor:
    (batch, heads, sensors, _), size, device = k.shape, asked.size, k.device
    planes, groups = batch * heads, blocks(sensors - asked.leaders, size)
    order = torch.arange(asked.leaders, sensors, device=device)
    order = F.pad(order, (0, groups * size - len(order)), value=-1).repeat(planes)
    keys, real = features(k), _real(asked.sensor_mask, k)
    samples, ranks = torch.empty_like(order), torch.empty_like(order)
    levels = (groups - 1).bit_length()
    axes = k.new_empty(planes << levels, plan.chunk)
    for level in range(levels):
        sizes = varying(heads), varying(groups), varying(size), varying(level)
        at = kernels.Halving(keys, real, order, axes, *sizes)
        launch(kernels.principal_axes, (planes << level,), device, at, samples, plan, warps=4)
        grid = (planes * blocks(groups * size, kernels.KEYS.value),)
        launch(kernels.heights, grid, device, at, ranks, plan, warps=4)
        order = order.index_select(0, ranks.argsort(stable=True))
    return order.view(batch, heads, groups, size)


def _votes(asked: Question, k: Tensor, members: Tensor, plan: RoutingPlan) -> Tensor:
    q, (batch, heads, groups, _), (tiles, cells) = asked.q, members.shape, asked.tiles.shape
    means = group_means(k, members, asked.sensor_mask)
    log_sizes = present(members, asked.sensor_mask).sum(-1, dtype=k.dtype).log()
    votes = k.new_empty(batch, heads, tiles, groups)
    launch(
        kernels.vote,
        (batch * heads * tiles,),
        k.device,
        *(features(q), _real(asked.update_mask, q), asked.tiles.contiguous()),
        *(features(means), numbers(log_sizes), votes),
        *(heads, tiles, cells, groups, q.shape[3] ** -0.5, plan),
        warps=4,
    )
    return votes


def _real(mask: Tensor | None, x: Tensor) -> Numbers:
    return numbers(
        x.new_ones(1, 1, x.shape[2], dtype=torch.bool) if mask is None else mask[:, None]
    )


KERNEL = Kernel("triton_routing", Question, choose, lambda *unused: {}, new_choice)
