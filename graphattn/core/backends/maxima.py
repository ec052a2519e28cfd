"""Which of a node's sensors has the largest value, for each feature.

That is a choice with no gradient. `max_pool` gathers the winners in plain torch, which so gives
every derivative. A NaN counts as +∞, and on a tie the lower index wins.
"""

import math

import torch
from torch import Tensor

from graphattn.core.backends import choices, numba
from graphattn.core.forms.lists import Lists
from graphattn.core.tensors.private import watched
from graphattn.core.tensors.tracing import is_eager

_MOST_FUSED_SENSORS = 2**24
"""The kernel holds node numbers as floats."""
_BLOCK_VALUES = 2**24


def winners(lists: Lists, v: Tensor, backend: str) -> Tensor:
    """`(batch, heads, lists, dim)` sensors, numbered from 1. An empty list has 0."""
    v = v.detach()
    fused = backend in ("auto", "numba") and v.shape[0] > 0 and v.shape[2] <= _MOST_FUSED_SENSORS
    fused = fused and not watched() and not numba.refusal_for(v)
    if not torch.compiler.is_compiling():
        choices.note(choices.Choice("numba" if fused else "torch", "lists/max_pool/own", {}), False)
    if fused:
        from graphattn.core.backends.numba.maxima import KERNEL, Inputs

        return KERNEL.results(Inputs(v.float(), lists.sensor, lists.starts()), v)[0]
    if not is_eager(v):
        return _by_scatter(lists, v)
    features = max(_BLOCK_VALUES // max(v.shape[0] * v.shape[1] * len(lists.owner), 1), 1)
    return torch.cat([_by_scatter(lists, some) for some in v.split(features, dim=3)], dim=3)


def _by_scatter(lists: Lists, v: Tensor) -> Tensor:
    batch, heads, sensors, dim = v.shape
    sensor = lists.sensor[..., None].expand(batch, heads, -1, dim)
    owner, shape = lists.owner[:, None].expand_as(sensor), (batch, heads, lists.lists, dim)
    heard = torch.where(v.isnan(), math.inf, v).gather(2, sensor.clamp(min=0))
    heard = torch.where(sensor < 0, -math.inf, heard)
    peak = heard.new_full(shape, -math.inf).scatter_reduce(2, owner, heard, "amax")
    at_peak = torch.where((heard == peak.gather(2, owner)) & (sensor >= 0), sensor, sensors)
    first = at_peak.new_full(shape, sensors).scatter_reduce(2, owner, at_peak, "amin")
    return torch.where(first == sensors, 0, first + 1)
