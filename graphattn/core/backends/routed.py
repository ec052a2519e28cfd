"""A call on a routed graph, as one on chosen tiles whose last sensors are the groups' means."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.call import Call, Dot, Dropout, ungrouped
from graphattn.core.backends.numba.pool import new_floats
from graphattn.core.forms.base import Form
from graphattn.core.forms.routed import Routes
from graphattn.core.forms.tiles import gather, present
from graphattn.core.tensors.padding import zeroed
from graphattn.core.tensors.precision import wide
from graphattn.core.tensors.tracing import is_eager, pinned

TAME = 1e15
"""For the choice, a larger feature counts as 0, as does one that is not finite."""

SAMPLE = 64
"""A part's principal direction is taken from about so many of its keys."""
GOLDEN, TURN = 40_503, 2**16
"""Those are the ones with the lowest `number·GOLDEN % TURN`, which lie evenly over the grid."""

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


def new_choice(asked: Question) -> list[Tensor]:
    """Room for a kernel's answer: the groups' members, and each tile's ranking of the groups."""
    groups = -(-(asked.k.shape[2] - asked.leaders) // asked.size)
    return [
        asked.tiles.new_empty(*asked.q.shape[:2], groups, asked.size),
        asked.tiles.new_empty(*asked.q.shape[:2], asked.tiles.shape[0], groups),
    ]


def with_means(call: Call) -> Call:
    form, routes = call.form, call.form.source
    assert isinstance(routes, Routes)
    assert isinstance(call.score, Dot)
    (k, v), dropout = routes.rows or grouped_rows(call, routes), call.dropout
    if dropout is not None:
        dropout = dropout._replace(sensor_keys=seat_keys(form, routes, dropout))
    source, (rows,) = routes.with_means(form, wide(v.dtype)), pinned(k.shape[2:3])
    tiles = dataclasses.replace(form, source=source, sensors=rows, sensor_mask=None)
    return call._replace(form=tiles, score=call.score._replace(k=k), v=v, dropout=dropout)


def group_means(x: Tensor, members: Tensor, mask: Tensor | None) -> Tensor:
    """From `(batch, heads, sensors, dim)` to the mean of each group's real sensors."""
    sizes = present(members, mask).sum(3, keepdim=True)
    return gather(zeroed(x, mask), members).sum(3) / sizes.clamp(min=1)


def seat_keys(form: Form, routes: Routes, dropout: Dropout) -> Tensor:
    """Dropout's keys for the sensors of `with_means`. So a group's mean is dropped whole."""
    groups, size = routes.members.shape[2:]
    spare = form.global_tokens + groups * size - form.sensors
    keys = dropout.sensor_keys
    return torch.cat([keys, keys[:spare], keys[:groups] * _SCRAMBLE])


def grouped_rows(call: Call, routes: Routes) -> tuple[Tensor, Tensor]:
    """The keys and the values group by group, which a kernel reads faster, and then their means."""
    call, form = ungrouped(call), call.form
    assert isinstance(call.score, Dot)
    seats, sizes = routes.seats(form), routes.group_sizes(form)
    k, v = (_grouped(x, form, routes, seats, sizes) for x in (call.score.k, call.v))
    return k, v


def _grouped(x: Tensor, form: Form, routes: Routes, seats: Tensor, sizes: Tensor) -> Tensor:
    (batch, heads, sensors, dim), (groups, size) = x.shape, routes.members.shape[2:]
    # One copy, from the layout that a layer's features have in memory.
    seats = F.pad(seats, (0, groups)).clamp(min=0)
    sample, head = (torch.arange(count, device=x.device) for count in (batch, heads))
    rows = (sample[:, None, None] * sensors + seats) * heads + head[:, None]
    flat, room = zeroed(x, form.sensor_mask).transpose(1, 2).flatten(0, 2), None
    if x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and is_eager(x):
        room = new_floats(rows.numel(), dim)
    out = torch.index_select(flat, 0, rows.flatten(), out=room).view(*rows.shape, dim)
    end = form.global_tokens + groups * size
    out[:, :, sensors:end] = 0
    sums = torch.unflatten(out[:, :, form.global_tokens : end], 2, (groups, size)).sum(
        3, dtype=wide(x.dtype)
    )
    out[:, :, end:] = sums / sizes.clamp(min=1)[..., None]
    return out
