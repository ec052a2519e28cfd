"""What a query carries from chunk to chunk of its keys, and from one pass to the other."""

from typing import NamedTuple

from graphattn.core.backends.numba.attention import Cells, Room, of_updates, update_rows
from graphattn.core.backends.numba.blocks import Block, Rows, block_of, fill
from graphattn.core.backends.numba.job import Scratch, Strided, matrix_of, plane
from graphattn.core.backends.numba.simd import (
    WIDTH,
    Floats,
    Matrix,
    advance,
    fma,
    load,
    present,
    splat,
    step,
    total,
)


class Notes(NamedTuple):
    """Tensors with a number or a row for each query. Each may be null."""

    sinks: Strided
    softmax: Strided
    """Two numbers: the largest logit, and the sum of the exponentials of the logits less that."""
    copy: Strided
    """The output of the queries whose keys come in several chunks."""
    means: Strided
    """The backward pass adds to it the mean of the weights' gradient, by the weights."""


class Carried(NamedTuple):
    """A task's memory for the queries at hand. The first four have a number for each."""

    peaks: Floats
    totals: Floats
    earlier: Floats
    """The share of the attention that earlier chunks have; 1 in a plain sum."""
    means: Floats
    partial: Matrix
    """The sums over one chunk."""
    plain: Block
    """The scores before a user's function."""


@step
def carried_of(numbers: Scratch, partial: Scratch, plain: Scratch, task: int) -> Carried:
    own = matrix_of(numbers, task)
    fill(own[2], numbers.stride // WIDTH, 1.0)
    return Carried(own[0], own[1], own[2], own[3], matrix_of(partial, task), block_of(plain, task))


@step
def join(rows: Rows, carried: Carried, lanes: int, dim: int) -> None:
    """Bring the sums over a later chunk into `rows`."""
    for lane in range(lanes):
        row, partial, earlier = rows.table[lane], carried.partial[lane], carried.earlier[lane]
        for column in range(dim):
            row[column] = row[column] * earlier + partial[column]


@step
def note(notes: Notes, carried: Carried, out: Strided, at: Cells, copied: int) -> None:
    """`copied` is the number of the output's features to keep."""
    first, copies = plane(notes.softmax, at.sample, at.head), plane(notes.copy, at.sample, at.head)
    for lane in range(at.frame.lanes):
        node = at.updates.nodes[lane]
        if node >= 0:
            first[2 * node] = carried.peaks[lane]
            first[2 * node + 1] = carried.totals[lane]
            row = advance(plane(out, at.sample, at.head), node * out.node)
            for column in range(copied):
                copies[node * notes.copy.node + column] = row[column]


@step
def recall(carried: Carried, notes: Notes, room: Room, d_out: Strided, at: Cells, dim: int) -> None:
    """With a `dim`, find each mean now: it is the product of the output and its gradient."""
    first = plane(notes.softmax, at.sample, at.head)
    for lane in range(at.updates.listed):
        node = at.updates.nodes[lane]
        carried.peaks[lane] = first[2 * node] if node >= 0 else 0
        carried.totals[lane] = first[2 * node + 1] if node >= 0 else 0
        carried.means[lane] = 0
    if present(notes.means.start):
        of_updates(carried.means, notes.means, at)
    if dim:
        d_rows, copies = update_rows(room, d_out, at), plane(notes.copy, at.sample, at.head)
        for lane in range(at.frame.lanes):
            node = at.updates.nodes[lane]
            if node >= 0:
                row = advance(copies, node * notes.copy.node)
                carried.means[lane] += _dot(row, d_rows.table[lane], dim)


@step
def _dot(x: Floats, y: Floats, dim: int) -> float:
    sums, whole = splat(0), dim - dim % WIDTH
    for column in range(0, whole, WIDTH):
        sums = fma(load(x, column), load(y, column), sums)
    found: float = total(sums)
    for column in range(whole, dim):
        found += x[column] * y[column]
    return found


@step
def note_means(notes: Notes, carried: Carried, at: Cells) -> None:
    first = plane(notes.means, at.sample, at.head)
    for lane in range(at.frame.lanes):
        if at.updates.nodes[lane] >= 0:
            first[at.updates.nodes[lane]] = carried.means[lane]
