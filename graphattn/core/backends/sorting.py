"""From a user's edges to a sorted list."""

import torch
from torch import Tensor

from graphattn.core.backends import numba
from graphattn.core.forms.edges import EdgeList, check_ends, codes_of
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.private import watched

_MOST_COUNTED_NODES = 2**27
_MOST_COUNTED_EDGES = 2**31


def sorted_edges(
    index: Tensor, sensors: int, updates: int, loops: int = 0, by_sensor: bool = True
) -> EdgeList:
    """Sort int64 `(2, edges)`, followed by so many self-loops. Repeats keep their order.

    Without `by_sensor`, a node's edges may stay in the order given. That takes half the time, but
    such a list serves only the primitives, and only without dropout.
    """
    edges, starts = index.shape[1] + loops, None
    if _can_count(index, sensors, updates):
        from graphattn.core.backends.numba.edge_sort import KERNEL, REPEATED, Inputs

        inputs = Inputs(index, sensors, updates, loops, by_sensor)
        sensor, update, place, starts, flags = KERNEL.results(inputs, index)
        repeated = flags[REPEATED]
    else:
        check_ends(index, sensors, updates)
        index = torch.cat([index, torch.arange(loops, device=index.device).expand(2, -1)], dim=1)
        codes, place = torch.sort(codes_of(index[0], index[1]), stable=True)
        repeated = (codes[1:] == codes[:-1]).any()
        sensor, update = index[:, place]
    repeats = torch.compiler.is_compiling() or not by_sensor or bool(repeated)
    return EdgeList(sensor, update, edges, place, starts, repeats, object(), Plans())


def _can_count(index: Tensor, sensors: int, updates: int) -> bool:
    if watched() or numba.refusal_for(index.new_empty(0, dtype=torch.float32)):
        return False
    if torch.compiler.is_compiling():  # where the sizes may be unknown
        return True
    return max(sensors, updates) <= _MOST_COUNTED_NODES and index.shape[1] < _MOST_COUNTED_EDGES
