"""Running contestants against each other: check that they agree, then time them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from graphattn.core.backends.choices import record_paths
from graphattn.errors import by
from graphattn.patterns.limits import check_grid, check_limit
from graphattn.support.timing import Timing, Work, interleaved, kept_for_backward, peak_memory

OURS = "graphattn"

_MOST_NUMBERS = 2**30


@dataclass(frozen=True)
class Setup:
    """The sizes of a contest. Those left at None are the target's own."""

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
    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    """What the backward pass differentiates."""
    same_result: bool = True
    """False for a contestant that computes something else and is there for scale."""
    train: Work | None = None
    """What to time as the backward column, if more than forward and backward."""
    compiled: bool = False


Check = Callable[[Contestant], Sequence[Tensor]]


@dataclass(frozen=True)
class Contest:
    title: str
    contestants: Sequence[Contestant]
    """Ours comes first; the others are checked against it."""
    tolerance: float = 1e-4
    """Of the error's norm, as a share of the result's, in float32."""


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


def run(contest: Contest, setup: Setup, rounds: int, seconds: float) -> list[Row]:
    """A row for each contestant. One that cannot run, or disagrees, gets a note and no time."""
    tolerance = contest.tolerance if setup.dtype == torch.float32 else 0.1
    rows = {c.name: Row(c.name, c.same_result) for c in contest.contestants}
    ours = contest.contestants[0]
    d_out = torch.randn_like(_forward(ours)[0])
    forwards: dict[str, Work] = {}
    backwards: dict[str, Work] = {}
    for check, works in ((_forward, forwards), (functools.partial(_backward, d_out), backwards)):
        expected = _seeded(check, ours, rows[ours.name])
        for contestant in contest.contestants:
            if (row := rows[contestant.name]).notes:
                continue
            if note := _trouble(check, contestant, row, expected, tolerance):
                row.notes.append(note if works is forwards else f"backward {note}")
            else:
                own = contestant.train if works is backwards else None
                works[contestant.name] = own or functools.partial(check, contestant)
    for name, timing in interleaved(forwards, setup.device, rounds, seconds / 2).items():
        rows[name].forward = timing
    for name, timing in interleaved(backwards, setup.device, rounds, seconds / 2).items():
        rows[name].backward = timing
    for contestant in (c for c in contest.contestants if c.name in backwards):
        rows[contestant.name].peak_bytes = peak_memory(backwards[contestant.name], setup.device)
        if not contestant.compiled:
            rows[contestant.name].kept_bytes = kept_for_backward(contestant.forward)
    return list(rows.values())


def _forward(contestant: Contestant) -> Sequence[Tensor]:
    with torch.no_grad():
        return [contestant.forward()]


def _backward(d_out: Tensor, contestant: Contestant) -> Sequence[Tensor]:
    out = contestant.forward()
    return torch.autograd.grad(out, contestant.leaves, d_out.to(out.dtype))


def _seeded(check: Check, contestant: Contestant, row: Row) -> Sequence[Tensor]:
    """The contestant's results, with the dropout that all our back ends draw from one seed."""
    torch.manual_seed(0)
    with record_paths() as taken:
        results = check(contestant)
    row.paths = list(dict.fromkeys(map(str, taken)))
    return results


def _trouble(
    check: Check,
    contestant: Contestant,
    row: Row,
    expected: Iterable[Tensor],
    tolerance: float,
) -> str | None:
    try:
        results = _seeded(check, contestant, row)
    except Exception as error:  # a peer may fail in any way; the contest goes on without it
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        return f"cannot run: {reason[:160]}"
    if not contestant.same_result:
        return None
    for result, target in zip(results, expected, strict=True):
        error_norm = float((result.float() - target.float()).norm())
        if not error_norm <= tolerance * float(target.float().norm()) + 1e-5:
            row.differs = True
            return (
                f"differs from graphattn by {error_norm / float(target.float().norm() + 1e-30):.1e}"
            )
    return None
