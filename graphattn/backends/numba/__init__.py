"""Fused SIMD kernels for the CPU. Numba itself loads when the first kernel runs."""

import importlib.util

from torch import Tensor

from graphattn.backends import fused
from graphattn.backends.call import Call
from graphattn.backends.numba import forks  # noqa: F401 (it must watch from the start)
from graphattn.graphs.tiles import TileGraph

_INSTALLED = importlib.util.find_spec("numba") is not None
_MOST_NODES_OF_FULL_ATTENTION = 1024


def refusal(call: Call) -> str | None:
    if call.v.device.type != "cpu":
        return f"it runs on the CPU, got tensors on {call.v.device}"
    return fused.refusal(call) if _INSTALLED else "Numba is not installed"


def pays_off(call: Call) -> bool:
    """False for ordinary attention so large that torch's cache-blocked kernel wins."""
    if fused.watched():
        return False
    full = isinstance(call.graph, TileGraph) and not call.graph.pattern
    return not full or call.graph.nodes <= _MOST_NODES_OF_FULL_ATTENTION


def run(call: Call) -> Tensor:
    from graphattn.backends.numba import ops

    return ops.run(call)
