"""Attention in two calls, with a value for each cell of each window between them.

A pattern's edges are sorted by update node and then by sensor, which is NATTEN's order already.
"""

import math
from typing import Any

import torch
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.blocks import Blocks
from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import edge_scores, weighted_sum
from graphattn.errors import InputError
from graphattn.fronts.natten.flops import counted
from graphattn.fronts.natten.window import HEADS_FIRST, Window, check_additional

_WEIGHTS = "batch, heads, {}, neighbours"


@counted(0)
def scores(
    window: Window, query: Tensor, key: Tensor, additional_keys: Tensor | None, rpb: Tensor | None
) -> Tensor:
    grid = window.check_fits(HEADS_FIRST, query=query, key=key)
    form, q, k = window.on(grid), query.flatten(2, -2), key.flatten(2, -2)
    found = edge_scores(Graph(form), q, k, scale=1.0)
    if any(window.is_causal):
        unheard = found.new_full((*found.shape[:2], form.updates * window.cells), -math.inf)
        found = unheard.index_copy(2, _places(form, found), found)
    found = torch.unflatten(found, 2, (form.updates, window.cells))
    if rpb is not None:
        bias = window.bias(form, rpb, q.shape[1])[:, :, 0].to(found.dtype)
        variant: Any = tables.groups(form.laid, bias.device)[0].variant
        found = found + bias.index_select(1, variant)
    if additional_keys is not None:
        check_additional("additional_keys", additional_keys, q, tokens_axis=2)
        found = torch.cat([found, q @ additional_keys.mT], dim=-1)
    return torch.unflatten(found, 2, grid)


@counted(1)
def mix(window: Window, attn: Tensor, value: Tensor, additional_values: Tensor | None) -> Tensor:
    grid = window.check_fits(HEADS_FIRST, value=value)
    form, v, extra = window.on(grid), value.flatten(2, -2), 0
    if additional_values is not None:
        check_additional("additional_values", additional_values, v, tokens_axis=2)
        extra = additional_values.shape[2]
    window.grid_of("attn", attn, _WEIGHTS)
    if attn.shape != (expected := (*value.shape[:-1], window.cells + extra)):
        raise InputError(
            f"attn must have the batch, heads and grid of value, then a weight for each of the "
            f"kernel's cells and the additional values: {expected}, got {tuple(attn.shape)}"
        )
    attn = attn.flatten(2, -2)
    weights = (attn[..., : window.cells] if extra else attn).flatten(2)
    if any(window.is_causal):
        weights = weights.index_select(2, _places(form, weights))
    out = weighted_sum(Graph(form), v, weights=weights)
    if additional_values is not None:
        out = out + attn[..., window.cells :].to(out.dtype) @ additional_values
    return torch.unflatten(out, 2, grid).contiguous()


def _places(form: Blocks, like: Tensor) -> Tensor:
    """Where each edge stands in the flattened `(nodes, cells of the window)`."""
    return tables.edge_table(form.laid, like.device)[3]
