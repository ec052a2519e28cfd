"""What each step sees. It all follows from counters, so a resume needs no generator's state."""

import math
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from graphattn.vision.data.loading import Job
from graphattn.vision.training.machine.world import World
from graphattn.vision.training.settings.config import Config


class Stream(IntEnum):
    """Independent sources of randomness. Saved runs depend on these numbers."""

    ORDER = 0
    AUGMENT = 1
    DROPOUT = 2


class Plan:
    """An epoch shows every image once, in batches that differ in size by one at most.

    Each batch is cut into `accumulate` parts for each process. Steps count from 0 over the run.
    """

    def __init__(self, config: Config, images: int, world: World) -> None:
        self.seed, self.images = config.seed, images
        self.steps_per_epoch = math.ceil(images / config.batch_size)
        self.steps = self.steps_per_epoch * config.epochs
        self.part_count = config.accumulate * world.size
        self.own_parts = range(world.rank * config.accumulate, (world.rank + 1) * config.accumulate)

    def batch_size(self, step: int) -> int:
        size, larger = divmod(self.images, self.steps_per_epoch)
        return size + (step % self.steps_per_epoch < larger)

    def jobs(self, epoch: int, first_step: int) -> Iterator[Job]:
        """This process's parts of what is left of `epoch`, counted from 0."""
        # Unlike Generator's, RandomState's permutations are the same in every NumPy.
        order = np.random.RandomState(self._seed(Stream.ORDER, epoch, 0)).permutation(self.images)
        batches = np.array_split(order.astype(np.int64), self.steps_per_epoch)
        for step, rows in enumerate(batches, epoch * self.steps_per_epoch):
            if step >= first_step:
                parts = np.array_split(rows, self.part_count)
                for part in self.own_parts:
                    yield Job(parts[part], self._seed(Stream.AUGMENT, step, part))

    def dropout_seeds(self, step: int) -> list[int]:
        """One for each of this process's parts."""
        return [self._seed(Stream.DROPOUT, step, part) for part in self.own_parts]

    def _seed(self, stream: Stream, counter: int, part: int) -> int:
        sequence = np.random.SeedSequence(self.seed, spawn_key=(stream, counter, part))
        return int(sequence.generate_state(1)[0])
