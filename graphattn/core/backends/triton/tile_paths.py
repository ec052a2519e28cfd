"""The paths that the tile kernels serve: patterns, chosen tiles and edge lists."""

import math
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends import edgewise
from graphattn.core.backends.call import Additive, Call, Dot, ungrouped
from graphattn.core.backends.inputs import block_fields, call_fields, edge_values
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.table import Path, Table
from graphattn.core.backends.torch import is_ordinary
from graphattn.core.backends.triton import tiles, walks
from graphattn.core.backends.triton.launch import operand_dtype
from graphattn.core.forms.biases import bias_on_edges, flat_biases
from graphattn.core.forms.edges import Edges

_MOST_NODES_OF_FULL_ATTENTION = 1024
_MOST_NUMBERED_EDGES = 2**26
"""Planning where each edge of a pattern finds its value takes about 100 bytes an edge."""

_PARTS = tiles.Inputs, tiles.forward, tiles.backward, tiles.new_results
SOFTMAX = Kernel("triton_tiles", *_PARTS, keeps_output=True)
LINEAR = Kernel("triton_linear_tiles", *_PARTS)


def _run_blocks(call: Call) -> Tensor:
    form, score = call.form, call.score
    values, numbered = score.on_edges, "edge" if _is_numbered(call) else ""
    if isinstance(score, Dot) and score.tables is not None:
        if values is None:
            biases = tuple(bias.float() for bias in score.tables if bias is not None)
            values, numbered = flat_biases(form, biases)[None], "bias"
        else:
            values = values.float() + bias_on_edges(form, score.tables)
    return _run(call, values, numbered=numbered)


def _run_edges(call: Call) -> Tensor:
    call = edgewise.expanded(call, if_repeats=call.dropout is not None)
    form, device, softmax = call.form, call.v.device, call.primitive == "softmax_sum"
    assert isinstance(form, Edges)
    values = edge_values(call)
    if form.kept is not None and call.primitive != "scores":
        present = float(not softmax) if values is None else values
        values = torch.where(form.kept != 0, present, -math.inf if softmax else 0.0)
    lists = {"graph": _edge_lists(form, False, device)}
    if torch.is_grad_enabled():
        lists["by_sensor"] = _edge_lists(form, True, device)
    out = _run(call, values, **lists)
    if form.kept is not None and call.primitive == "scores":
        return torch.where(form.kept != 0, out, 0)
    return out


def _edge_lists(form: Edges, by_sensor: bool, device: torch.device) -> list[Tensor]:
    def plan() -> list[Tensor]:
        sensor, update = (nodes[None, None] for nodes in form.edge_list(device))
        sides = (sensor, update, form.sensors) if by_sensor else (update, sensor, form.updates)
        return walks.edge_lists(*sides)

    return form.edges.plans.get(("triton", by_sensor, device), plan)


def _run(call: Call, on_pairs: Tensor | None, **own: Any) -> Tensor:
    score, dtype = call.score, operand_dtype(call.v.dtype)
    if isinstance(score, Dot | Additive) and score[1].shape[1] != call.v.shape[1]:
        call = ungrouped(call)
    inputs = tiles.Inputs(
        **call_fields(call, lambda x: x.to(dtype)),
        **block_fields(call),
        on_pairs=None if on_pairs is None else on_pairs.float(),
        **own,
    )
    return (SOFTMAX if call.primitive == "softmax_sum" else LINEAR)(inputs, call)


def _is_numbered(call: Call) -> bool:
    score = call.score
    biased = isinstance(score, Dot) and score.tables is not None
    return biased or score.on_edges is not None or call.primitive == "scores"


def _refusal(call: Call) -> str | None:
    form = call.form
    if form.kind == "tiles" and _is_numbered(call) and form.edge_count() > _MOST_NUMBERED_EDGES:
        return (
            f"with a bias or values on edges it takes at most {_MOST_NUMBERED_EDGES:,} edges, "
            f"got {form.edge_count():,}"
        )
    return None


def _beats_sdpa(call: Call) -> bool:
    """False for ordinary attention, which is SDPA's own case, unless it is small and biased."""
    small = call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION
    return not is_ordinary(call) or (small and _is_numbered(call))


PATHS: Table = {"blocks": Path(_run_blocks, _refusal, _beats_sdpa), "edges": Path(_run_edges)}
