"""The two passes of the block kernels. Each names its tensors, looks up its plan, and runs that."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.fused import new_rows
from graphattn.core.backends.numba.block_launch import Options
from graphattn.core.backends.numba.block_plan import NOTES, Inputs, plan_for, shapes_of_notes
from graphattn.core.backends.numba.job import feature_rows
from graphattn.core.backends.numba.operands import Tensors, summed
from graphattn.core.backends.numba.scores.binding import Parameters
from graphattn.core.forms import tables

_MOST_SUMS = 2**28
"""Each task sums its own gradient of a score's tensors. To stay below this, fewer tasks run."""


def new_results(inputs: Inputs) -> list[Tensor]:
    if inputs.v is None:
        assert inputs.q is not None
        return [inputs.q.new_empty(inputs.batch, inputs.heads, tables.edge_count(inputs.laid))]
    out = new_rows(inputs.v, inputs.heads, inputs.updates)
    out = out.new_empty(*out.shape[:3], out.shape[3] + 1) if inputs.with_lse else out
    return [out, *[out.new_empty(shape) for shape in shapes_of_notes(inputs)]]


def forward(inputs: Inputs) -> list[Tensor]:
    t = Tensors(inputs)
    named = _named(t)
    _run(t, named, backward=False, wanted=())
    if t.v is None:
        return [named["written"]]
    out, notes = t.output(named["out"]), [named[name] for name in NOTES if name in named]
    if inputs.with_lse:
        out = torch.cat([out, notes[0][..., :1] + notes[0][..., 1:].log()], dim=3).contiguous()
    return [out, *notes]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    t = Tensors(inputs)
    named = _named(t)
    named.update(zip(NOTES, kept, strict=False))
    if inputs.with_lse:
        d_out, named["means"] = d_out[..., :-1], -d_out[..., -1].contiguous()
    if t.v is None:
        named["read"] = d_out.contiguous()
    else:
        named["out"] = feature_rows(d_out)
    d_captured = _run(t, named, backward=True, wanted=tuple(wanted))
    dq, dk, dv, d_edges = map(named.get, ("dq", "dk", "dv", "written"))
    gradients = t.gradients(wanted, q=dq, k=dk, v=dv, on_edges=d_edges)
    gradients["captured"] = d_captured
    if "biases" in wanted:
        gradients["biases"] = [
            _summed_bias(named[f"d_bias{index}"], bias, inputs.kind == "tiles")
            for index, bias in enumerate(inputs.biases)
        ]
    if "sinks" in wanted:
        assert inputs.sinks is not None
        peak, total = kept[0].unbind(3)
        share = (inputs.sinks[:, None] - peak).exp() / total
        gradients["sinks"] = -torch.where(total > 0, share * named["means"], 0).sum((0, 2))
    return gradients


def _named(t: Tensors[Inputs]) -> dict[str, Any]:
    """The inputs that there are, by their names in a plan."""
    inputs = t.inputs
    named = {"q": t.q, "k": t.k, "v": t.v, "key_bias": inputs.key_bias}
    for index, bias in enumerate(inputs.biases):
        named[f"bias{index}"] = bias if bias.stride(-1) == 1 else bias.contiguous()
    if inputs.on_edges is not None:
        named["read"] = inputs.on_edges.contiguous()
    if inputs.keys:
        named["query_keys"], named["key_keys"] = inputs.keys
    if inputs.sinks is not None:
        named["sinks"] = inputs.sinks[None, :, None]
    if inputs.update_mask is not None:
        named["query_mask"] = inputs.update_mask[:, None].float()
    if inputs.sensor_mask is not None:
        named["key_mask"] = inputs.sensor_mask[:, None].float()
    return {name: x for name, x in named.items() if x is not None}


def _run(
    t: Tensors[Inputs], named: dict[str, Any], backward: bool, wanted: tuple[str, ...]
) -> list[Tensor | None]:
    """Put the results into `named`, and return the gradients of what a score has captured."""
    inputs, threads = t.inputs, torch.get_num_threads()
    if not inputs.score_mod:
        plan_for(t, named, Options(backward, wanted, threads)).run(named)
        return []
    captured = inputs.captured if "captured" in wanted else []
    learning = {n: x for n, x in enumerate(captured) if x.is_floating_point()}
    entries = sum(x.numel() for x in learning.values())
    threads = max(min(threads, _MOST_SUMS // max(entries, 1)), 1)
    sums = {n: x.new_zeros(threads, *x.shape) for n, x in learning.items()}
    plan = plan_for(t, named, Options(backward, wanted, threads, inputs.score_mod, (*sums,)))
    numbers = inputs.integers, inputs.floats
    named["parameters"] = Parameters(inputs.score_mod, inputs.captured, *numbers, sums)
    plan.run(named)
    named["parameters"].raise_any_fault()
    return [sums[n].sum(0) if n in sums else None for n in range(len(inputs.captured))]


def _summed_bias(sums: Tensor, bias: Tensor, of_pattern: bool) -> Tensor:
    """A pattern's `sums` are those of each task, and a mask's those of each sample and head."""
    sums = sums.narrow(-1, 0, bias.shape[-1])
    return (sums.sum(0) if of_pattern else summed(sums, bias)).contiguous()
