"""The results of a comparison as numbers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from graphattn.errors import counted
from graphattn.vision.compare.costs import Cost, Costs
from graphattn.vision.compare.folder import ComparisonFolder
from graphattn.vision.compare.plan import Plan

UNDECIDED = "undecided"
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Row:
    """One variant's results.

    Attributes:
        top1: The last epoch's accuracy in percent for each seed; None where it diverged.
        macs: Multiply-adds for one image, attention included.
        cost: Speed and memory, if they were measured.
        difference: `mean` less that of the variant named by `against`.
        verdict: `better`, `worse`, `undecided`, `baseline`, or why none can be given.
        margin: The true difference lies within this of `difference`; see `CONFIDENCE`.
    """

    name: str
    top1: tuple[float | None, ...]
    parameters: int
    macs: int | None
    cost: Cost | None
    against: str | None
    difference: float | None = None
    verdict: str = "baseline"
    margin: float | None = None

    @property
    def finished(self) -> list[float]:
        """`top1` without the seeds that diverged."""
        return [value for value in self.top1 if value is not None]

    @property
    def mean(self) -> float | None:
        """The mean of `finished`."""
        return statistics.fmean(self.finished) if self.finished else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of `finished`."""
        return statistics.stdev(self.finished) if len(self.finished) > 1 else None


@dataclass(frozen=True)
class Summary:
    """A finished comparison. `notes` say what the figures mean and how they were taken."""

    folder: Path
    title: str
    seeds: tuple[int, ...]
    rows: tuple[Row, ...]
    notes: tuple[str, ...]


def summarise(plan: Plan, folder: ComparisonFolder, costs: Costs) -> Summary:
    rows = {}
    for entry in plan.entries:
        top1 = tuple(folder.trial(entry, seed).top1() for seed in plan.seeds)
        cost = costs.by_name.get(entry.name)
        rows[entry.name] = Row(entry.name, top1, entry.parameters, entry.macs, cost, entry.against)
    judged = judge(list(rows.values()))

    settings = plan.entries[0].settings
    title = (
        f"{settings['model']['name']} on {Path(settings['data']).name}: "
        f"{counted(settings['epochs'], 'epoch')}, {counted(len(plan.seeds), 'seed')}"
    )
    notes = [f"Top-1 is the last epoch's, on {plan.split}."]
    if len(plan.seeds) > 1:
        notes.append(
            f"± is the standard deviation over the seeds. With {CONFIDENCE:.0%} confidence all "
            "intervals hold their true differences. One that spans zero is undecided."
        )
    else:
        notes.append("One seed has no spread, so any difference may be chance: use --seeds 3.")
    if costs.by_name:
        notes.append(
            f"Speed and peak memory: {costs.method}; training is the forward and backward pass."
        )
    return Summary(folder.path, title, plan.seeds, judged, tuple(notes))


def judge(rows: Sequence[Row]) -> tuple[Row, ...]:
    """The rows with their differences, and what can be said of those."""
    by_name = {row.name: row for row in rows}
    whole = {row.name: row.finished for row in rows if None not in row.top1}
    pairs = {frozenset((r.name, r.against)) for r in rows if {r.name, r.against} <= whole.keys()}
    margin = _margin(list(whole.values()), len(pairs))
    return tuple(_judged(row, by_name.get(row.against or ""), margin) for row in rows)


def _margin(top1: Sequence[Sequence[float]], differences: int) -> float | None:
    """Half the width of intervals that all hold at once, by Student's t and Bonferroni's bound.

    The noise is what is left of `top1` without each variant's mean and each seed's.
    """
    if not differences or (seeds := len(top1[0])) < 2:
        return None
    noise = np.array(top1)
    noise -= noise.mean(0)
    noise -= noise.mean(1, keepdims=True)
    freedom = (len(top1) - 1) * (seeds - 1)
    error = np.sqrt(2 * np.square(noise).sum() / freedom / seeds)
    return float(error * stdtrit(freedom, 1 - (1 - CONFIDENCE) / (2 * differences)))


def _judged(row: Row, other: Row | None, margin: float | None) -> Row:
    if lost := row.top1.count(None):  # the mean of the seeds that survived would flatter it
        return replace(row, verdict=f"diverged with {lost} of {counted(len(row.top1), 'seed')}")
    if other is None:
        return row
    if row.mean is None or other.mean is None or None in other.top1:
        return replace(row, verdict="baseline diverged")
    difference = row.mean - other.mean
    if margin is None:
        verdict = "spread unknown"
    elif abs(difference) <= margin + 1e-9:
        verdict = UNDECIDED
    else:
        verdict = "better" if difference > 0 else "worse"
    return replace(row, difference=difference, verdict=verdict, margin=margin)
