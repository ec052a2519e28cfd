"""Running contestants against each other: check that they agree, then time them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.choices import record_paths
from graphattn.errors import InputError, by
from graphattn.patterns.limits import check_grid, check_limit
from graphattn.support.timing import (
    Timing,
    Work,
    interleaved,
    kept_for_backward,
    peak_memory,
    seconds_of,
)

OURS = "graphattn"

_MOST_NUMBERS = 2**30

Passes = Mapping[str, Callable[[], Sequence[Tensor]]]


@dataclass(frozen=True)
class Setup:
    """The command's options. Those left at None are the target's own."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    batch: int | None = None
    grid: tuple[int, ...] | None = None
    heads: int | None = None
    head_dim: int | None = None
    bias: bool = True
    backend: str = "auto"
    op: str | None = None
    dropout: float = 0.0
    mask: bool = False
    within: str | None = None
    tokens: tuple[int, ...] = ()
    train: bool = False
    edges: tuple[Path, ...] = ()

    def takes(self, target: str, *options: str) -> None:
        """Refuse any option that was given and is not among `options`, or one that all take."""
        for option in fields(self):
            usable = option.name in ("device", "dtype", "backend", *options)
            if not usable and getattr(self, option.name) != option.default:
                flag = "no-bias" if option.name == "bias" else option.name.replace("_", "-")
                raise InputError(f"--{flag} does not apply to {target}; leave it out")

    @property
    def changes_layer(self) -> bool:
        return self.op is not None or self.dropout > 0 or self.mask

    def grid_or(self, default: tuple[int, ...]) -> tuple[int, ...]:
        """The grid to use. A single size stands for every axis of `default`."""
        sizes = self.grid or default
        return check_grid(sizes * len(default) if len(sizes) == 1 else sizes)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        check_limit("the number of values in a benchmark's tensor", math.prod(shape), _MOST_NUMBERS)
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype, requires_grad=True)

    def padding(self, batch: int, nodes: int) -> Tensor | None:
        """The mask, if there is one. Each sample ends in more padding, the last in a quarter."""
        if not self.mask:
            return None
        lengths = nodes - torch.arange(1, batch + 1) * nodes // (4 * batch)
        return (torch.arange(nodes) < lengths[:, None]).to(self.device)

    def extras(self) -> str:
        return f", dropout {self.dropout:g}" * (self.dropout > 0) + ", with padding" * self.mask


def describe(what: str, grid: tuple[int, ...], batch: int, heads: int, head_dim: int) -> str:
    size = by(grid) if len(grid) > 1 else f"{grid[0]:,} nodes"
    return f"{what}, {size}, batch {batch}, {heads} heads of {head_dim}"


@dataclass(frozen=True)
class Contestant:
    name: str
    forward: Callable[[], Any]
    """It returns a tensor, unless there is neither a backward pass nor a result to compare."""
    leaves: Sequence[Tensor] | None = None
    """What the backward pass differentiates. With None, only the forward pass is timed."""
    same_result: bool = True
    """False for a contestant that computes something else and is there for scale."""
    train: Work | None = None
    """What to time as the backward column, if more than forward and backward."""
    compiled: bool = False
    remark: Callable[[], str] | None = None
    """A note, asked for after the timing."""


@dataclass(frozen=True)
class Contest:
    title: str
    contestants: Sequence[Contestant]
    """Ours comes first; the others are checked against it."""
    tolerance: float = 1e-4
    """Of the error's norm, as a share of the result's, in float32."""
    rounds: int = 5
    """The fewest that are timed, after the round that checks the results. With 0, that one is."""
    memory: bool = True
    """Whether to measure it, which takes two more passes."""
    half_tolerance: float = 0.1
    """`tolerance` in half precision."""


Table = Mapping[str, Callable[[], Contest]]
"""Contests by name. Each is made when its turn comes, so that one at a time is in memory."""


@dataclass
class Row:
    name: str
    same_result: bool
    forward: Timing | None = None
    backward: Timing | None = None
    """Forward and backward together."""
    peak_bytes: int | None = None
    kept_bytes: int | None = None
    paths: list[str] = field(default_factory=list)
    """Those of graphattn's paths that it took."""
    differs: bool = False
    notes: list[str] = field(default_factory=list)


def run(contest: Contest, setup: Setup, seconds: float = 0.0) -> list[Row]:
    """A row for each contestant. A peer that cannot run, or disagrees, gets a note and no time."""
    tolerance = contest.tolerance if setup.dtype == torch.float32 else contest.half_tolerance
    rows = {c.name: Row(c.name, c.same_result) for c in contest.contestants}
    timed = functools.partial(
        interleaved, device=setup.device, rounds=contest.rounds, seconds=seconds / 2, warm_up=False
    )

    forwards: Passes = {c.name: functools.partial(_forward, c) for c in contest.contestants}
    forwards, (out,), first_forward = _agreeing(forwards, rows, tolerance, setup.device)
    learners = {
        c.name: c for c in contest.contestants if c.name in forwards and c.leaves is not None
    }
    backwards: Passes = {}
    first_backward: dict[str, Timing] = {}
    if contest.contestants[0].leaves is not None:
        d_out = torch.randn_like(out)
        backwards = {name: functools.partial(_backward, c, d_out) for name, c in learners.items()}
        backwards, _, first_backward = _agreeing(
            backwards, rows, tolerance, setup.device, "backward "
        )

    # All checks come first: until the allocator has seen large tensors, it makes peers look slow.
    for name, timing in (timed(forwards) if contest.rounds else first_forward).items():
        rows[name].forward = timing
    steps = {name: learners[name].train or work for name, work in backwards.items()}
    warm_up = any(c.train for c in learners.values())
    timings = timed(steps, warm_up=warm_up) if contest.rounds else first_backward
    for name, timing in timings.items():
        rows[name].backward = timing
        if contest.memory:
            rows[name].peak_bytes = peak_memory(steps[name], setup.device)
        if contest.memory and not learners[name].compiled:
            rows[name].kept_bytes = kept_for_backward(learners[name].forward)
    for contestant in contest.contestants:
        if contestant.remark is not None:
            rows[contestant.name].notes.append(contestant.remark())
    return list(rows.values())


@torch.no_grad()
def _forward(contestant: Contestant) -> Sequence[Tensor]:
    return [contestant.forward()]


def _backward(contestant: Contestant, d_out: Tensor) -> Sequence[Tensor]:
    out = contestant.forward()
    return torch.autograd.grad(out, contestant.leaves or (), d_out.to(out.dtype))


def _agreeing(
    passes: Passes,
    rows: Mapping[str, Row],
    tolerance: float,
    device: torch.device,
    prefix: str = "",
) -> tuple[Passes, Sequence[Tensor], dict[str, Timing]]:
    """Run each pass once. Returns those that agree with the first, its results, and their times."""
    ours, *peers = passes
    times = {}
    expected, times[ours] = _seeded(passes[ours], rows[ours], device)
    kept = {ours: passes[ours]}
    for name in peers:
        row = rows[name]
        try:
            results, times[name] = _seeded(passes[name], row, device)
        except Exception as error:  # a peer may fail in any way; the contest goes on without it
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            row.notes.append(f"{prefix}cannot run: {reason[:160]}")
            continue
        if row.same_result and (share := _difference(results, expected, tolerance)):
            row.differs = True
            row.notes.append(f"{prefix}differs from graphattn by {share:.1e}")
        else:
            kept[name] = passes[name]
    return kept, expected, {name: times[name] for name in kept}


def _seeded(
    work: Callable[[], Sequence[Tensor]], row: Row, device: torch.device
) -> tuple[Sequence[Tensor], Timing]:
    """The results, with the dropout that all our back ends draw from one seed."""
    torch.manual_seed(0)
    results: list[Tensor] = []
    with record_paths() as taken:
        seconds = seconds_of(lambda: results.extend(work()), device)
    row.paths = list(dict.fromkeys(map(str, taken)))
    return results, Timing([seconds])


def _difference(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """The first error beyond `tolerance`, as a share of its result's norm; 0 if there is none."""
    for result, target in zip(results, expected, strict=True):
        error = float((result.float() - target.float()).norm())
        size = float(target.float().norm())
        if not error <= tolerance * size + 1e-5:
            return error / (size + 1e-30)
    return 0.0
