"""The paths that the tile kernels serve."""

import torch

from graphattn.backends import pairs
from graphattn.backends.call import Call
from graphattn.backends.fused import new_features
from graphattn.backends.kernel import Kernel
from graphattn.backends.numba import tiles
from graphattn.backends.table import Path, Table
from graphattn.forms.tiles import Tiles

_MOST_NODES_OF_FULL_ATTENTION = 1024

KERNEL = Kernel(
    "cpu_tiles",
    pairs.TileInputs,
    forward=lambda i: [tiles.forward(*i[:5], pairs.groups(i))],
    backward=lambda i, d_out, kept, wanted: pairs.named(
        tiles.backward(d_out, *i[:5], pairs.groups(i)), "q", "k", "v", "biases"
    ),
    new_results=lambda i: [new_features(i.v)],
)


def _run(call: Call) -> torch.Tensor:
    return KERNEL(pairs.tile_inputs(call, torch.float32), call)


def _pays_off(call: Call) -> bool:
    """False for ordinary attention so large that torch's cache-blocked kernel wins."""
    assert isinstance(call.form, Tiles)
    return bool(call.form.pattern) or call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION


PATHS: Table = {("tiles", "softmax_sum", "dot"): Path(_run, pairs.tile_refusal, _pays_off)}
