"""The images that a training learns from and is judged on."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from graphattn.errors import InputError
from graphattn.vision.data import Dataset, open_dataset
from graphattn.vision.data.collection import Images, Indices, Mask
from graphattn.vision.data.dataset import draw, draw_distinct, listed
from graphattn.vision.data.survey import Survey, survey
from graphattn.vision.models import baseline
from graphattn.vision.models.store import Origin
from graphattn.vision.training.settings.config import Config
from graphattn.vision.training.storage.folder import model_checksum, run_of
from graphattn.vision.training.storage.migration import seen_as_then
from graphattn.vision.training.storage.provenance import COPIES, Provenance

DEFAULT_VAL_FRACTION = 0.1


@dataclass(frozen=True)
class Task:
    """`val` is the data set's `split`: `validation` or `test`. Labels count in `classes`.

    `checksum` is equal for the same names and labels in the same order, wherever their folder is.
    """

    dataset: Dataset
    classes: tuple[str, ...]
    train: Images
    val: Images
    split: str
    provenance: Provenance
    checksum: int

    @cached_property
    def survey(self) -> Survey:
        return survey(self.train, self.val)

    def in_order(self, classes: tuple[str, ...]) -> Self:
        """The same task, with its classes in the order in which a model has them."""
        if classes == self.classes:
            return self
        numbers = np.array([*map(classes.index, self.classes)])
        train, val = (replace(each, labels=numbers[each.labels]) for each in (self.train, self.val))
        return replace(self, classes=classes, train=train, val=val)


def open_task(
    config: Config, dataset: Dataset | None = None, origins: Sequence[Origin] = ()
) -> Task:
    """The task of a new run, on `config.data` unless that is given as `dataset`.

    No image that it is scored on is trained on, by it or by the runs that it learns from: those
    that `config` names, and the `origins` of a module.
    """
    given = dataset or open_dataset(config.data)
    dataset, fraction = given.in_bytes(), _fraction(given, config)
    seen = np.zeros(0, np.int64)
    for run, scales, _, split in [*origins, *map(Origin.of, ancestors(config).values())]:
        then = given.in_bytes(scales)  # a run knows arrays by the bytes that it made of them
        earlier, notes = (Provenance.from_archive(*split), []) if split else recall(run, then)
        if earlier:
            earlier, doubts = seen_as_then(earlier, then, scales)
            notes += doubts
            known = [s.ids[earlier.trained_on(then, n), 0] for n, s in dataset.splits.items()]
            seen = np.unique(np.concatenate([seen, earlier.seen, *known]))
        dataset = dataset.noting(*notes)
    dataset = _kept_apart(dataset, seen)
    if fraction:
        images = dataset.splits["train"]
        spent = np.isin(images.ids[:, 0], seen)
        held = draw_distinct(images, fraction, config.seed, spent)
        how = f"{fraction * 100:g}% of each class, drawn with seed {config.seed}"
        if spent.any() and not (spent & held).any():
            how = f"up to {how} from those that no earlier run trained on"
        dataset = _held_out(dataset, held, how)
    return _task(dataset, config, bool(fraction), seen)


def _kept_apart(dataset: Dataset, seen: Indices) -> Dataset:
    """`val` and `test` without what earlier runs have `seen`; `train` without their copies."""
    train = dataset.splits["train"]
    copies = np.zeros(len(train), bool)
    for split in sorted(dataset.splits.keys() - {"train"}):
        spent = np.isin(dataset.splits[split].ids[:, 0], seen)
        dataset = dataset.without(split, spent & ~spent.all(), "that an earlier run trained on")
        copies |= np.isin(train.ids[:, 0], dataset.splits[split].ids[:, 0])
    if len(emptied := np.setdiff1d(train.labels, train.labels[~copies])):
        raise InputError(
            f"every training image of {listed([dataset.classes[n] for n in emptied])} has a copy "
            f"in the val or test split of {dataset.source}; give other images for those, or none"
        )
    return dataset.without("train", copies, COPIES)


def reopen_task(config: Config, past: Provenance | None, dataset: Dataset) -> Task:
    """The task of a run that has begun. One that recorded no split drew it from the seed alone."""
    fraction = _fraction(dataset, config)
    if past:
        dataset = past.divide(dataset.noting(*past.changes(dataset)))
        dataset = past.without_leaks(dataset, _judge(dataset), "an earlier run")
    elif fraction:
        held = draw(dataset.splits["train"].labels, fraction, config.seed)
        dataset = _held_out(dataset, held, f"drawn with seed {config.seed}")
    return _task(dataset, config, bool(fraction), past.seen if past else np.zeros(0, np.int64))


def ancestors(config: Config) -> dict[str, str]:
    """The runs that a training learns from, by the setting that names them."""
    runs = {"finetune": config.finetune, "teacher": config.distill and config.distill.teacher}
    return {role: run for role, run in runs.items() if run and not run.startswith(baseline.PREFIX)}


def recall(run: str | Path, dataset: Dataset) -> tuple[Provenance | None, list[str]]:
    """What `run` trained on as far as that can be known, and notes on any doubt."""
    unknown = f"{run} has no record of its training images; any in this data flatter the score."
    folder = run_of(run)
    if not folder:
        return None, [unknown]
    if folder.split.exists():
        return Provenance.read(folder.split), []
    config = folder.read_config()
    with suppress(InputError):  # then this is not data that the run could have trained on
        task = reopen_task(config, None, dataset)
        checksum = folder.data_checksum()
        if checksum == task.checksum:
            return task.provenance, []
        if dataset.source == config.data:
            doubt = "differs from" if checksum else "cannot be checked against"
            return task.provenance, [
                f"Warning: {dataset.source} {doubt} the data that {run} began with, and that run "
                "has no record of its images, so validation may include some that it trained on."
            ]
    return None, [unknown]


def warn_of_overlap(trained: Mask, what: str, owner: str) -> list[str]:
    """A warning if some of the images to be scored were `trained` on."""
    text = (
        f"Warning: {trained.sum():,} of the {len(trained):,} {what} are training images of "
        f"{owner}, or copies of them, which flatters the score."
    )
    return [text] if trained.any() else []


def _fraction(dataset: Dataset, config: Config) -> float:
    """The share to hold out: what `config` asks, or some if there is no other split."""
    if config.val_fraction and "val" in dataset.splits:
        raise InputError(f"val_fraction contradicts {dataset.source}: it has a validation split")
    if "train" not in dataset.splits:
        raise InputError(f"{dataset.source} has no train split, only {listed([*dataset.splits])}")
    return config.val_fraction or (DEFAULT_VAL_FRACTION if len(dataset.splits) == 1 else 0)


def _held_out(dataset: Dataset, held: Mask, how: str) -> Dataset:
    note = f"Held out {held.sum():,} of {len(held):,} images for validation: {how}."
    return dataset.holding_out(held, note)


def _judge(dataset: Dataset) -> str:
    return "val" if "val" in dataset.splits else "test"


def _task(dataset: Dataset, config: Config, drawn: bool, seen: Indices) -> Task:
    classes = tuple(dataset.classes_in("train"))
    if len(classes) < 2:
        raise InputError(
            f"training needs two classes, but {dataset.source} has only {listed(classes)}"
        )
    judge = _judge(dataset)
    split = "validation" if judge == "val" else "test"
    train, val = (dataset.relabelled(name, classes, "the train split") for name in ("train", judge))
    splits = {name: images.ids for name, images in dataset.splits.items()}
    owner = "a run that this one learns from" if len(seen) else "the run"
    seen = np.union1d(seen, dataset.splits["train"].contents)
    teacher = model_checksum(ancestors(config).get("teacher"))
    provenance = Provenance(dataset.source, drawn, splits, seen, teacher)
    warnings = warn_of_overlap(np.isin(splits[judge][:, 0], seen), f"{split} images", owner)
    checksum = zlib.crc32(ascii((classes, train.checksum(), val.checksum())).encode())
    return Task(dataset.noting(*warnings), classes, train, val, split, provenance, checksum)
