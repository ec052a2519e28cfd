"""Sorting edges by counting: first by sensor, and then, keeping that order, by update node.

Each task counts the keys in its share of the edges, the counts become the tasks' first slots in
each node's row, and each task then puts its share there. An edge travels as one integer, with its
other node in the high half and its place among the given edges in the low half.
"""

from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba.job import INTS, IntsAt, skip
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.pool import new_floats
from graphattn.core.backends.numba.simd import emit_prefetch, inlined, instruction, step
from graphattn.core.forms.edges import check_ends

_OUTSIDE, REPEATED = range(2)
_STAGES = 7
_HALF = 32
_LOW = 2**_HALF - 1
_EDGES_OF_A_TASK = 2**15
_AHEAD = 24

_prefetch = instruction(types.none, INTS, types.int64)(emit_prefetch)


class Inputs(NamedTuple):
    given: Tensor
    sensors: int
    updates: int
    loops: int
    """How many self-loops follow the `given` edges."""
    by_sensor: bool
    """If False, each update node's edges stay in the order given, which takes one pass of two."""


class Job(NamedTuple):
    tasks: int
    shares: int
    first_stage: int
    stop_stage: int
    edges: int
    loops: int
    by_sensor: int
    sensors: int
    updates: int
    given: IntsAt
    """`(2, edges − loops)`."""
    flags: IntsAt
    """Whether a node's number is out of range, and whether an edge comes twice."""
    scratch: IntsAt
    """Where each sensor's row starts; then for each share and node a count, or its next slot."""
    sensor: IntsAt
    update: IntsAt
    """Until the last stage, the edges by sensor."""
    place: IntsAt
    """Until the last stage, the edges by update node."""
    starts: IntsAt


class _Pass(NamedTuple):
    """What the first pass reads and writes."""

    keys: Any
    others: Any
    nodes: int
    other_nodes: int
    starts: Any
    rows: Any


def _sort(inputs: Inputs) -> list[Tensor]:
    index, sensors, updates = inputs.given.contiguous(), inputs.sensors, inputs.updates
    edges, nodes = index.shape[1] + inputs.loops, max(sensors, updates)
    shares = task_count(edges // max(_EDGES_OF_A_TASK, nodes))
    results = [_new_ints(size) for size in (edges, edges, edges, updates + 1)]
    flags, scratch = index.new_zeros(2), _new_ints(shares * nodes + sensors + 1)
    tables = [x.data_ptr() for x in (index, flags, scratch, *results)]
    job = Job(
        1,
        shares,
        0,
        _STAGES,
        edges,
        inputs.loops,
        int(inputs.by_sensor),
        sensors,
        updates,
        *map(IntsAt, tables),
    )
    if shares == 1:
        launch(kernel, job)
    else:
        for stage in range(_STAGES) if inputs.by_sensor else (0, 1, 2, 6):
            tasks = 1 if stage in (1, 4) else shares
            launch(kernel, job._replace(tasks=tasks, first_stage=stage, stop_stage=stage + 1))
    if flags.tolist()[_OUTSIDE]:
        check_ends(index, sensors, updates)
    return [*results, flags]


def _new_ints(count: int) -> Tensor:
    if count < _EDGES_OF_A_TASK:
        return torch.empty(count, dtype=torch.int64, device="cpu")
    return new_floats(2 * count).view(torch.int64)


def _new_results(inputs: Inputs) -> list[Tensor]:
    edges = inputs.given.shape[1] + inputs.loops
    return [inputs.given.new_empty(size) for size in (edges, edges, edges, inputs.updates + 1, 2)]


KERNEL = Kernel("cpu_edge_sort", Inputs, _sort, lambda *unused: {}, _new_results)
"""Its results are the sensors, the update nodes, the places, the rows' starts and the flags."""


def kernel(jobs: Any, task: int) -> None:
    job = jobs[0]
    first, stop = job.edges * task // job.shares, job.edges * (task + 1) // job.shares
    slots = skip(job.scratch, job.sensors + 1)
    of_updates = skip(slots, task * job.updates)
    sensor, update = job.given, skip(job.given, job.edges - job.loops)
    by = _Pass(update, sensor, job.updates, job.sensors, job.starts, job.place)
    if job.by_sensor:
        by = _Pass(sensor, update, job.sensors, job.updates, job.scratch, job.update)
    for stage in range(job.first_stage, job.stop_stage):
        if job.flags[_OUTSIDE]:
            return
        if stage == 0:
            _count_given(skip(slots, task * by.nodes), by, job, first, stop)
        elif stage == 1:
            _counts_to_slots(slots, by.starts, job.shares, by.nodes)
        elif stage == 2:
            _place_given(skip(slots, task * by.nodes), by, job, first, stop)
        elif stage == 6:
            _unpack(job, first, stop)
        elif not job.by_sensor:
            continue
        elif stage == 3:
            _count_updates(of_updates, job, first, stop)
        elif stage == 4:
            _counts_to_slots(slots, job.starts, job.shares, job.updates)
        else:
            _place_by_update(of_updates, job, first, stop)


@inlined
def _count_given(counts: Any, by: _Pass, job: Any, first: int, stop: int) -> None:
    for node in range(by.nodes):
        counts[node] = 0
    given = job.edges - job.loops
    for edge in range(first, min(stop, given)):
        key, other = by.keys[edge], by.others[edge]
        if (key < 0) | (key >= by.nodes) | (other < 0) | (other >= by.other_nodes):
            job.flags[_OUTSIDE] = 1
        else:
            counts[key] += 1
    for node in range(max(first - given, 0), stop - given):
        counts[node] += 1


@step
def _counts_to_slots(slots: Any, starts: Any, shares: int, nodes: int) -> None:
    slot = 0
    for node in range(nodes):
        starts[node] = slot
        for share in range(shares):
            count = slots[share * nodes + node]
            slots[share * nodes + node] = slot
            slot += count
    starts[nodes] = slot


@inlined
def _place_given(slots: Any, by: _Pass, job: Any, first: int, stop: int) -> None:
    given = job.edges - job.loops
    last = min(stop, given) - 1
    for edge in range(first, last + 1):
        _prefetch(by.rows, slots[by.keys[min(edge + _AHEAD, last)]])
        _put(by.rows, slots, by.keys[edge], by.others[edge], edge)
    for node in range(max(first - given, 0), stop - given):
        _put(by.rows, slots, node, node, given + node)


@step
def _put(rows: Any, slots: Any, key: int, other: int, place: int) -> None:
    slot = slots[key]
    slots[key] = slot + 1
    rows[slot] = other << _HALF | place


@inlined
def _count_updates(counts: Any, job: Any, first: int, stop: int) -> None:
    for node in range(job.updates):
        counts[node] = 0
    for edge in range(first, stop):
        counts[job.update[edge] >> _HALF] += 1


@inlined
def _place_by_update(slots: Any, job: Any, first: int, stop: int) -> None:
    for sensor in range(job.sensors):
        row = max(job.scratch[sensor], first), min(job.scratch[sensor + 1], stop)
        for edge in range(row[0], row[1]):
            _prefetch(job.place, slots[job.update[min(edge + _AHEAD, stop - 1)] >> _HALF])
            packed = job.update[edge]
            _put(job.place, slots, packed >> _HALF, sensor, packed & _LOW)


@inlined
def _unpack(job: Any, first: int, stop: int) -> None:
    """The rows that start from `first` to `stop`."""
    repeated = False
    for update in range(job.updates):
        if first <= job.starts[update] < stop:
            previous = -1
            for edge in range(job.starts[update], job.starts[update + 1]):
                sensor, place = job.place[edge] >> _HALF, job.place[edge] & _LOW
                job.sensor[edge], job.update[edge], job.place[edge] = sensor, update, place
                repeated, previous = repeated | (sensor == previous), sensor
    if repeated:
        job.flags[REPEATED] = 1
