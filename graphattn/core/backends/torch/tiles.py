"""Tiles, a pattern's or chosen ones, as a gather and a batch of small matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.call import NEGATIVE_SLOPE, Call, Dot, prepared, ungrouped
from graphattn.core.backends.modifying import modified, sinks_of
from graphattn.core.backends.torch.edges import on_live_edges
from graphattn.core.forms import tables
from graphattn.core.forms.biases import with_variants
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.tables import Group
from graphattn.core.forms.tiles import Tiles, gather, present
from graphattn.core.tensors.private import is_transformed
from graphattn.core.tensors.softmax import masked_softmax
from graphattn.core.tensors.tracing import is_exporting

BLOCK_SENSORS = 2**14
"""How many sensors of each sample and head are gathered at a time from chosen tiles."""


def run(call: Call) -> Tensor:
    if _suits_sdpa(call):
        return _sdpa(ungrouped(call))
    call, device = prepared(call), call.v.device
    form = call.form
    assert isinstance(form, Blocks)
    groups, slots, _ = form.tiles(device)
    if call.primitive == "scores":
        each = [_scores(call, group, index).flatten(2) for index, group in enumerate(groups)]
        scores = torch.cat(each, dim=2).index_select(2, tables.edge_table(form.laid, device)[3])
        return on_live_edges(call, scores, 0)
    if form.kind == "chosen":
        groups = tuple([block for group in groups for block in _blocks(group)])
    each = [mixed(call, group, index).flatten(2, 3) for index, group in enumerate(groups)]
    out = each[0] if len(each) == 1 else torch.cat(each, dim=2)
    return out.index_select(2, slots)


def is_ordinary(call: Call) -> bool:
    """Whether this is ordinary attention, for which torch has fused kernels."""
    full = call.form.pattern == "" and call.key[1:] == ("softmax_sum", "dot")
    return full and not call.form.masked and call.score.on_edges is None


def mixed(call: Call, group: Group, index: int) -> Tensor:
    """`(batch, heads, tiles, update cells, dim)`: the result for one group of a prepared call."""
    counted = present(group.sensor, call.form.sensor_mask)[..., None, :]
    if not call.self_loops:
        counted = counted & (group.update[:, :, None] != group.sensor[..., None, :])
    if call.form.update_mask is not None or call.score.on_edges is not None or call.is_custom:
        counted = counted & present(group.update, call.form.update_mask)[..., None]
    alpha = _scores(call, group, index, counted)
    if call.primitive == "softmax_sum":
        alpha = masked_softmax(alpha, counted, sinks_of(call, 5))
    else:
        alpha = torch.where(counted, alpha, 0)
    if (dropout := call.dropout) is not None:
        update_keys = gather(dropout.update_keys[..., None], group.update)
        alpha = dropout.applied(alpha, update_keys, dropout.sensor_keys[group.sensor][..., None, :])
    return alpha.expand(*alpha.shape[:-2], group.update.size(1), -1) @ gather(call.v, group.sensor)


def _blocks(group: Group) -> list[Group]:
    """A group in parts, so that without gradients little of what is gathered is held at once."""
    step = max(BLOCK_SENSORS // group.sensor.size(-1), 1)
    parts = group.update.split(step), group.sensor.split(step, dim=-2)
    return [Group(*tables) for tables in zip(*parts, strict=True)]


def _scores(call: Call, group: Group, index: int, live: Tensor | None = None) -> Tensor:
    """`(batch, heads, tiles, update cells, sensor cells)`, or broadcastable to it."""
    score: Any = call.score
    form = call.form
    found: Tensor
    if score.kind == "dot":
        q, k = gather(score.q, group.update), gather(score.k, group.sensor)
        found = q @ k.transpose(-2, -1) * score.scale
        if live is not None:
            found = modified(call, found, live, group.update[..., None], group.sensor[..., None, :])
        if score.tables is not None and (bias := score.tables[index]) is not None:
            bias = with_variants(bias)
            found = found + (bias if bias.shape[1] == 1 else bias[:, group.variant])
        if isinstance(form.source, Tiles) and form.source.key_bias is not None:
            found = found + gather(form.source.key_bias[..., None], group.sensor).transpose(-2, -1)
    elif score.kind == "additive":
        update = gather(score.update[..., None], group.update)
        sensor = gather(score.sensor[..., None], group.sensor).transpose(-2, -1)
        found = F.leaky_relu(update + sensor, NEGATIVE_SLOPE)
    else:
        found = call.v.new_full((), score.kind == "own")
    if score.on_edges is None:
        return found
    numbers = tables.edge_numbers(form.laid, call.v.device)[index]
    values = F.pad(score.on_edges, (1, 0)).index_select(2, numbers.flatten() + 1)
    return found + torch.unflatten(values, 2, tuple(numbers.size()))


def _suits_sdpa(call: Call) -> bool:
    if not is_ordinary(call) or is_transformed() or call.v.shape[0] == 0:
        return False
    assert isinstance(call.score, Dot)
    # With a bias, the passes of the ONNX exporter disagree about the strides of SDPA's result.
    if call.score.tables is not None and (call.form.global_tokens or is_exporting()):
        return False
    return call.dropout is None or call.v.is_cuda  # where it saves memory, SDPA draws its own


def _sdpa(call: Call) -> Tensor:
    assert isinstance(call.score, Dot)
    q, k, scale, biases, _ = call.score
    dtype, rate = call.v.dtype, 0.0 if call.dropout is None else call.dropout.rate
    bias = None if biases is None else biases[0]
    bias = None if bias is None else with_variants(bias).transpose(0, 1).to(dtype)
    return F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), call.v, bias, rate, scale=scale)
