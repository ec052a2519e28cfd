"""The two passes of the block kernels: the results' memory, and a launch for each group."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.fused import new_rows
from graphattn.core.backends.inputs import BlockInputs
from graphattn.core.backends.numba.block_plan import Group, Options, Plan
from graphattn.core.backends.numba.block_walk import CHUNK
from graphattn.core.backends.numba.job import feature_rows, vector_rows
from graphattn.core.backends.numba.operands import Tensors, summed
from graphattn.core.backends.numba.pool import new_floats
from graphattn.core.backends.numba.scores.binding import Parameters
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.forms import packing, tables
from graphattn.core.tensors.caching import Plans, cached

_CPU = torch.device("cpu")
_MOST_SUMS = 2**28
"""Each task sums its own gradient of a score's tensors. To stay below this, fewer tasks run."""


@dataclass
class Inputs(BlockInputs):
    """The `graph` of a mask is its rows, and that of an edge list its starts and its keys."""

    biases: Sequence[Tensor] = ()
    """A table for each of a pattern's kernels, or a mask's weights or logits as one matrix."""
    on_edges: Tensor | None = None
    sinks: Tensor | None = None
    score_mod: str = ""
    captured: Sequence[Tensor] = ()
    integers: Sequence[int] = (0,)
    floats: Sequence[float] = (0.0,)
    """The score's numbers, twice, with 0 for those of the other kind."""
    with_lse: bool = False
    """Whether the log-sum-exp follows each row of the output."""
    with_notes: bool = False
    plans: Plans | None = None


def new_results(inputs: Inputs) -> list[Tensor]:
    if inputs.v is None:
        assert inputs.q is not None
        return [inputs.q.new_empty(inputs.batch, inputs.heads, tables.edge_count(inputs.laid))]
    out = new_rows(inputs.v, inputs.heads, inputs.updates)
    out = out.new_empty(*out.shape[:3], out.shape[3] + 1) if inputs.with_lse else out
    return [out, *[out.new_empty(shape) for shape in _shapes_of_notes(inputs)]]


def _shapes_of_notes(inputs: Inputs, longest: int | None = None) -> list[tuple[int, ...]]:
    """Those of `Notes.softmax` and `Notes.copy`. Short rows are as quickly normalised again."""
    if not (inputs.softmax and inputs.with_notes):
        return []
    assert inputs.v is not None
    if inputs.kind == "tiles":
        longest = tables.longest_row(inputs.laid)
    elif longest is None:
        widths = [table.shape[-1] for table in inputs.graph]
        longest = inputs.sensors if inputs.kind == "mask" else max(widths)
    needed = [2] if inputs.with_lse or inputs.sinks is not None else []
    widths = [2, max(inputs.v.shape[3], WIDTH)] if longest > CHUNK else needed
    return [(inputs.batch, inputs.heads, inputs.updates, width) for width in widths]


def forward(inputs: Inputs) -> list[Tensor]:
    t = _Pass(inputs)
    if t.v is None:
        scores = t.new_on_edges()
        t.run({"written": scores})
        return [scores]
    # An operator must tell its results' shapes from its inputs' alone; an eager call need not.
    longest = None if inputs.plans is None else int(t.groups[0].blocks.lengths.max())
    notes = [new_floats(*shape) for shape in _shapes_of_notes(inputs, longest)]
    out = t.new_for_updates(t.v, t.gaps)
    if notes and (t.gaps or inputs.update_mask is not None):
        notes[0].zero_()
    t.run({"out": out, "read": t.on_edges, **dict(zip(("softmax", "copy"), notes, strict=False))})
    out = t.output(out)
    if inputs.with_lse:
        out = torch.cat([out, notes[0][..., :1] + notes[0][..., 1:].log()], dim=3).contiguous()
    return [out, *notes]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    t = _Pass(inputs)
    dq, dk, dv = t.new_for_updates(t.q, t.gaps), t.new_for_sensors(t.k), t.new_for_sensors(t.v)
    d_edges = t.new_on_edges() if "on_edges" in wanted else None
    means = d_out.new_zeros(d_out.shape[:3]) if "sinks" in wanted else None
    if inputs.with_lse:
        d_out, means = d_out[..., :-1], -d_out[..., -1].contiguous()
    named = {"dq": dq, "dk": dk, "dv": dv, "written": d_edges, "means": means}
    if dv is None:
        named["read"] = d_out.contiguous()
    else:
        named |= {"out": feature_rows(d_out), "read": t.on_edges}
    sums = t.run(named | dict(zip(("softmax", "copy"), kept, strict=False)), wanted)
    gradients = t.gradients(wanted, q=dq, k=dk, v=dv, on_edges=d_edges) | sums
    if "sinks" in wanted:
        assert inputs.sinks is not None
        assert means is not None
        peak, total = kept[0].unbind(3)
        share = (inputs.sinks[:, None] - peak).exp() / total
        gradients["sinks"] = -torch.where(total > 0, share * means, 0).sum((0, 2))
    return gradients


class _Pass(Tensors):
    inputs: Inputs

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.plans = _of_pattern(inputs.laid) if inputs.kind == "tiles" else inputs.plans or Plans()
        by_edge = inputs.on_edges is not None or inputs.v is None
        self.groups = self.plans.get((by_edge, bool(inputs.biases)), lambda: _groups(inputs))
        self.gaps = self.groups[0].blocks.gaps
        self.on_edges = None if inputs.on_edges is None else inputs.on_edges.contiguous()

    def new_on_edges(self) -> Tensor:
        """No kernel writes the edges of padding."""
        inputs = self.inputs
        count = len(inputs.graph[1]) if inputs.graph else tables.edge_count(inputs.laid)
        values = new_floats(self.batch, self.heads, count)
        padded = inputs.update_mask is not None or inputs.sensor_mask is not None
        return values.zero_() if padded else values

    def run(self, own: dict[str, Any], wanted: Collection[str] | None = None) -> dict[str, Any]:
        """Run each group. Backward, return the gradients of the biases and captured tensors."""
        inputs, threads = self.inputs, torch.get_num_threads()
        named = {name: x for name, x in (self._read() | own).items() if x is not None}
        parameters, sums = None, {}
        if inputs.score_mod:
            captured = inputs.captured if "captured" in (wanted or ()) else []
            learning = {n: x for n, x in enumerate(captured) if x.is_floating_point()}
            entries = sum(x.numel() for x in learning.values())
            threads = max(min(threads, _MOST_SUMS // max(entries, 1)), 1)
            sums = {n: x.new_zeros(threads, *x.shape) for n, x in learning.items()}
            numbers = inputs.integers, inputs.floats
            parameters = Parameters(inputs.score_mod, inputs.captured, *numbers, sums)
        d_biases, options = (
            [],
            Options(wanted is not None, True, threads, inputs.score_mod, (*sums,)),
        )
        for index, group in enumerate(self.groups):
            given = named | self._bias(index, "biases" in (wanted or ()), threads)
            if group.blocks.queries.numel():
                plan = self._plan(index, given, options)
                plan.run(given if parameters is None else given | {"parameters": parameters})
                options = options._replace(clears=False) if self.groups[1:] else options
            if "d_bias" in given:
                d_biases.append(self._summed_bias(index, given["d_bias"]))
        if parameters is not None:
            parameters.raise_any_fault()
        d_captured = [sums[n].sum(0) if n in sums else None for n in range(len(inputs.captured))]
        return {"biases": d_biases, "captured": d_captured}

    def _plan(self, index: int, named: dict[str, Any], options: Options) -> Plan:
        inputs = self.inputs
        layouts = [(name, x.shape, x.stride()) for name, x in named.items()]
        numbers = inputs.scale, inputs.softmax, inputs.self_loops, inputs.rate, self.score
        key = index, options, numbers, self.batch, self.heads, *layouts
        return self.plans.get(key, lambda: Plan(self.groups[index], self, named, options))

    def _read(self) -> dict[str, Any]:
        """The inputs by their names in a plan."""
        inputs = self.inputs
        named = {"q": self.q, "k": self.k, "v": self.v, "key_bias": inputs.key_bias}
        if inputs.keys:
            named["query_keys"], named["key_keys"] = inputs.keys
        if inputs.sinks is not None:
            named["sinks"] = inputs.sinks[None, :, None]
        for name, mask in (("query_mask", inputs.update_mask), ("key_mask", inputs.sensor_mask)):
            if mask is not None:
                named[name] = mask[:, None].float()
        return named

    def _bias(self, index: int, learns: bool, threads: int) -> dict[str, Tensor]:
        if index >= len(self.inputs.biases):
            return {}
        bias, of_pattern = vector_rows(self.inputs.biases[index]), self.inputs.kind == "tiles"
        bias = bias.transpose(0, 1) if of_pattern else bias
        if not learns:
            return {"bias": bias}
        planes = (len(bias), threads * self.heads) if of_pattern else (self.batch, self.heads)
        return {"bias": bias, "d_bias": bias.new_zeros(*planes, *bias.shape[2:])}

    def _summed_bias(self, index: int, sums: Tensor) -> Tensor:
        given = self.inputs.biases[index]
        sums = sums[..., : given.shape[3]]
        if self.inputs.kind != "tiles":
            return summed(sums, given).contiguous()
        return torch.unflatten(sums, 1, (-1, self.heads)).sum(1).transpose(0, 1).contiguous()


@cached
def _of_pattern(laid: tables.Laid) -> Plans:
    return Plans()


def _groups(inputs: Inputs) -> list[Group]:
    if inputs.kind == "mask":
        aligned = WIDTH if inputs.biases else 1
        fewest = max(2 * WIDTH, 16)
        return [Group(packing.of_mask(inputs.graph[0], inputs.sensors, fewest, aligned))]
    if inputs.kind == "edges":
        return [Group(packing.of_edges(*inputs.graph), first_edge=inputs.graph[0])]
    if inputs.kind == "chosen":
        pairs = zip(inputs.graph[::2], inputs.graph[1::2], strict=True)
        return [Group(packing.of_table(queries, keys)) for queries, keys in pairs]
    own = tables.groups(inputs.laid, _CPU)
    groups = [Group(packing.of_table(queries, keys), variant) for queries, keys, variant in own]
    if inputs.on_edges is None and inputs.v is not None:
        return groups
    first, *ranks = tables.edge_places(inputs.laid, _CPU)
    ranked = zip(groups, ranks, strict=True)
    return [group._replace(first_edge=first, edge_rank=rank) for group, rank in ranked]
