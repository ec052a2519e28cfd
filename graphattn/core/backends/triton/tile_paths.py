"""The paths that the tile kernels serve: patterns, chosen tiles and edge lists."""

import math
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends import edgewise
from graphattn.core.backends.call import Additive, Call, Dot, ungrouped
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.table import Path, Table
from graphattn.core.backends.torch import is_ordinary
from graphattn.core.backends.triton import tiles, walks
from graphattn.core.backends.triton.launch import operand_dtype
from graphattn.core.forms.chosen import Chosen
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.tiles import Tiles
from graphattn.core.tensors.softmax import log_weights

_MOST_NODES_OF_FULL_ATTENTION = 1024
_MOST_NUMBERED_EDGES = 2**26
"""Planning where each edge of a pattern finds its value takes about 100 bytes an edge."""

_PARTS = tiles.Inputs, tiles.forward, tiles.backward, tiles.new_results
SOFTMAX = Kernel("triton_tiles", *_PARTS, keeps_output=True)
LINEAR = Kernel("triton_linear_tiles", *_PARTS)


def _run_tiles(call: Call) -> Tensor:
    form, score = call.form, call.score
    assert isinstance(form, Tiles)
    values, numbered = score.on_edges, "edge" if _is_numbered(call) else ""
    if isinstance(score, Dot) and score.tables is not None:
        if values is None:
            biases = tuple(bias.float() for bias in score.tables if bias is not None)
            values, numbered = form.flat_biases(biases)[None], "bias"
        else:
            values = values.float() + form.bias_on_edges(score.tables)
    pattern, grid, sensor_grid, leaders = form.layout
    layout = {"grid": list(grid), "sensor_grid": list(sensor_grid), "global_tokens": leaders}
    return _run(call, values, numbered=numbered, pattern=pattern, **layout)


def _run_chosen(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Chosen)
    chosen = [table for group in form.tables for table in (group.update, group.sensor)]
    if form.sensor_bias is None or not isinstance(call.score, Dot):
        return _run(call, None, chosen=chosen)
    return _run(ungrouped(call), None, chosen=chosen, sensor_bias=form.sensor_bias.detach().float())


def _run_edges(call: Call) -> Tensor:
    call = edgewise.expanded(call, if_repeats=call.dropout is not None)
    form, device, softmax = call.form, call.v.device, call.primitive == "softmax_sum"
    assert isinstance(form, Edges)
    values = call.score.on_edges
    if call.weighted and (own := form.edge_weights(device)) is not None:
        own = (own if own.ndim == 3 else own[None, None]).float()
        own = log_weights(own) if softmax else own
        values = own if values is None else own + values
    if form.kept is not None and call.primitive != "scores":
        present = float(not softmax) if values is None else values
        values = torch.where(form.kept != 0, present, -math.inf if softmax else 0.0)
    lists = {"by_update": _edge_lists(form, False, device)}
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


def _run(call: Call, on_pairs: Tensor | None, **graph: Any) -> Tensor:
    score: Any = call.score
    if isinstance(score, Dot | Additive) and score[1].shape[1] != call.v.shape[1]:
        call = ungrouped(call)
    form, score, dropout, dtype = call.form, call.score, call.dropout, operand_dtype(call.v.dtype)
    masks = []
    if form.update_mask is not None or form.sensor_mask is not None:  # one kernel serves all three
        masks = [
            call.v.new_ones((1, 1, nodes), dtype=torch.bool) if mask is None else mask[:, None]
            for mask, nodes in ((form.update_mask, form.updates), (form.sensor_mask, form.sensors))
        ]
    usual: dict[str, Any] = {
        "q": score.q.to(dtype) if isinstance(score, Dot) else None,
        "k": score.k.to(dtype) if isinstance(score, Dot) else None,
        "v": None if call.primitive == "scores" else call.v.to(dtype),
        "terms": [term.float() for term in score[:2]] if isinstance(score, Additive) else [],
        "sensor_bias": None,
        "on_pairs": None if on_pairs is None else on_pairs.float(),
        "numbered": "",
        "scale": float(score.scale) if isinstance(score, Dot) else 1.0,
        "softmax": call.primitive == "softmax_sum",
        "self_loops": call.self_loops,
        "keys": [] if dropout is None else [dropout.update_keys, dropout.sensor_keys[None, None]],
        "threshold": 0 if dropout is None else dropout.threshold,
        "rate": 0.0 if dropout is None else float(dropout.rate),
        "masks": masks,
        "heads": call.heads,
        "updates": form.updates,
        "sensors": form.sensors,
        "chosen": [],
        "by_update": [],
        "by_sensor": [],
        "pattern": "",
        "grid": [0],  # torch takes an empty list for one of tensors
        "sensor_grid": [0],
        "global_tokens": 0,
    }
    kernel = SOFTMAX if call.primitive == "softmax_sum" else LINEAR
    return kernel(tiles.Inputs(**{**usual, **graph}), call)


def _is_numbered(call: Call) -> bool:
    score = call.score
    biased = isinstance(score, Dot) and score.tables is not None
    return biased or score.on_edges is not None or call.primitive == "scores"


def _refusal(call: Call) -> str | None:
    form = call.form
    if isinstance(form, Tiles) and _is_numbered(call) and form.edge_count() > _MOST_NUMBERED_EDGES:
        return (
            f"with a bias or values on edges it takes at most {_MOST_NUMBERED_EDGES:,} edges, "
            f"got {form.edge_count():,}"
        )
    return None


def _beats_sdpa(call: Call) -> bool:
    """False for ordinary attention, which is SDPA's own case, unless it is small and biased."""
    small = call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION
    return not is_ordinary(call) or (small and _is_numbered(call))


def _run_blocks(call: Call) -> Tensor:
    return _run_tiles(call) if isinstance(call.form, Tiles) else _run_chosen(call)


PATHS: Table = {"blocks": Path(_run_blocks, _refusal, _beats_sdpa), "edges": Path(_run_edges)}
