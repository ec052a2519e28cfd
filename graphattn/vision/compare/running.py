"""Starting and resuming a comparison."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from graphattn.errors import InputError, check_count
from graphattn.vision.compare.comparison import Comparison, check_seeds
from graphattn.vision.compare.costs import Costs, measure_costs
from graphattn.vision.compare.folder import ComparisonFolder, folder_for, write_json
from graphattn.vision.compare.plan import Plan, checksums, make_plan
from graphattn.vision.compare.report import write_reports
from graphattn.vision.compare.summary import Summary, summarise
from graphattn.vision.compare.trials import train_all
from graphattn.vision.data import open_dataset
from graphattn.vision.models.store import Origin
from graphattn.vision.training import Config, Reporter, Stopped
from graphattn.vision.training.settings.config import MACHINE_SETTINGS


def compare(
    comparison: Comparison,
    output: str | Path | None = None,
    *,
    jobs: int = 1,
    measure: bool | None = None,
    reporter: Reporter | None = None,
) -> Summary:
    """Train every variant with every seed, and write the results. Finished runs are kept.

    `output` may hold an earlier comparison, to which this one adds variants and seeds.
    """
    _check_jobs(jobs)
    plan = make_plan(comparison)
    folder = folder_for(plan) if output is None else ComparisonFolder(output)
    return _run(plan, folder, jobs, measure, reporter or Reporter())


def resume(
    folder: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    jobs: int = 1,
    measure: bool | None = None,
    reporter: Reporter | None = None,
) -> Summary:
    """Continue a comparison, with `changes` to the machine's settings or the `seeds` to report."""
    _check_jobs(jobs)
    place, machine = ComparisonFolder(folder), dict(changes or {})
    plan = place.read_plan()
    seeds = check_seeds(machine.pop("seeds")) if "seeds" in machine else plan.seeds
    for name in machine.keys() - set(MACHINE_SETTINGS):
        raise InputError(f"{name} cannot change in a resume; start a new comparison")
    config = Config.from_dict(plan.entries[0].settings | machine)
    first = Origin.of(place.trial(plan.entries[0], plan.seeds[0]).path)
    dataset = open_dataset(config.data, first.classes)
    checksum, contents = checksums(config, dataset.in_bytes(first.scales))
    now = replace(plan, seeds=seeds, data_checksum=checksum, contents=contents)
    if (reason := now.conflict(plan)) == "other images":
        raise InputError(
            f"{config.data} is not the data that this comparison began with; give that as --data"
        )
    if reason:
        raise InputError(f"this comparison began with {reason}; restore it, or start a new one")
    plan = now.with_settings(machine | {"data": dataset.source})
    return _run(plan, place, jobs, measure, reporter or Reporter())


def _check_jobs(jobs: int) -> None:
    if check_count("jobs", jobs) > (cores := max(os.cpu_count() or 1, 2)):
        raise InputError(f"jobs can be at most {cores} on this machine, got {jobs}")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("a comparison does not run under torchrun; use --jobs")


def _run(
    plan: Plan, folder: ComparisonFolder, jobs: int, measure: bool | None, reporter: Reporter
) -> Summary:
    # Seed by seed, so that a comparison cut short can be reported with fewer seeds.
    trials = [folder.trial(entry, seed) for seed in plan.seeds for entry in plan.entries]
    with ExitStack() as held:
        folder.lock(held)
        folder.adopt(plan)
        reporter.note(f"Comparing {len(plan.entries)} variants in {folder.path}")
        try:
            train_all(trials, jobs, reporter)
        except Stopped as stop:
            stop.folder = folder.path
            raise
        trained = {t.entry.name: t for t in reversed(trials) if t.top1() is not None}
        costs = Costs.read(folder.costs)
        if measure is None:
            measure = not trained.keys() <= costs.by_name.keys()
        if measure and trained:
            reporter.note("Measuring speed and memory.")
            costs = measure_costs(list(trained.values()))
            write_json(folder.costs, asdict(costs))
        summary = summarise(plan, folder, costs)
        write_reports(summary)
    return summary
