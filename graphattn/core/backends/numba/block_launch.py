"""The launch of a block kernel on one group: all of its job but the addresses of its tensors."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.core.backends.numba import block_kernels, bundle_products, shared_products
from graphattn.core.backends.numba.block_rows import Notes
from graphattn.core.backends.numba.block_sums import Sum, add_spill, new_spill, spills_of
from graphattn.core.backends.numba.block_terms import EdgeValues, ScoreMod, Table
from graphattn.core.backends.numba.block_walk import CHUNK, Walk, room_for_lists
from graphattn.core.backends.numba.blocks import LANES_OF_A_BLOCK
from graphattn.core.backends.numba.job import Strided, ints_at, strided, whole_vectors
from graphattn.core.backends.numba.launch import Launch
from graphattn.core.backends.numba.operands import ZERO, Tensors, room
from graphattn.core.backends.numba.products import products_of
from graphattn.core.backends.numba.scores.binding import compiled
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.forms.biases import with_variants
from graphattn.core.forms.packing import Packed

_LEAST_VISITS_A_TASK = 8
_LEAST_PRODUCTS_A_TASK = 2**17
"""Fewer take less time than waking a thread."""
_MOST_KEYS_FOR_ALL_HEADS = 256
"""Up to here a pattern's heads go together, as they lie in memory; above, a head's blocks do."""

FIELDS = {
    "q": "op.q",
    "k": "op.k",
    "v": "op.v",
    "out": "op.out",
    "dq": "op.dq",
    "dk": "dk.total",
    "dv": "dv.total",
    "dk_spill": "dk.spill",
    "dv_spill": "dv.spill",
    "query_keys": "op.dropout.update_keys",
    "key_keys": "op.dropout.sensor_keys",
    "query_mask": "walk.query_mask",
    "key_mask": "walk.key_mask",
    "read": "edges.read",
    "written": "edges.written",
    "key_bias": "key_bias",
    "sinks": "notes.sinks",
    "softmax": "notes.softmax",
    "copy": "notes.copy",
    "means": "notes.means",
}
"""Where in the job each of a call's tensors goes."""


class Group(NamedTuple):
    """Blocks of one size, and the tables that tell their biases and their edges."""

    blocks: Packed
    variant: Tensor | None = None
    first_edge: Tensor | None = None
    edge_rank: Tensor | None = None


class Options(NamedTuple):
    """With the graph, the inputs' sizes and the tensors' strides, all that a plan depends on."""

    backward: bool
    wanted: tuple[str, ...]
    """The inputs whose gradients are."""
    threads: int
    score_mod: str = ""
    learning: tuple[int, ...] = ()
    """The tensors of the score whose gradients are wanted."""


class GroupLaunch:
    """That of group number `index`. The first to run `clears` the sums for the keys."""

    def __init__(
        self,
        group: Group,
        index: int,
        t: Tensors[Any],
        named: dict[str, Any],
        options: Options,
        clears: bool,
    ) -> None:
        self.group, self.index, self.clears = group, index, clears  # the job points into the group
        walk, self.shares = _walk(group.blocks, t, named, options.threads, f"bias{index}")
        self.tasks = len(self.shares) - 1
        self.spills = (
            spills_of(group.blocks, walk, self.shares.tolist()) if options.backward else []
        )
        self.bounds = torch.zeros_like(self.shares)
        for spill in self.spills:
            self.bounds[spill.task] = spill.keys.stop
        self.codes = [
            compiled(options.score_mod, walk.span > 1, learning)
            for learning in [None, options.learning][: 1 + options.backward]
            if options.score_mod
        ]
        memory, job = self._job(walk, t, named, options)
        kernel = block_kernels.backward if options.backward else block_kernels.forward
        fields = FIELDS | {f"bias{index}": "bias.table", f"d_bias{index}": "d_bias.table"}
        spilled = [f"{name}_spill" for name in ("dk", "dv") if self.spills and name in named]
        addresses = {name: f"{fields[name]}.start" for name in (*named, *spilled) if name in fields}
        if self.codes:
            addresses["parameters"] = "score_mod.parameters"
        self.launch = Launch(kernel, job, memory, addresses)

    def __call__(self, named: dict[str, Any]) -> None:
        if not self.spills:
            self.launch(named)
            return
        dk, dv = (new_spill(named.get(name), self.spills, self.tasks) for name in ("dk", "dv"))
        self.launch(named | {"dk_spill": dk, "dv_spill": dv})
        add_spill(named.get("dk"), dk, self.spills)
        add_spill(named.get("dv"), dv, self.spills)

    def _job(
        self, walk: Walk, t: Tensors[Any], named: dict[str, Any], options: Options
    ) -> tuple[Tensor, block_kernels.Job]:
        def at(name: str) -> Strided:
            return strided(named.get(name), t.heads)

        def summed(name: str) -> Sum:
            total = named.get(name)
            if total is None:
                return Sum(at(name), 0, at(name), ints_at(self.bounds))
            spill = at(name)._replace(batch=math.prod(total.shape[1:]))
            return Sum(at(name), total.shape[3], spill, ints_at(self.bounds))

        group, dim = self.group, max(t.key_dim, t.value_dim)
        keys = max(min(walk.longest, CHUNK), 1)
        lanes = min(whole_vectors(walk.cells * walk.span), LANES_OF_A_BLOCK)
        memory, scratches, own = room(
            self.tasks, lanes, keys, keys * walk.span, dim,
            lists=(room_for_lists(walk), 0),
            numbers=(4, lanes),
            partial=(lanes * (walk.longest > CHUNK), dim),
            plain=(lanes * bool(self.codes), keys),
        )  # fmt: skip
        d_bias = named.get(f"d_bias{self.index}")
        if d_bias is not None and group.variant is not None:
            d_bias = d_bias.flatten(0, 1)  # the heads of each task in turn
        products = shared_products if walk.span == 1 else bundle_products
        forward, backward = [*(code.address for code in self.codes), 0, 0][:2]
        return memory, block_kernels.Job(
            tasks=self.tasks,
            walk=walk,
            op=t.operands(
                products_of(products, options.backward), named.get("out"), named.get("dq")
            ),
            self_loops=int(t.inputs.self_loops),
            score_mod=ScoreMod(forward, backward, ints_at(None)),
            bias=self._table(named.get(f"bias{self.index}"), t.heads),
            edges=EdgeValues(
                at("read"), at("written"), ints_at(group.first_edge), ints_at(group.edge_rank)
            ),
            key_bias=at("key_bias") if "key_bias" in named else ZERO,
            notes=Notes(at("sinks"), at("softmax"), at("copy"), at("means")),
            dk=summed("dk"),
            dv=summed("dv"),
            clears=int(self.clears),
            d_bias=self._table(d_bias, None),
            scratches=scratches,
            **own,
        )

    def _table(self, table: Tensor | None, heads: int | None) -> Table:
        if table is not None and self.group.variant is not None:
            table = with_variants(table).transpose(0, 1)
        columns = 0 if table is None else table.shape[3]
        return Table(strided(table, heads), columns, ints_at(self.group.variant))


def _walk(
    blocks: Packed, t: Tensors[Any], named: dict[str, Any], threads: int, bias: str
) -> tuple[Walk, Tensor]:
    """The walk, and the tensor that its `shares` point at."""
    (count, cells), lengths = blocks.queries.shape, blocks.lengths.numpy()
    samples, heads, _ = lengths.shape
    span = WIDTH if cells == 1 and count >= WIDTH // 2 else 1
    visits, longest = -(-count // span), int(lengths.max())
    alike = heads == 1 and blocks.bits is None and longest <= _MOST_KEYS_FOR_ALL_HEADS
    together = t.heads if alike and t.batch * visits >= _LEAST_VISITS_A_TASK * threads else 1
    costs = np.maximum.reduceat(lengths, np.arange(0, count, span), axis=2) + WIDTH
    if span == 1:  # a block at a grid's edge has fewer queries
        costs = costs * ((blocks.queries.numpy() >= 0).sum(1) + WIDTH) // (cells + WIDTH) + 1
    costs = np.broadcast_to(costs, (t.batch, t.heads // together, visits)).cumsum()
    products = int(costs[-1]) * together * cells * span * max(t.key_dim, t.value_dim)
    tasks = max(min(threads, products // _LEAST_PRODUCTS_A_TASK), 1)
    cuts = np.searchsorted(costs, costs[-1] * np.arange(tasks + 1) // tasks, side="right")
    shares = torch.from_numpy(np.unique(cuts))
    in_cells = any(name in named for name in (bias, "read", "written"))
    walk = Walk(
        shares=ints_at(shares),
        heads=t.heads,
        together=together,
        visits=visits,
        span=span,
        blocks=count,
        cells=cells,
        longest=longest,
        key_count=t.sensors,
        by_sample=heads * count * (samples > 1),
        by_head=count * (heads > 1),
        queries=ints_at(blocks.queries),
        starts=ints_at(blocks.starts),
        keys=ints_at(blocks.keys),
        stops=ints_at(blocks.stops),
        bits=ints_at(blocks.bits),
        skips=int(not in_cells and span == 1),
        query_mask=strided(named.get("query_mask")),
        key_mask=strided(named.get("key_mask")),
    )
    return walk, shares
