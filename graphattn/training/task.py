"""The images that a training learns from and is judged on."""

import zlib
from dataclasses import dataclass, replace

from graphattn.data import Dataset, open_dataset
from graphattn.data.collection import Images
from graphattn.data.dataset import hold_out, listed
from graphattn.errors import InputError
from graphattn.training.config import Config

DEFAULT_VAL_FRACTION = 0.1


@dataclass(frozen=True)
class Task:
    """`val` is the data set's `split`: `validation` or `test`. Labels count in `classes`."""

    dataset: Dataset
    classes: tuple[str, ...]
    train: Images
    val: Images
    split: str

    def checksum(self) -> int:
        """Equal for the same images and labels, wherever their folder is."""
        return zlib.crc32(
            ascii((self.classes, self.train.checksum(), self.val.checksum())).encode()
        )


def with_validation(dataset: Dataset, config: Config) -> Dataset:
    """`dataset`, with a validation split held out if `config` asks or there is no other."""
    if config.val_fraction and "val" in dataset.splits:
        raise InputError(f"val_fraction contradicts {dataset.source}: it has a validation split")
    if "train" not in dataset.splits:
        raise InputError(f"{dataset.source} has no train split, only {listed([*dataset.splits])}")
    if len(dataset.splits) > 1 and not config.val_fraction:
        return dataset
    fraction = config.val_fraction or DEFAULT_VAL_FRACTION
    train, val = hold_out(dataset.splits["train"], fraction, config.seed)
    note = (
        f"Held out {len(val):,} of {len(train) + len(val):,} images for validation: "
        f"{fraction * 100:g}% of each class, drawn with seed {config.seed}."
    )
    splits = dataset.splits | {"train": train, "val": val}
    return replace(dataset, splits=splits, notes=(*dataset.notes, note))


def open_task(config: Config) -> Task:
    """Open `config.data` for training."""
    dataset = with_validation(open_dataset(config.data), config)
    classes = tuple(dataset.classes_in("train"))
    if len(classes) < 2:
        raise InputError(
            f"training needs two classes, but {dataset.source} has only {listed(classes)}"
        )
    judge = "val" if "val" in dataset.splits else "test"
    train, val = (dataset.relabelled(name, classes, "the train split") for name in ("train", judge))
    return Task(dataset, classes, train, val, "validation" if judge == "val" else "test")
