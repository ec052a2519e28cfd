"""Top-k's choice, made once and kept as a bit for each pair of nodes.

Every later kernel reads those bits and never ranks again, so no difference in rounding between
two kernels can change the graph. `plan` is a `topk.TopKPlan`. A plane is one sample and head;
`scores` has room for the planes of one launch, which start at `first`.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.backends.triton.launch import Features, kernel, step
from graphattn.backends.triton.steps import NOTHING, Block, products

SIDE = tl.constexpr(32)
"""The nodes in a block, and the bits in a word of `chosen`."""
NOTES = tl.constexpr(4)
"""The peak and total of a node's softmax over `q·k`, then those of its softmax over its edges."""
_LOWEST = tl.constexpr(-(2**31))


class Layout(NamedTuple):
    """The graph as contiguous tensors. `shift` and `gain` are padded, or else never read."""

    heads: int
    nodes: int
    chosen: Tensor
    """`(batch, heads, blocks of sensors, update nodes)` words."""
    notes: Tensor
    terms: Tensor
    shift: Tensor
    gain: Tensor


@step
def block_of(graph: Layout, plane: tl.tensor, index: tl.tensor) -> Block:
    nodes = (tl.arange(0, SIDE) + index * SIDE).to(tl.int64)
    sample, head = plane // graph.heads, plane % graph.heads
    return Block(sample, head, nodes, nodes < graph.nodes, plane, index)


@step
def own_block(graph: Layout, first: tl.tensor, plan: tl.constexpr) -> Block:
    """The block of a kernel that has a program for each plane and block."""
    number = tl.program_id(0)
    return block_of(graph, first + (number // plan.blocks).to(tl.int64), number % plan.blocks)


@step
def pairs(
    matrices: tl.tensor, which: tl.tensor, rows: Block, columns: Block, plan: tl.constexpr
) -> tl.tensor:
    """Pointers to a block of one of several nodes×nodes matrices, padded to whole blocks.

    `which` is 64 bits wide. Inside one matrix, 32 are enough for the most nodes that Top-k takes.
    """
    corner = (
        matrices
        + which * plan.width * plan.width
        + rows.index * plan.width * SIDE
        + columns.index * SIDE
    )
    return corner + (tl.arange(0, SIDE)[:, None] * plan.width + tl.arange(0, SIDE)[None, :])


@kernel("first")
def score(
    q: Features, k: Features, graph: Layout, scores: tl.tensor, first: tl.tensor, plan: tl.constexpr
) -> None:
    """`qᵢ·kⱼ`, unscaled. The grid's second axis runs over the blocks of columns."""
    rows = own_block(graph, first, plan)
    columns = block_of(graph, rows.plane, tl.program_id(1))
    block = products(q, rows, k, columns, plan.key_chunks, plan)
    tl.store(pairs(scores, rows.plane - first, rows, columns, plan), block)


@step
def _ordered(x: tl.tensor) -> tl.tensor:
    """Integers that sort as the floats `x` do, with −0 equal to 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@step
def _largest(keys: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Exactly `picks` largest keys of each row; on a tie the lower index wins."""
    threshold = tl.where(tl.sum((keys >= 0).to(tl.int32), 1) >= picks, 0, _LOWEST)
    for bit in range(31):
        trial = threshold + (0x40000000 >> bit)
        enough = tl.sum((keys >= trial[:, None]).to(tl.int32), 1) >= picks
        threshold = tl.where(enough, trial, threshold)
    above, tied = keys > threshold[:, None], keys == threshold[:, None]
    spare = picks - tl.sum(above.to(tl.int32), 1)
    return above | (tied & (tl.cumsum(tied.to(tl.int32), 1) <= spare[:, None]))


@kernel("first", "picks")
def select(
    graph: Layout,
    scores: tl.tensor,
    first: tl.tensor,
    picks: tl.tensor,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program holds whole rows of scores. The grid's second axis runs over a plane's rows."""
    local = tl.program_id(0).to(tl.int64)
    plane = first + local
    rows = tl.program_id(1) * plan.whole_rows + tl.arange(0, plan.whole_rows)
    columns = tl.arange(0, plan.words * SIDE)
    live, inside = rows < graph.nodes, (columns < graph.nodes)[None, :]
    starts = scores + (local * plan.width + rows) * plan.width
    written = live[:, None] & (columns < plan.width)[None, :]
    values = tl.load(starts[:, None] + columns[None, :], written, other=0.0)

    logits = tl.where(inside, values, NOTHING)
    peak = tl.max(logits, 1)
    notes = graph.notes + plane * NOTES * graph.nodes + rows
    tl.store(notes, peak, live)
    tl.store(notes + graph.nodes, tl.sum(tl.exp((logits - peak[:, None]) * scale), 1), live)

    chosen = _largest(tl.where(inside, _ordered(values), _LOWEST), picks)
    if plan.self_loops:
        chosen = chosen | (rows[:, None] == columns[None, :])
    bits = chosen.to(tl.int32) << (columns % SIDE)[None, :]
    words = tl.sum(tl.reshape(bits, (plan.whole_rows, plan.words, SIDE)), 2)
    word = tl.arange(0, plan.words)[None, :]
    places = (plane * plan.blocks + word) * graph.nodes + rows[:, None]
    tl.store(graph.chosen + places, words, live[:, None] & (word < plan.blocks))
