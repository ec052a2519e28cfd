"""The results of a comparison as numbers."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from graphattn.compare.costs import Cost, Costs
from graphattn.compare.folder import ComparisonFolder
from graphattn.compare.plan import Plan
from graphattn.errors import counted

TIE = "within spread"


@dataclass(frozen=True)
class Row:
    """One variant's results.

    Attributes:
        top1: The last epoch's accuracy in percent for each seed; None where it diverged.
        macs: Multiply-adds for one image, attention included.
        cost: Speed and memory, if they were measured.
        difference: `mean` less that of the variant named by `against`.
        verdict: `better`, `worse`, `within spread`, `baseline`, or why none can be given.
    """

    name: str
    top1: tuple[float | None, ...]
    parameters: int
    macs: int | None
    cost: Cost | None
    against: str | None
    difference: float | None = None
    verdict: str = "baseline"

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
    judged = tuple(judge(row, rows.get(row.against or "")) for row in rows.values())

    settings = plan.entries[0].settings
    title = (
        f"{settings['model']['name']} on {Path(settings['data']).name}: "
        f"{counted(settings['epochs'], 'epoch')}, {counted(len(plan.seeds), 'seed')}"
    )
    notes = [f"Top-1 is the last epoch's, on {plan.split}."]
    if len(plan.seeds) > 1:
        notes.append(
            "± is the standard deviation over the seeds. A difference no larger than the two "
            "variants' deviations added is within the seeds' spread: a tie."
        )
    else:
        notes.append("One seed has no spread, so any difference may be chance: use --seeds 3.")
    if costs.by_name:
        notes.append(
            f"Speed and peak memory: {costs.method}; training is the forward and backward pass."
        )
    return Summary(folder.path, title, plan.seeds, judged, tuple(notes))


def judge(row: Row, other: Row | None) -> Row:
    """`row` with its difference from `other`, and what can be said of it."""
    if lost := row.top1.count(None):  # the mean of the seeds that survived would flatter it
        return replace(row, verdict=f"diverged with {lost} of {counted(len(row.top1), 'seed')}")
    if other is None:
        return row
    if row.mean is None or other.mean is None or None in other.top1:
        return replace(row, verdict="baseline diverged")
    difference = row.mean - other.mean
    if row.spread is None or other.spread is None:
        verdict = "spread unknown"
    elif abs(difference) <= row.spread + other.spread + 1e-9:
        verdict = TIE
    else:
        verdict = "better" if difference > 0 else "worse"
    return replace(row, difference=difference, verdict=verdict)
