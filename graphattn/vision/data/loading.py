"""Batches. Each is a function of its rows and its seed alone, whichever worker makes it."""

import copy
import math
import multiprocessing
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from graphattn.vision.data.augment import Augmenter
from graphattn.vision.data.collection import ArrayImages, FileImages, Images, Indices
from graphattn.vision.data.torch_datasets import LiveImages
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.images.reading import UnreadableImage

# A collection this small is decoded once and kept, at the model's size.
KEPT_IMAGES = 5000
KEPT_VALUES = 2**26


class Job(NamedTuple):
    """The rows of one batch, and the seed of its augmentation."""

    rows: Indices
    seed: int = 0


class Batch(NamedTuple):
    """The readable images of a job, and a message for each of the others."""

    inputs: Tensor
    targets: Tensor
    skipped: list[str]


class Pixels(NamedTuple):
    """A job's images, fitted, and the generator's state for the rest of their augmentation."""

    pixels: Tensor
    labels: Tensor
    skipped: list[str]
    state: Tensor


class Batches:
    """Turns a `Job` into a `Batch` on `device`. While entered, it keeps its workers."""

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        augmenter: Augmenter | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.images, self.preprocessing, self.augmenter = images, preprocessing, augmenter
        # MPS has no bicubic sampling, and shares its memory with the CPU anyway.
        self.device = device if device and device.type == "cuda" else torch.device("cpu")
        self.shape = (*preprocessing.size, preprocessing.channels)
        self.fitted = (
            isinstance(images, ArrayImages)
            and images.items.shape[1:] == self.shape
            and (preprocessing.crop == 1 or preprocessing.cropped == preprocessing.size)
        )
        crops = augmenter and augmenter.settings.random_crop and not self.fitted
        self.crop = augmenter.crop if augmenter and crops else None
        most = min(KEPT_IMAGES, KEPT_VALUES // math.prod(self.shape))
        keeps = len(images) <= most and not (images.varies or self.crop)
        self.kept: dict[int, NDArray[Any]] | None = {} if keeps else None
        self._workers: _Workers | None = None
        self._users = 0

    def __getitem__(self, job: Job) -> Batch:
        return self.finish(self.read(job))

    def read(self, job: Job) -> Pixels:
        """The part that a worker can do."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.seed)
            pixels, rows, skipped = self._read(job.rows)
            labels = torch.from_numpy(self.images.labels[rows])
            return Pixels(torch.from_numpy(pixels), labels, skipped, torch.get_rng_state())

    def finish(self, read: Pixels) -> Batch:
        """The part that the device does."""
        pixels, labels = read.pixels, read.labels
        if self.device.type == "cuda":
            pixels, labels = (t.pin_memory().to(self.device, non_blocking=True) for t in read[:2])
        if not (self.augmenter and len(labels)):
            return Batch(self.preprocessing.normalize(pixels), labels, read.skipped)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(read.state)
            return Batch(*self.augmenter.batch(pixels, labels, self.fitted), read.skipped)

    def _read(self, rows: Indices) -> tuple[NDArray[Any], Indices, list[str]]:
        if self.fitted and len(rows):
            return np.asarray(self.preprocessing.interpret(self.images.items[rows])), rows, []
        images, readable, skipped = [], np.ones(len(rows), bool), []
        for place, row in enumerate(rows.tolist()):
            try:
                images.append(self._read_one(row))
            except UnreadableImage as error:
                readable[place] = False
                skipped.append(str(error))
        if len({image.dtype for image in images}) > 1:  # bytes beside floats, which are finished
            inputs = (self.preprocessing.normalize(torch.tensor(image)[None]) for image in images)
            images = [each[0].permute(1, 2, 0).numpy() for each in inputs]
        pixels = np.stack(images) if images else np.empty((0, *self.shape), np.uint8)
        return pixels, rows[readable], skipped

    def _read_one(self, row: int) -> NDArray[Any]:
        if self.kept and row in self.kept:
            return self.kept[row]
        view, name = self.preprocessing, self.images.name(row)
        in_memory = not isinstance(self.images, FileImages)
        image = view.interpret(self.images.open(row) if in_memory else view.decode(name), name)
        pixels = self.crop(image) if self.crop else view.fit(image, in_memory)
        if self.kept is not None:
            self.kept[row] = pixels
        return pixels

    @contextmanager
    def stream(self, jobs: Iterable[Job], workers: int | None) -> Iterator[Iterator[Batch]]:
        """The batches in order. `workers=None` starts some only where reading is slow."""
        if workers is None:
            # Without `fork`, a worker must import the caller's Dataset, which a notebook forbids.
            stays = isinstance(self.images, LiveImages) and not _forks()
            workers = 0 if self.fitted or self.kept is not None or stays else _spare_cores()
        if workers == 0:
            yield map(self.__getitem__, jobs)
            return
        with self:
            self._workers = self._workers or _Workers(self, workers)
            yield map(self.finish, self._workers.read(jobs))

    def __enter__(self) -> Self:
        self._users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if self._workers and not self._users:
            self._workers.close()
            self._workers = None


class _Reader(Dataset[Pixels]):
    def __init__(self, batches: Batches) -> None:
        self.batches = copy.copy(batches)  # without the workers, which cannot be pickled

    def __getitem__(self, job: Job) -> Pixels:
        return self.batches.read(job)


class _Workers:
    """Processes that read ahead, for one list of jobs after another."""

    def __init__(self, batches: Batches, count: int) -> None:
        self.jobs: list[Job] = []
        self.loader: DataLoader[Pixels] = DataLoader(
            _Reader(batches),
            batch_size=None,
            sampler=self.jobs,
            num_workers=count,
            persistent_workers=True,
            pin_memory=batches.device.type == "cuda",
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),
        )
        self.running: Any = None

    def read(self, jobs: Iterable[Job]) -> Iterator[Pixels]:
        self.jobs[:] = jobs
        self.running = running = iter(self.loader)
        return running

    def close(self) -> None:
        if self.running is not None:
            self.running._shutdown_workers()  # at exit torch would use SIGTERM, which they ignore


def _forks() -> bool:
    chosen = multiprocessing.get_start_method(allow_none=True)
    return (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"


def _spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(8, max(0, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def _ignore_stop_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, and the trainer needs its workers to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
