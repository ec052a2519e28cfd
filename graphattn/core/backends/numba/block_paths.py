"""The paths that the block kernels serve."""

from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.edgewise import repeats
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import block_passes
from graphattn.core.backends.numba.block_passes import Inputs
from graphattn.core.backends.numba.operands import common_inputs
from graphattn.core.backends.numba.scores import binding
from graphattn.core.backends.torch import is_ordinary
from graphattn.core.backends.torch.edges import edge_terms
from graphattn.core.forms.chosen import Chosen
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.masks import Mask
from graphattn.core.forms.tiles import Tiles
from graphattn.core.tensors.softmax import log_weights

_MOST_NODES_OF_FULL_ATTENTION = 1024

KERNEL = Kernel(
    "cpu_blocks", Inputs, block_passes.forward, block_passes.backward, block_passes.new_results
)


def run(call: Call) -> Tensor:
    kinds = {"tiles": _run_tiles, "chosen": _run_chosen, "mask": _run_mask, "edges": _run_edges}
    return kinds[call.form.kind](call)


def _run_tiles(call: Call) -> Tensor:
    assert isinstance(call.form, Tiles)
    given = call.score.tables if isinstance(call.score, Dot) else None
    pattern, grid, sensor_grid, global_tokens = call.form.layout
    return _run(
        call,
        pattern=pattern,
        grid=list(grid),
        sensor_grid=list(sensor_grid),
        global_tokens=global_tokens,
        biases=[bias.float() for bias in given or () if bias is not None],
        on_edges=None if call.score.on_edges is None else call.score.on_edges.float(),
    )


def _run_chosen(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Chosen)
    bias = form.sensor_bias if isinstance(call.score, Dot) else None
    graph = [table for group in form.tables for table in (group.update, group.sensor)]
    return _run(call, graph=graph, key_bias=None if bias is None else bias.detach().float())


def _run_mask(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Mask)
    rows, matrix = form.rows_on(call.v.device), None
    if isinstance(call.score, Dot) and call.score.tables is not None:
        matrix = form.bias_matrix(call.score.tables)
    if call.weighted and (weights := form.weights_on(call.v.device)) is not None:
        own = log_weights(weights) if call.primitive == "softmax_sum" else weights * rows
        matrix = own if matrix is None else matrix + own
    biases = [] if matrix is None else [matrix.float()]
    return _run(call, graph=[rows], biases=biases, plans=form.plans)


def _run_edges(call: Call) -> Tensor:
    """Each query is a block. The kernels of edge lists are faster, but take no user's score."""
    form = call.form
    assert isinstance(form, Edges)
    terms = edge_terms(call)
    return _run(
        call,
        graph=list(form.edges.by_update(form.updates, call.v.device)),
        on_edges=None if terms is None else terms[(None,) * (3 - terms.ndim)].float(),
        plans=form.edges.plans,
    )


def _run(call: Call, **fields: Any) -> Tensor:
    mod = call.score_mod
    numbers = [0] if mod is None else [*mod.numbers, 0]
    usual = {
        "updates": call.form.updates,
        "sensors": call.form.sensors,
        "kind": call.form.kind,
        "graph": [],
        "pattern": "",
        "grid": [0],  # torch takes an empty list for one of tensors
        "sensor_grid": [0],
        "global_tokens": 0,
        "biases": [],
        "on_edges": None,
        "key_bias": None,
        "sinks": None if call.sinks is None else call.sinks.float(),
        "score_mod": "" if mod is None else mod.text,
        "captured": [] if mod is None else list(mod.tensors),
        "integers": [0 if isinstance(x, float) else x for x in numbers],
        "floats": [x if isinstance(x, float) else 0.0 for x in numbers],
        "with_lse": call.with_lse,
        "with_notes": call.with_lse or torch.is_grad_enabled(),
    }
    return KERNEL(Inputs(**{**common_inputs(call), **usual, **fields}), call)


def refusal(call: Call) -> str | None:
    form = call.form
    if call.is_custom and call.dropout is not None and repeats(form):
        return "with score_mod= or sinks=, its dropout cannot tell the repeats of an edge apart"
    nodes = max(form.sensors, form.updates)
    return None if call.score_mod is None else binding.refusal(call.score_mod, nodes)


def pays_off(call: Call) -> bool:
    """False for ordinary attention so large that torch's cache-blocked kernel wins."""
    return not is_ordinary(call) or call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION
