"""A routed graph's choice in plain torch. It defines what the fused kernel does."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.routed import GOLDEN, SAMPLE, TAME, TURN, Question, group_means
from graphattn.core.forms.tiles import gather, present
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.softmax import masked_softmax
from graphattn.core.tensors.tracing import is_exporting, pinned

BLOCK_SCORES = 2**20
"""How many scores of each sample and head are held at a time."""


def choose(asked: Question) -> tuple[Tensor, Tensor]:
    """The groups' members, and each tile's groups from the most votes down."""
    members = _members(asked)
    sizes = present(members, asked.sensor_mask).sum(-1)
    means = group_means(_tame(asked.k), members, asked.sensor_mask)
    log_sizes, votes = sizes.to(means.dtype).log()[:, :, None, None], []
    per_tile = asked.tiles.size(1) * pinned(members.shape[2:3])[0]
    for tiles in asked.tiles.split(max(BLOCK_SCORES // per_tile, 1)):
        scores = gather(asked.q, tiles) @ means[:, :, None].transpose(-2, -1)
        alpha = masked_softmax(scores / math.sqrt(means.shape[-1]) + log_sizes, None)
        votes.append(torch.where(present(tiles, asked.update_mask)[..., None], alpha, 0).sum(-2))
    return members, torch.cat(votes, dim=2).argsort(dim=-1, descending=True)


def _members(asked: Question) -> Tensor:
    """Halve the keys again and again at the median along their principal direction."""
    k, (sensors, size, leaders) = (
        _tame(asked.k),
        pinned([asked.k.shape[2], asked.size, asked.leaders]),
    )
    groups = -(-(sensors - leaders) // size)
    order = torch.arange(leaders, leaders + groups * size, device=k.device)
    order = torch.where(order < sensors, order, -1).expand(*k.shape[:2], -1)
    for places, back in _levels(groups, size, k.device):
        parts = F.pad(order, (0, 1), value=-1)[:, :, places]
        real = present(parts, asked.sensor_mask)
        sampled = real & (parts * GOLDEN % TURN * real.sum(-1, keepdim=True) < SAMPLE * TURN)
        height = _heights(gather(k, parts), sampled[..., None])
        # Padding comes after the real sensors, and absent cells after that.
        height = torch.where(real, height, torch.where(parts >= 0, 2 * TAME, math.inf))
        rank = height.argsort(dim=-1) if is_exporting() else height.argsort(dim=-1, stable=True)
        order = parts.gather(-1, rank).flatten(2)[:, :, back]
    return torch.unflatten(order, 2, (groups, size))


def _heights(all_keys: Tensor, sampled: Tensor) -> Tensor:
    """Where each of `(…, keys, dim)` lies along the principal direction of those `sampled`.

    That is found by two power steps, from the key that is farthest from the mean.
    """
    keys = torch.where(sampled, all_keys, 0)
    mean = keys.sum(-2, keepdim=True) / sampled.sum(-2, keepdim=True).clamp(min=1)
    keys = torch.where(sampled, keys - mean, 0)
    farthest = keys.square().sum(-1, keepdim=True).argmax(-2, keepdim=True)
    direction = keys.gather(-2, farthest.expand(*keys.shape[:-2], 1, keys.shape[-1]))
    for _ in range(2):
        direction = F.normalize(direction, dim=-1) @ keys.transpose(-2, -1) @ keys
    return _tame(F.normalize(direction, dim=-1) @ (all_keys - mean).transpose(-2, -1))[..., 0, :]


def _tame(x: Tensor) -> Tensor:
    return torch.where(x.abs() < TAME, x, 0)


@planned
def _levels(groups: int, size: int, device: torch.device) -> tuple[tuple[Tensor, Tensor], ...]:
    """For each halving: the places `(parts, longest)` of its parts, and the way back to a row."""
    levels = []
    for level in range((groups - 1).bit_length()):
        bounds = (np.arange(2**level + 1) * groups >> level) * size
        places = bounds[:-1, None] + np.arange(np.diff(bounds).max())
        inside = places < bounds[1:, None]
        tables = np.where(inside, places, groups * size), np.flatnonzero(inside)
        levels.append(
            (torch.from_numpy(tables[0]).to(device), torch.from_numpy(tables[1]).to(device))
        )
    return tuple(levels)
