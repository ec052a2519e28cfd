"""Batches. Each is a function of its rows and its seed alone, whichever worker makes it."""

import math
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from graphattn.data.augment import Augmenter
from graphattn.data.collection import ArrayImages, Images, Indices
from graphattn.images.preprocessing import Preprocessing
from graphattn.images.reading import UnreadableImage

# A collection this small is decoded once and kept, at the model's size.
KEPT_IMAGES = 5000
KEPT_BYTES = 64 * 2**20


class Job(NamedTuple):
    """The rows of one batch, and the seed of its augmentation."""

    rows: Indices
    seed: int = 0


class Batch(NamedTuple):
    """The readable images of a job, and a message for each of the others."""

    inputs: Tensor
    targets: Tensor
    skipped: list[str]


class Batches(Dataset[Batch]):
    """Turns a `Job` into a `Batch`."""

    def __init__(
        self, images: Images, preprocessing: Preprocessing, augmenter: Augmenter | None = None
    ) -> None:
        self.images, self.preprocessing, self.augmenter = images, preprocessing, augmenter
        self.shape = (*preprocessing.size, preprocessing.channels)
        self.per_image = augmenter if augmenter and augmenter.settings.per_image else None
        self.ready = (
            isinstance(images, ArrayImages)
            and images.items.shape[1:] == self.shape
            and preprocessing.crop == 1
            and not self.per_image
        )
        small = len(images) <= min(KEPT_IMAGES, KEPT_BYTES // math.prod(self.shape))
        self.kept: dict[int, NDArray[Any]] | None = {} if small and not self.per_image else None

    def __getitem__(self, job: Job) -> Batch:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.seed)
            pixels, rows, skipped = self._read(job.rows)
            labels = torch.from_numpy(self.images.labels[rows])
            if self.augmenter and len(rows):
                return Batch(*self.augmenter.batch(torch.from_numpy(pixels), labels), skipped)
            return Batch(self.preprocessing.normalize(torch.from_numpy(pixels)), labels, skipped)

    def _read(self, rows: Indices) -> tuple[NDArray[Any], Indices, list[str]]:
        if self.ready:
            return self.images.items[rows], rows, []
        pixels = np.empty((len(rows), *self.shape), np.uint8)
        readable, skipped = np.ones(len(rows), bool), []
        for place, row in enumerate(rows.tolist()):
            try:
                pixels[place] = self._read_one(row)
            except UnreadableImage as error:
                readable[place] = False
                skipped.append(str(error))
        return pixels[readable], rows[readable], skipped

    def _read_one(self, row: int) -> NDArray[Any]:
        if self.kept and row in self.kept:
            return self.kept[row]
        fit = self.per_image.image if self.per_image else self.preprocessing.fit
        image = fit(self.images.open(row, self.preprocessing.decode_size))
        pixels = np.asarray(image).reshape(self.shape)
        if self.kept is not None:
            self.kept[row] = pixels
        return pixels

    @contextmanager
    def stream(self, jobs: Iterable[Job], workers: int | None) -> Iterator[Iterator[Batch]]:
        """The batches in order. `workers=None` starts some only where reading is slow."""
        if workers is None:
            workers = 0 if self.ready or self.kept is not None else _spare_cores()
        if workers == 0:
            yield map(self.__getitem__, jobs)
            return
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=jobs,
            num_workers=workers,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),
        )
        batches: Any = iter(loader)
        try:
            yield batches
        finally:
            batches._shutdown_workers()  # at exit torch would use SIGTERM, which they ignore


def _spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(8, max(0, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def _ignore_stop_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, and the trainer needs its workers to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
