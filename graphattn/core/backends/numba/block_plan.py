"""The plan of a pass of the block kernels: the results that it needs, and each group's launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.fused import row_strides
from graphattn.core.backends.inputs import BlockInputs
from graphattn.core.backends.numba.block_launch import Group, GroupLaunch, Options
from graphattn.core.backends.numba.block_walk import CHUNK
from graphattn.core.backends.numba.job import whole_vectors
from graphattn.core.backends.numba.operands import Tensors
from graphattn.core.backends.numba.pool import dense_strides, new_strided
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.forms import packing, tables
from graphattn.core.tensors.caching import Plans, cached

NOTES = ("softmax", "copy")

_CPU = torch.device("cpu")
_MOST_IN_ONE_TILE = 256
"""Full attention with more queries is cut into blocks, so that threads can share a head."""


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


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: Sequence[int]
    zeroed: bool


class Plan:
    """It serves every call whose tensors have the shapes and strides of `given`."""

    def __init__(
        self, t: Tensors[Inputs], groups: list[Group], given: dict[str, Any], options: Options
    ) -> None:
        results = _gradients if options.backward else _outputs
        self.results = results(t, groups[0].blocks, options)
        named = given | {name: new_strided(*own[:2]) for name, own in self.results.items()}
        used = [index for index, group in enumerate(groups) if group.blocks.queries.numel()]
        self.launches = [
            GroupLaunch(groups[index], index, t, named, options, clears=index == used[0])
            for index in used
        ]

    def run(self, named: dict[str, Any]) -> None:
        """Put the results into `named`, which has the call's tensors."""
        for name, (shape, strides, zeroed) in self.results.items():
            result = new_strided(shape, strides)
            named[name] = result.zero_() if zeroed else result
        for launch in self.launches:
            launch(named)


def plan_for(t: Tensors[Inputs], given: dict[str, Any], options: Options) -> Plan:
    x = t.inputs
    plans = _of_pattern(x.laid) if x.kind == "tiles" else x.plans or Plans()

    def make() -> Plan:
        by_edge = x.on_edges is not None or x.v is None
        groups = plans.get((by_edge, bool(x.biases)), lambda: _groups(x, by_edge))
        return Plan(t, groups, given, options)

    numbers = x.scale, x.softmax, x.self_loops, x.rate, x.with_lse, x.with_notes, x.batch, x.heads
    kinds = [(name, own.shape, own.stride()) for name, own in given.items()]
    return plans.get((options, numbers, t.score, *kinds), make)


def shapes_of_notes(inputs: Inputs, longest: int | None = None) -> list[tuple[int, ...]]:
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


def _outputs(t: Tensors[Inputs], blocks: packing.Packed, options: Options) -> dict[str, Result]:
    inputs = t.inputs
    if t.v is None:
        return {"written": _on_edges(inputs)}
    # An operator must tell its results' shapes from its inputs' alone; an eager call need not.
    longest = None if inputs.plans is None else int(blocks.lengths.max())
    gaps = _has_gaps(inputs, blocks)
    results = {"out": _rows(t, t.updates, t.value_dim, gaps)}
    for name, shape in zip(NOTES, shapes_of_notes(inputs, longest), strict=False):
        results[name] = _dense(shape, gaps and name == "softmax")
    return results


def _gradients(t: Tensors[Inputs], blocks: packing.Packed, options: Options) -> dict[str, Result]:
    inputs, results = t.inputs, {}
    if t.q is not None:
        results["dq"] = _rows(t, t.updates, t.key_dim, _has_gaps(inputs, blocks))
        results["dk"] = _rows(t, t.sensors, t.key_dim, False)
    if t.v is not None:
        results["dv"] = _rows(t, t.sensors, t.value_dim, False)
    if "on_edges" in options.wanted:
        results["written"] = _on_edges(inputs)
    if "sinks" in options.wanted and not inputs.with_lse:
        results["means"] = _dense((t.batch, t.heads, t.updates), True)
    for index, bias in enumerate(inputs.biases if "biases" in options.wanted else ()):
        *rows, keys = bias.shape
        rows = [options.threads, *rows] if inputs.kind == "tiles" else [t.batch, t.heads, rows[2]]
        results[f"d_bias{index}"] = _dense((*rows, whole_vectors(keys)), True)
    return results


def _has_gaps(inputs: Inputs, blocks: packing.Packed) -> bool:
    """Whether there are queries whose rows no kernel writes."""
    return blocks.gaps or inputs.update_mask is not None


def _rows(t: Tensors[Inputs], nodes: int, dim: int, zeroed: bool) -> Result:
    shape = t.batch, t.heads, nodes, dim
    return Result(shape, row_strides(shape), zeroed)


def _dense(shape: tuple[int, ...], zeroed: bool) -> Result:
    return Result(shape, dense_strides(shape), zeroed)


def _on_edges(inputs: Inputs) -> Result:
    """No kernel writes the edges of padding."""
    count = len(inputs.graph[1]) if inputs.graph else tables.edge_count(inputs.laid)
    padded = inputs.update_mask is not None or inputs.sensor_mask is not None
    return _dense((inputs.batch, inputs.heads, count), padded)


@cached
def _of_pattern(laid: tables.Laid) -> Plans:
    return Plans()


def _groups(inputs: Inputs, by_edge: bool) -> list[Group]:
    if inputs.kind == "mask":
        aligned = WIDTH if inputs.biases else 1
        fewest = max(2 * WIDTH, 16)
        return [Group(packing.of_mask(inputs.graph[0], inputs.sensors, fewest, aligned))]
    if inputs.kind == "edges":
        return [Group(packing.of_edges(*inputs.graph), first_edge=inputs.graph[0])]
    if inputs.kind == "chosen":
        pairs = zip(inputs.graph[::2], inputs.graph[1::2], strict=True)
        return [Group(packing.of_table(queries, keys)) for queries, keys in pairs]
    if not (inputs.pattern or inputs.biases or by_edge) and inputs.updates > _MOST_IN_ONE_TILE:
        return [Group(packing.of_all_pairs(inputs.updates, inputs.sensors))]
    own = tables.groups(inputs.laid, _CPU)
    groups = [Group(packing.of_table(queries, keys), variant) for queries, keys, variant in own]
    if not by_edge:
        return groups
    first, *ranks = tables.edge_places(inputs.laid, _CPU)
    ranked = zip(groups, ranks, strict=True)
    return [group._replace(first_edge=first, edge_rank=rank) for group, rank in ranked]
