"""The kernels of Top-k within a pattern: from the scores of its edges to their weights.

An edge's *mark* is `candidates·softmax(scores)` if its update node picks it, and otherwise 0. Its
weight is the larger of two edges' marks, which is how the graph is made symmetric.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from graphattn.core.backends.numba.edge_steps import (
    Features,
    Heard,
    Sieve,
    fill,
    listen,
    lists_of,
    normalise,
    normalise_backward,
    read,
    rows_from,
    rows_of,
    write,
)
from graphattn.core.backends.numba.job import IntsAt, Scratch, matrix_of
from graphattn.core.backends.numba.simd import (
    WIDTH,
    Floats,
    inlined,
    load,
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.core.forms.within import FAINTEST


class Job(NamedTuple):
    tasks: int
    planes: int
    heads: int
    updates: int
    edges: int
    starts: IntsAt
    sensors: IntsAt
    sources: IntsAt
    """`(2, edges)`: the edges whose marks each edge's weight comes from; `edges` is none."""
    picks: IntsAt
    """How many a node picks, for each number of candidates."""
    leaders: int
    self_loops: int
    binary: int
    real_updates: Features
    real_sensors: Features
    scores: Features
    marks: Features
    """With a spare place at the end. They start as zeros."""
    weights: Features
    """In the backward pass, their gradient."""
    d_scores: Features
    numbers: Scratch
    lists: Scratch
    d_marks: Scratch


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    numbers = matrix_of(job.numbers, task)
    scores, alpha, own_marks = numbers[0], numbers[1], numbers[2]
    room = lists_of(job.lists, task, 1)
    for item in range(job.planes * task // job.tasks, job.planes * (task + 1) // job.tasks):
        sample, head = item // job.heads, item % job.heads
        marks = rows_of(job.marks, sample, head)
        weights: Floats = rows_of(job.weights, sample, head).start
        all_scores, sieve = rows_of(job.scores, sample, head), _sieve(job, sample)
        for node in range(job.updates):
            heard = listen(room, job.starts, job.sensors, node, sieve)
            read(scores, all_scores, heard)
            if job.binary:
                fill(own_marks, heard.numbers, 1.0)
            else:
                normalise(alpha, scores, heard.numbers, room.heads)
                for i in range(0, heard.numbers, WIDTH):
                    store(own_marks, i, load(alpha, i) * heard.numbers + FAINTEST)
            if node >= job.leaders:
                _keep_picks(own_marks, scores, heard, job, node if job.self_loops else -1)
            write(marks, own_marks, heard)
        for edge in range(job.edges):
            first, second = job.sources[edge], job.sources[job.edges + edge]
            weights[edge] = np.maximum(marks.start[first], marks.start[second])


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    numbers, d_marks = matrix_of(job.numbers, task), matrix_of(job.d_marks, task)[0]
    scores, alpha, d_alpha = numbers[0], numbers[1], numbers[2]
    room = lists_of(job.lists, task, 1)
    for item in range(job.planes * task // job.tasks, job.planes * (task + 1) // job.tasks):
        sample, head = item // job.heads, item % job.heads
        marks = rows_of(job.marks, sample, head).start
        _larger_backward(
            d_marks, rows_of(job.weights, sample, head).start, marks, job.sources, job.edges
        )
        all_scores, sieve = rows_of(job.scores, sample, head), _sieve(job, sample)
        d_scores = rows_of(job.d_scores, sample, head)
        for node in range(job.updates):
            heard = listen(room, job.starts, job.sensors, node, sieve)
            read(scores, all_scores, heard)
            normalise(alpha, scores, heard.numbers, room.heads)
            fill(d_alpha, heard.numbers, 0.0)
            for i in range(heard.numbers):
                edge = heard.first + heard.edges.nodes[i]
                d_alpha[i] = d_marks[edge] * np.float32(heard.numbers * (marks[edge] != 0))
            normalise_backward(d_alpha, alpha, heard.numbers, room.heads)
            write(d_scores, d_alpha, heard)


@inlined
def _sieve(job: Job, sample: int) -> Sieve:
    real = rows_of(job.real_updates, sample, 0), rows_of(job.real_sensors, sample, 0)
    return Sieve(real[0], real[1], rows_from(job.scores.start, 0, 0, 0), np.int64(1))  # type: ignore[arg-type]


@inlined
def _keep_picks(marks: Floats, scores: Floats, heard: Heard, job: Any, itself: int) -> None:
    """Zero the marks but those of the global tokens, of `itself` and of the best scores."""
    first = 0
    while first < heard.numbers and heard.sensors.nodes[first] < job.leaders:
        first += 1
    threshold, ties = _cut(scores, first, heard.numbers, job.picks[heard.numbers - first])
    for i in range(first, heard.numbers):
        tied = scores[i] == threshold
        picked = (scores[i] > threshold) | (tied & (ties > 0)) | (heard.sensors.nodes[i] == itself)
        marks[i] *= np.float32(picked)
        ties -= tied


@step
def _cut(scores: Floats, first: int, stop: int, picks: int) -> tuple[np.float32, int]:
    """The least of the `picks` best scores, and how many of those are equal to it.

    At least `picks` scores reach `low` and `above`, which is fewer, reach `high`.
    """
    store(scores, stop, splat(-math.inf))
    low, high, above = np.float32(-math.inf), np.float32(math.inf), 0
    for i in range(first, stop):
        level = scores[i]
        if (low < level) & (level < high):
            counts = splat(0)
            for j in range(first, stop, WIDTH):
                counts += where(load(scores, j) >= level, 1, 0)
            reach = int(total(counts))
            if reach == picks:
                return level, picks
            low, high, above = (level, high, above) if reach > picks else (low, level, reach)
    return low, picks - above


@step
def _larger_backward(
    d_marks: Floats, d_weights: Floats, marks: Floats, sources: Any, edges: int
) -> None:
    """Two equal marks share the gradient."""
    fill(d_marks, edges + 1, 0.0)
    for edge in range(edges):
        first, second = sources[edge], sources[edges + edge]
        share = np.float32(0.5) * np.float32(
            (marks[first] > marks[second]) + (marks[first] >= marks[second])
        )
        d_marks[first] += share * d_weights[edge]
        d_marks[second] += d_weights[edge] - share * d_weights[edge]
