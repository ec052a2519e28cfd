"""How the Top-k kernels find their nodes, and their blocks of a matrix of pairs.

A plane is one sample and head. A launch covers a run of planes, and the grid's axes are a plane's
blocks of `OWN` nodes, the planes, and the chunks of a head. A program walks the other side in
blocks of `plan.walk` nodes. No size and no option of the graph is compiled in: the numbers in a
tuple are `launch.varying`, and what is switched off is a load whose mask is false.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.core.backends.triton.launch import Features, step
from graphattn.core.backends.triton.steps import gather, known

OWN = tl.constexpr(64)
SIDE = tl.constexpr(32)
"""The bits in a word of the choice. Matrices of pairs are padded to a multiple of it."""

PEAK, FACTOR, COUNT, EDGE_PEAK, EDGE_FACTOR = (tl.constexpr(row) for row in range(5))
NOTES = tl.constexpr(5)
"""For each update node: its largest `q·k`, what turns `exp(score − peak)` into its marks, and the
number of real sensors; then the first two for its softmax over its edges."""


Switch = int
"""A bool as `launch.varying`, for `is_on` to read. Triton 3.6's interpreter takes no bool."""


class Side(NamedTuple):
    nodes: int
    masked: Switch
    mask: Tensor
    """Contiguous `(batch, nodes)`."""


class Layout(NamedTuple):
    heads: int
    first: int
    """The launch's first plane, which is also the first in a scratch matrix."""
    leaders: int
    updates: Side
    sensors: Side


class Nodes(NamedTuple):
    """A `Side` of one sample."""

    count: tl.tensor
    padded: tl.tensor
    masked: tl.tensor
    mask: tl.tensor


class Plane(NamedTuple):
    """The `Layout` as one program sees it."""

    number: tl.tensor
    sample: tl.tensor
    head: tl.tensor
    leaders: tl.tensor
    updates: Nodes
    sensors: Nodes
    in_scratch: tl.tensor
    """Where its matrix starts."""


class Run(NamedTuple):
    """Consecutive nodes of a plane. Those `inside` exist, and those `live` are no padding."""

    sample: tl.tensor
    head: tl.tensor
    nodes: tl.tensor
    live: tl.tensor
    inside: tl.tensor
    numbers: tl.tensor
    """`nodes` in 32 bits, which are enough inside one matrix of the most nodes that Top-k takes."""


@step
def is_on(switch: tl.tensor) -> tl.tensor:
    return known(switch) != 0


@step
def _nodes(side: Side, sample: tl.tensor) -> Nodes:
    count = known(side.nodes)
    return Nodes(
        count, (count + (SIDE - 1)) // SIDE * SIDE, is_on(side.masked), side.mask + sample * count
    )


@step
def plane_of(layout: Layout, local: tl.tensor) -> Plane:
    """`local` counts from the launch's first plane."""
    number, heads = known(layout.first) + local, known(layout.heads)
    sample, head = (number // heads).to(tl.int64), (number % heads).to(tl.int64)
    updates, sensors = _nodes(layout.updates, sample), _nodes(layout.sensors, sample)
    start = local.to(tl.int64) * updates.padded * sensors.padded
    return Plane(number.to(tl.int64), sample, head, known(layout.leaders), updates, sensors, start)


@step
def block_of(plane: Plane, side: Nodes, index: tl.tensor, size: tl.constexpr) -> Run:
    numbers = tl.arange(0, size) + index * size
    inside = numbers < side.count
    live = inside & (tl.load(side.mask + numbers, inside & side.masked, other=1) != 0)
    return Run(plane.sample, plane.head, numbers.to(tl.int64), live, inside, numbers)


@step
def steps_over(side: Nodes, size: tl.constexpr) -> tl.tensor:
    return (side.padded + (size - 1)) // size


@step
def with_padding(block: Run) -> Run:
    """For storing a result, which is zero there."""
    return Run(block.sample, block.head, block.nodes, block.inside, block.inside, block.numbers)


@step
def of_nodes(array: tl.tensor, row: tl.tensor, side: Nodes, block: Run) -> tl.tensor:
    """The block's places in a row of a contiguous `(…, nodes)` array."""
    return array + row.to(tl.int64) * side.count + block.numbers


@step
def note(notes: tl.tensor, which: tl.constexpr, plane: Plane, updates: Run) -> tl.tensor:
    return of_nodes(notes, plane.number * NOTES + which, plane.updates, updates)


@step
def _places(
    matrix: tl.tensor, plane: Plane, update: tl.tensor, sensor: tl.tensor
) -> "tuple[tl.tensor, ...]":
    """One of `update` and `sensor` is a row and the other a column, either way round."""
    height, width = plane.updates.padded, plane.sensors.padded
    return matrix + (update * width + sensor), (update < height) & (sensor < width)


@step
def load_pairs(
    matrix: tl.tensor,
    plane: Plane,
    update: tl.tensor,
    sensor: tl.tensor,
    wanted: tl.tensor,
    otherwise: tl.constexpr,
) -> tl.tensor:
    pointers, there = _places(matrix, plane, update, sensor)
    return tl.load(pointers, there & wanted, other=otherwise)


@step
def store_pairs(
    matrix: tl.tensor,
    plane: Plane,
    update: tl.tensor,
    sensor: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
) -> None:
    pointers, there = _places(matrix, plane, update, sensor)
    tl.store(pointers, values, there & wanted)


@step
def products(
    first_chunk: tl.tensor,
    x: Features,
    own: Run,
    y: Features,
    others: Run,
    chunks: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    """`xᵢ·yⱼ` for every pair. The caller loads the first chunk of `x` once for its whole walk."""
    sums = tl.dot(first_chunk, tl.trans(gather(y, others, 0, plan)), input_precision=plan.precision)
    for chunk in range(1, chunks):
        left, right = gather(x, own, chunk, plan), gather(y, others, chunk, plan)
        sums = tl.dot(left, tl.trans(right), sums, input_precision=plan.precision)
    return sums


@step
def own_share(own: tl.tensor, mirror: tl.tensor) -> tl.tensor:
    """How much of the larger of the marks `Aᵢⱼ` and `Aⱼᵢ` is `Aᵢⱼ`'s."""
    return tl.where(own == mirror, 0.5, tl.where(own > mirror, 1.0, 0.0))
