"""The paths that the block kernels serve."""

from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.edgewise import repeats
from graphattn.core.backends.inputs import block_fields, call_fields
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import block_passes
from graphattn.core.backends.numba.block_plan import Inputs
from graphattn.core.backends.numba.scores import binding
from graphattn.core.backends.torch import is_ordinary
from graphattn.core.backends.torch.edges import edge_terms
from graphattn.core.forms.biases import bias_matrix
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.masks import Mask
from graphattn.core.tensors.devices import MKL_IS_SLOW
from graphattn.core.tensors.softmax import log_weights

_MOST_NODES_OF_FULL_ATTENTION = 1024

KERNEL = Kernel(
    "cpu_blocks", Inputs, block_passes.forward, block_passes.backward, block_passes.new_results
)


def run(call: Call) -> Tensor:
    inputs = Inputs(
        **call_fields(call),
        **block_fields(call),
        **_of_pairs(call),
        **_of_score_mod(call),
        sinks=None if call.sinks is None else call.sinks.float(),
        with_lse=call.with_lse,
        with_notes=call.with_lse or torch.is_grad_enabled(),
    )
    return KERNEL(inputs, call)


def _of_pairs(call: Call) -> dict[str, Any]:
    """The fields that say which pairs are edges, and what each adds to its score."""
    form, values, device = call.form, call.score.on_edges, call.v.device
    tables = call.score.tables if isinstance(call.score, Dot) else None
    if isinstance(form, Edges):
        terms = edge_terms(call)
        return {
            "graph": form.edges.by_update(form.updates, device),
            "on_edges": None if terms is None else terms[(None,) * (3 - terms.ndim)].float(),
            "plans": form.edges.plans,
        }
    assert isinstance(form, Blocks)
    if not isinstance(mask := form.source, Mask):
        biases = [bias.float() for bias in tables or () if bias is not None]
        return {"biases": biases, "on_edges": None if values is None else values.float()}
    rows, matrix = mask.rows_on(device), None if tables is None else bias_matrix(form, tables)
    if call.weighted and (weights := form.weights_on(device)) is not None:
        own = log_weights(weights) if call.primitive == "softmax_sum" else weights * rows
        matrix = own if matrix is None else matrix + own
    biases = [] if matrix is None else [matrix.float()]
    return {"graph": [rows], "biases": biases, "plans": mask.plans}


def _of_score_mod(call: Call) -> dict[str, Any]:
    if (mod := call.score_mod) is None:
        return {}
    return {
        "score_mod": mod.text,
        "captured": list(mod.tensors),
        "integers": [0 if isinstance(x, float) else x for x in (*mod.numbers, 0)],
        "floats": [x if isinstance(x, float) else 0.0 for x in (*mod.numbers, 0)],
    }


def refusal(call: Call) -> str | None:
    form = call.form
    if call.is_custom and call.dropout is not None and repeats(form):
        return "with score_mod= or sinks=, its dropout cannot tell the repeats of an edge apart"
    nodes = max(form.sensors, form.updates)
    return None if call.score_mod is None else binding.refusal(call.score_mod, nodes)


def pays_off(call: Call) -> bool:
    """False for ordinary attention so large that SDPA is as fast, if MKL runs at full speed."""
    small = call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION
    return small or MKL_IS_SLOW or not is_ordinary(call)
