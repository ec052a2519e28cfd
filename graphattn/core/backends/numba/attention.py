"""The first and last stages of attention on one block, which the block and Top-k kernels share.

A kernel calls `score`, turns the scores into attention as its graph demands, and calls `message`.
Its backward pass repeats the first two, so that nothing but the inputs has to be kept.
"""

import math
from typing import Any, NamedTuple

from graphattn.core.backends.numba import strips
from graphattn.core.backends.numba.blocks import (
    POINTERS,
    Block,
    Rows,
    Strip,
    block_of,
    fill,
    point_at,
    rest,
)
from graphattn.core.backends.numba.job import Scratch, Strided, matrix_of, plane, skip
from graphattn.core.backends.numba.products import Frame, Products, product
from graphattn.core.backends.numba.simd import (
    WIDTH,
    Floats,
    Matrix,
    advance,
    inlined,
    load,
    present,
    splat,
    step,
    store,
    total,
)

NO_SCORE, DOT, ADDITIVE = range(3)


class Dropout(NamedTuple):
    threshold: int
    gain: float
    update_keys: Strided
    """Null without dropout. The keys are integers, which travel as the bits of floats."""
    sensor_keys: Strided


class Operands(NamedTuple):
    score: int
    softmax: int
    scale: float
    key_dim: int
    value_dim: int
    products: Products
    dropout: Dropout
    q: Strided
    """Or the update nodes' additive terms."""
    k: Strided
    """Or the sensors' additive terms."""
    v: Strided
    out: Strided
    """The output, or in the backward pass its gradient."""
    dq: Strided


class Scratches(NamedTuple):
    """What `Room` is made from."""

    blank: Scratch
    vectors: Scratch
    strips: Scratch
    update_rows: Scratch
    result_rows: Scratch
    sensor_rows: Scratch
    sum_rows: Scratch
    alpha: Scratch
    d_alpha: Scratch
    spare: Scratch


class Room(NamedTuple):
    """A task's own memory."""

    zeros: Floats
    """What absent nodes read."""
    bin: Floats
    """Where absent nodes write."""
    never: Floats
    """The offset of an absent sensor, −∞."""
    update_values: Floats
    d_update_values: Floats
    sensor_values: Strip
    d_sensor_values: Strip
    offsets: Strip
    update_rows: Matrix
    result_rows: Matrix
    sensor_rows: Matrix
    sum_rows: Matrix
    alpha: Block
    d_alpha: Block
    spare: Block


@step
def room_of(scratches: Scratches, task: int) -> Room:
    blank, vectors = matrix_of(scratches.blank, task), matrix_of(scratches.vectors, task)
    own_strips = matrix_of(scratches.strips, task)
    fill(blank[0], 2 * scratches.blank.stride // WIDTH, 0.0)
    blank[2][0] = -math.inf
    return Room(
        blank[0], blank[1], blank[2],
        vectors[0], vectors[1],
        own_strips[0], own_strips[1], own_strips[2],
        matrix_of(scratches.update_rows, task), matrix_of(scratches.result_rows, task),
        matrix_of(scratches.sensor_rows, task), matrix_of(scratches.sum_rows, task),
        block_of(scratches.alpha, task), block_of(scratches.d_alpha, task),
        block_of(scratches.spare, task),
    )  # fmt: skip


class Side(NamedTuple):
    """A block's update nodes or its sensors."""

    nodes: Any
    """Absent ones are negative."""
    listed: int
    ahead: int
    """How far from `nodes` those of a later block are listed, or 0."""


class Cells(NamedTuple):
    """The nodes of one block, of one sample and head."""

    sample: int
    head: int
    updates: Side
    """Enough to fill whole strips."""
    sensors: Side
    """The frame's number, or that many for each lane of a bundle."""
    frame: Frame


@step
def gather(rows: Matrix, tensor: Strided, at: Cells, side: Side, absent: Floats) -> Rows:
    """Point `rows` at a tensor's rows, and at `absent` for the nodes that are."""
    first = plane(tensor, at.sample, at.head)
    point_at(rows, side.nodes, side.listed, first, tensor.node, absent)
    if not side.ahead:
        return Rows(rows, rows)
    upcoming = rest(rows, side.listed + -side.listed % POINTERS)
    point_at(upcoming, skip(side.nodes, side.ahead), side.listed, first, tensor.node, absent)
    return Rows(rows, upcoming)


@inlined
def update_rows(room: Room, tensor: Strided, at: Cells) -> Rows:
    return gather(room.update_rows, tensor, at, at.updates, room.zeros)


@inlined
def result_rows(room: Room, tensor: Strided, at: Cells) -> Rows:
    return gather(room.result_rows, tensor, at, at.updates, room.bin)


@inlined
def sensor_rows(room: Room, tensor: Strided, at: Cells) -> Rows:
    return gather(room.sensor_rows, tensor, at, at.sensors, room.zeros)


@inlined
def sum_rows(room: Room, sums: Strided, at: Cells) -> Rows:
    return gather(room.sum_rows, sums, at, at.sensors, room.bin)


@step
def of_updates(out: Floats, tensor: Strided, at: Cells) -> Floats:
    """Each lane's number in a tensor that has one a node."""
    first = plane(tensor, at.sample, at.head)
    fill(out, -(-at.frame.lanes // WIDTH), 0.0)
    for lane in range(at.frame.lanes):
        if at.updates.nodes[lane] >= 0:
            out[lane] = first[at.updates.nodes[lane] * tensor.node]
    return out


@step
def of_sensors(out: Strip, tensor: Strided, at: Cells, absent: Floats) -> Strip:
    """The sensors' numbers in such a tensor, as a strip."""
    first = plane(tensor, at.sample, at.head)
    for cell in range(at.sensors.listed):
        node = at.sensors.nodes[cell]
        value = (advance(first, node * tensor.node) if node >= 0 else absent)[0]
        if at.sensors.listed == at.frame.sensors:
            store(out, cell * WIDTH, splat(value))
        else:
            out[cell] = value
    return out


@inlined
def score(op: Operands, room: Room, at: Cells) -> None:
    """Fill `room.alpha` with scores."""
    f = at.frame
    if op.score == DOT:
        q, k = update_rows(room, op.q, at), sensor_rows(room, op.k, at)
        product(op.products.pair, f, room.alpha, q, k, op.key_dim, op.scale)
    elif op.score == ADDITIVE:
        own = of_updates(room.update_values, op.q, at)
        theirs = of_sensors(room.sensor_values, op.k, at, room.zeros)
        for lane in range(0, f.lanes, WIDTH):
            strips.additive(room.alpha[lane], f.sensors, load(own, lane), theirs)
    else:
        for lane in range(0, f.lanes, WIDTH):
            fill(room.alpha[lane], f.sensors, 0.0)


@inlined
def score_backward(op: Operands, room: Room, at: Cells, dq: Rows, dk: Rows) -> None:
    """From the scores' gradient in `room.d_alpha`, set `dq` and add to `dk`."""
    f = at.frame
    if op.score == DOT:
        q, k = update_rows(room, op.q, at), sensor_rows(room, op.k, at)
        product(op.products.scatter, f, room.d_alpha, q, dk, op.key_dim, op.scale)
        product(op.products.mix, f, room.d_alpha, dq, k, op.key_dim, op.scale)
    elif op.score == ADDITIVE:
        own = of_updates(room.update_values, op.q, at)
        theirs = of_sensors(room.sensor_values, op.k, at, room.zeros)
        d_own, d_theirs = room.d_update_values, room.d_sensor_values
        fill(d_theirs, f.sensors, 0.0)
        for lane in range(0, f.lanes, WIDTH):
            d_scores, terms = room.d_alpha[lane], load(own, lane)
            store(
                d_own, lane, strips.additive_backward(d_scores, f.sensors, terms, theirs, d_theirs)
            )
        for lane in range(f.lanes):
            dq.table[lane][0] = d_own[lane]
        for cell in range(at.sensors.listed):
            shared = at.sensors.listed == f.sensors
            dk.table[cell][0] += total(load(d_theirs, cell * WIDTH)) if shared else d_theirs[cell]


@inlined
def message(op: Operands, room: Room, at: Cells, out: Rows) -> None:
    """Sum the sensors' values, weighted by `room.alpha` after dropout."""
    if present(op.dropout.update_keys.start):
        _drop(room.alpha, op.dropout, room, at)
    v = sensor_rows(room, op.v, at)
    product(op.products.mix, at.frame, room.alpha, out, v, op.value_dim, 1.0)


@inlined
def weights_backward(op: Operands, room: Room, at: Cells) -> None:
    """Fill `room.d_alpha` with the gradient of the weights of `message`."""
    d_out, v = update_rows(room, op.out, at), sensor_rows(room, op.v, at)
    product(op.products.pair, at.frame, room.d_alpha, d_out, v, op.value_dim, 1.0)
    if present(op.dropout.update_keys.start):
        _drop(room.d_alpha, op.dropout, room, at)


@inlined
def values_backward(op: Operands, room: Room, at: Cells, dv: Rows) -> None:
    """Add to `dv`. Dropout changes `room.alpha`."""
    if present(op.dropout.update_keys.start):
        _drop(room.alpha, op.dropout, room, at)
    d_out = update_rows(room, op.out, at)
    product(op.products.scatter, at.frame, room.alpha, d_out, dv, op.value_dim, 1.0)


@step
def _drop(block: Block, dropout: Dropout, room: Room, at: Cells) -> None:
    own = of_updates(room.update_values, dropout.update_keys, at)
    theirs = of_sensors(room.sensor_values, dropout.sensor_keys, at, room.zeros)
    for lane in range(0, at.frame.lanes, WIDTH):
        keys = load(own, lane)
        strips.drop(block[lane], at.frame.sensors, keys, theirs, dropout.threshold, dropout.gain)
