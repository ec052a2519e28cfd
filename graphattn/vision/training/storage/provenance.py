"""Which images a run trained on and which it held out, in a form that outlives changes to them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphattn.errors import InputError, counted
from graphattn.vision.data import Dataset
from graphattn.vision.data.collection import Indices, Mask
from graphattn.vision.models.archive import read_archive, write_archive

COPIES = "with a copy in the val or test split"


@dataclass(frozen=True)
class Provenance:
    """A run's `split.safetensors`.

    Attributes:
        source: Where the data was.
        drawn: Whether validation was held out of the data's train split.
        splits: The `Images.ids` of each split.
        seen: The contents of all that shaped the weights, through `finetune` and a teacher too.
        teacher: The checksum of the teacher's model file.
    """

    source: str
    drawn: bool
    splits: dict[str, Indices]
    seen: Indices
    teacher: int | None = None

    def write(self, path: Path) -> None:
        header = {"source": self.source, "drawn": self.drawn, "teacher": self.teacher}
        arrays = self.splits | {"seen": self.seen}
        write_archive(path, "split", header, {key: torch.tensor(arrays[key]) for key in arrays})

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_archive(*read_archive(path, "split"))

    @classmethod
    def from_archive(cls, header: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        seen = arrays.pop("seen")
        return cls(header["source"], header["drawn"], arrays, seen, header["teacher"])

    def is_of(self, dataset: Dataset) -> bool:
        """Whether this is the run's data: it is where that was, or has most of its images."""
        present = np.concatenate([images.ids[:, 0] for images in dataset.splits.values()])
        found = np.isin(self.splits["train"][:, 0], present)
        return dataset.source == self.source or bool(found.mean() > 0.5)

    def places(self, ids: Indices) -> NDArray[np.str_]:
        """The split that each image of the run's data was in, or "" for a new one.

        An image is known by its content and name together, else by either: a renamed file keeps
        the one and an edited file the other. A copy that could be on both sides was trained on.
        """
        held = sorted(self.splits.keys() - {"train"}, reverse=True)
        tests = [(s, np.isin(_joined(ids), _joined(self.splits[s]))) for s in (*held, "train")]
        for column in (0, 1):
            tests += [
                (s, np.isin(ids[:, column], self.splits[s][:, column])) for s in ("train", *held)
            ]
        return np.select([found for _, found in tests], [split for split, _ in tests], "")

    def trained_on(self, dataset: Dataset, split: str) -> Mask:
        """Which images of a split shaped the weights. Names count in the run's own data only."""
        ids = dataset.splits[split].ids
        seen = np.isin(dataset.splits[split].contents, self.seen).any(1)
        return np.asarray(seen | (self.places(ids) == "train") if self.is_of(dataset) else seen)

    def divide(self, dataset: Dataset) -> Dataset:
        """The run's data, with the images held out that were then. New ones stay in `train`."""
        if "train" in dataset.splits:
            contents = dataset.splits["train"].ids[:, 0]
            own = [self.splits[s][:, 0] for s in {*self.splits} & {*dataset.splits} - {"train"}]
            copies = np.isin(contents, np.concatenate([contents[:0], *own]))
            copies &= ~np.isin(contents, self.splits["train"][:, 0])  # early runs kept them
            dataset = dataset.without("train", copies & ~copies.all(), COPIES)
        if not self.drawn or "val" in dataset.splits or "train" not in dataset.splits:
            return dataset
        held = self.places(dataset.splits["train"].ids) == "val"
        if not held.any():
            raise InputError(
                f"{dataset.source} has none of the images that the run held out for validation; "
                "restore them, or give other --data"
            )
        then = len(self.splits["val"])
        now = "" if held.sum() == then else f"; {held.sum():,} are there now"
        return dataset.holding_out(held, f"The run held out {counted(then, 'image')}{now}.")

    def without_leaks(self, dataset: Dataset, split: str, owner: str) -> Dataset:
        """`dataset` without the images that came into `split` after `owner` trained on them."""
        images = dataset.splits[split]
        leaked = self.trained_on(dataset, split) & np.isin(self.places(images.ids), ("train", ""))
        leaked &= ~leaked.all()  # callers warn of any that remain
        return dataset.without(split, leaked, f"that {owner} trained on")

    def changes(self, dataset: Dataset) -> list[str]:
        """Notes on how the run's data differs from what it was."""
        ids = np.concatenate([images.ids for images in dataset.splits.values()])
        before = np.concatenate(list(self.splits.values()))
        other = ~np.isin(ids[:, 0], np.concatenate([before[:, 0], self.seen]))
        edited = other & np.isin(ids[:, 1], before[:, 1])
        gone = ~np.isin(before[:, 0], ids[:, 0]) & ~np.isin(before[:, 1], ids[:, 1])
        counts = {"added": (other & ~edited).sum(), "edited": edited.sum(), "removed": gone.sum()}
        parts = [f"{counted(int(n), 'image')} {what}" for what, n in counts.items() if n]
        return [f"The data has changed since the run began: {', '.join(parts)}."] if parts else []


def _joined(ids: Indices) -> Indices:
    return 3 * ids[:, 0] + ids[:, 1]
