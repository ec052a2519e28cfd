"""A comparison checked against its data, in a form that needs none of the user's files."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from graphattn.errors import InputError
from graphattn.vision.compare.comparison import Comparison
from graphattn.vision.data import Dataset, open_dataset
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.size import count_macs, count_parameters
from graphattn.vision.training.preparation.resolve import resolve
from graphattn.vision.training.preparation.task import ancestors, open_task, reopen_task
from graphattn.vision.training.settings.config import MACHINE_SETTINGS, Config
from graphattn.vision.training.settings.files import flatten
from graphattn.vision.training.storage.folder import model_checksum


@dataclass(frozen=True)
class Entry:
    """A variant with the resolved settings of its trainings, and its size."""

    name: str
    against: str | None
    settings: dict[str, Any]
    parameters: int
    macs: int | None


@dataclass(frozen=True)
class Plan:
    """`split` says what accuracy is measured on, such as `3,000 test images`.

    `data_checksum` covers the images' names and labels. `contents` has a checksum of their bytes,
    and of the model of any `teacher` and `finetune`; early comparisons lack it.
    """

    entries: tuple[Entry, ...]
    seeds: tuple[int, ...]
    data_checksum: int
    split: str
    contents: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def with_settings(self, changes: dict[str, Any]) -> Self:
        entries = (replace(entry, settings=entry.settings | changes) for entry in self.entries)
        return replace(self, entries=tuple(entries))

    def conflict(self, earlier: "Plan") -> str | None:
        """Why the runs of `earlier` cannot count for this plan, if they cannot."""
        if self.data_checksum != earlier.data_checksum:
            return "other images"
        for what in sorted(self.contents.keys() & earlier.contents.keys()):
            if self.contents[what] != earlier.contents[what]:
                return "other images" if what == "images" else f"another {what} model"
        known = {entry.name: entry for entry in earlier.entries}
        for entry in self.entries:
            before, now = (
                flatten(Config.from_dict(each.settings).to_dict())
                for each in (known.get(entry.name, entry), entry)
            )
            for key in sorted((before.keys() | now.keys()) - set(MACHINE_SETTINGS)):
                if before.get(key) != now.get(key):
                    value = f"{key} = {before.get(key)!r}"
                    return f"{value if len(value) < 60 else f'another {key}'} in {entry.name!r}"
        return None


def make_plan(comparison: Comparison) -> Plan:
    """Build every variant once, so that a mistake in the last is found before the first trains."""
    dataset = open_dataset(comparison.shared.data)
    task = open_task(comparison.shared, dataset)
    entries: list[Entry] = []
    models: dict[str, str] = {}
    for variant in comparison.variants:
        try:
            with torch.random.fork_rng(devices=[]):
                config, classifier = resolve(comparison.config(variant), task)
            macs = _try_out(classifier)
        except InputError as error:
            raise InputError(f"variant {variant.name!r}: {error}") from None
        twin = models.setdefault(repr(classifier.describe()["model"]), variant.name)
        if twin != variant.name:
            raise InputError(f"variants {twin!r} and {variant.name!r} are the same model; drop one")
        against = variant.against or (entries[0].name if entries else None)
        parameters = count_parameters(classifier.model)
        entries.append(Entry(variant.name, against, config.to_dict(), parameters, macs))
    split = f"{len(task.val):,} {task.split} images"
    checksum, contents = checksums(comparison.shared, dataset.in_bytes())
    return Plan(tuple(entries), comparison.seeds, checksum, split, contents)


def checksums(config: Config, dataset: Dataset) -> tuple[int, dict[str, int]]:
    """A plan's `data_checksum` and `contents`, for the files as they are now."""
    task = reopen_task(config, None, dataset)
    ids = (dataset.splits[name].ids[:, 0].tobytes() for name in sorted(dataset.splits))
    contents = {"images": zlib.crc32(b"".join(ids))}
    for role, run in ancestors(config).items():
        if (checksum := model_checksum(run)) is not None:  # finished runs no longer need it
            contents[role] = checksum
    return task.checksum, contents


def _try_out(classifier: ImageClassifier) -> int | None:
    """The multiply-adds, unless a user's builder needs real values to run."""
    try:
        return count_macs(classifier.model, classifier.image_shape)
    except (RuntimeError, NotImplementedError):
        return None
