"""The paths that the tile kernels serve."""

import math
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import tiles
from graphattn.core.backends.numba.operands import common_inputs, new_output
from graphattn.core.backends.table import Path, Table, per_sample, shared
from graphattn.core.forms import tables
from graphattn.core.forms.chosen import Chosen
from graphattn.core.forms.tiles import Tiles
from graphattn.core.tensors.softmax import log_weights
from graphattn.core.tensors.tracing import pinned

_MOST_NODES_OF_FULL_ATTENTION = 1024
_NO_LAYOUT = "", (0,), (0,), 0  # torch takes an empty list for one of tensors


def _new_results(inputs: tiles.Inputs) -> list[Tensor]:
    if inputs.v is not None:
        return [new_output(inputs, inputs.updates)]
    assert inputs.q is not None
    return [inputs.q.new_empty(inputs.batch, inputs.heads, tables.edge_count(inputs.layout))]


KERNEL = Kernel("cpu_tiles", tiles.Inputs, tiles.forward, tiles.backward, _new_results)


def _run_tiles(call: Call) -> Tensor:
    assert isinstance(call.form, Tiles)
    given = call.score.tables if isinstance(call.score, Dot) else None
    biases = [bias.float() for bias in given or () if bias is not None]
    return _run(call, call.form.layout, biases=biases)


def _run_chosen(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Chosen)
    bias = form.sensor_bias if isinstance(call.score, Dot) else None
    bias = None if bias is None else bias.detach().float()
    chosen = [table for group in form.tables for table in group]
    return _run(call, _NO_LAYOUT, chosen=chosen, sensor_bias=bias)


def _run_dense(call: Call) -> Tensor:
    """One tile, with the graph as its bias. Nodes without edges count as padding."""
    exists, weights = call.form.matrices(call.v.device)
    if call.primitive == "weighted_sum":
        matrix = exists.float() if weights is None else torch.where(exists, weights.float(), 0)
    elif weights is None or not call.weighted:
        matrix = torch.where(exists, call.v.new_zeros((), dtype=torch.float32), -math.inf)
    else:
        matrix = torch.where(exists, log_weights(weights.float()), -math.inf)
    layout = "", pinned([call.form.updates]), pinned([call.form.sensors]), 0
    return _run(call, layout, matrix=matrix, update_mask=exists.any(3), sensor_mask=exists.any(2))


def _run(call: Call, layout: tables.Layout, **fields: Any) -> Tensor:
    on_edges = call.score.on_edges
    usual = {
        "updates": call.form.updates,
        "sensors": call.form.sensors,
        "chosen": [],
        "pattern": layout[0],
        "grid": list(layout[1]),
        "sensor_grid": list(layout[2]),
        "global_tokens": layout[3],
        "biases": [],
        "matrix": None,
        "on_edges": None if on_edges is None else on_edges.float(),
        "sensor_bias": None,
    }
    return KERNEL(tiles.Inputs(**{**common_inputs(call), **usual, **fields}), call)


def _pays_off(call: Call) -> bool:
    """False for ordinary attention so large that torch's cache-blocked kernel wins."""
    assert isinstance(call.form, Tiles)
    ordinary = not call.form.pattern and isinstance(call.score, Dot)
    return not ordinary or call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION


PATHS: Table = (
    shared("tiles", Path(_run_tiles, pays_off=_pays_off))
    | per_sample("chosen", Path(_run_chosen))
    | per_sample("dense", Path(_run_dense))
)
