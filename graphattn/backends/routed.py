"""A call on a routed graph, as one on chosen tiles whose last sensors are the groups' means."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.backends.call import Call, Dot, Dropout, ungrouped
from graphattn.forms.grouped import gather
from graphattn.forms.routed import Routes
from graphattn.tensors.precision import wide

TAME = 1e15
"""For the choice, a larger feature counts as 0, as does one that is not finite."""

_SCRAMBLE = -1_640_531_535  # an odd number near 2³²/φ


class Question(NamedTuple):
    """What a routed graph is chosen from. The features are in float32 or better."""

    q: Tensor
    k: Tensor
    update_mask: Tensor | None
    sensor_mask: Tensor | None
    tiles: Tensor
    """`(tiles, cells)` update nodes, with −1 for absent cells."""
    leaders: int
    size: int
    """That of a group."""


def as_tiles(call: Call) -> Call:
    form = call.form
    assert isinstance(form, Routes)
    if call.score.kind != "dot":
        return call._replace(form=form.as_tiles(with_means=False))
    call, sizes = ungrouped(call), form.group_sizes()
    assert isinstance(call.score, Dot)
    k, v = (
        torch.cat([x, group_means(x, form.members, form.sensor_mask, sizes).to(x.dtype)], dim=2)
        for x in (call.score.k, call.v)
    )
    groups, mask, dropout = sizes.shape[2], form.sensor_mask, call.dropout
    tiles = dataclasses.replace(
        form.as_tiles(with_means=True),
        sensors=form.sensors + groups,
        sensor_mask=None if mask is None else F.pad(mask, (0, groups), value=True),
        sensor_bias=F.pad(sizes.to(wide(v.dtype)).log(), (form.sensors, 0)),  # −∞ if all is padding
    )
    if dropout is not None:
        keys = torch.cat([dropout.sensor_keys, group_keys(dropout, groups)])
        dropout = dropout._replace(sensor_keys=keys)
    return call._replace(form=tiles, score=call.score._replace(k=k), v=v, dropout=dropout)


def group_means(x: Tensor, members: Tensor, mask: Tensor | None, sizes: Tensor) -> Tensor:
    """From `(batch, heads, sensors, dim)` to the mean of each group's real sensors."""
    x = x if mask is None else torch.where(mask[:, None, :, None], x, 0)
    return gather(x, members).sum(3, dtype=wide(x.dtype)) / sizes.clamp(min=1)[..., None]


def group_keys(dropout: Dropout, groups: int) -> Tensor:
    """The keys by which dropout drops a group's mean whole."""
    return dropout.sensor_keys[:groups] * _SCRAMBLE
