"""Training only the head, on features that are computed once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from graphattn.vision.data.loading import Batch, Batches, Job


def features_of(model: nn.Module, head: nn.Module, inputs: Tensor) -> Tensor | None:
    """What the model gives its head, or None if the logits are more than the head's output."""
    calls = []
    with head.register_forward_hook(lambda _, given, made: calls.append((given[0], made))):
        logits = model(inputs)
    whole = len(calls) == 1 and torch.equal(calls[0][1], logits)
    return calls[0][0] if whole else None


class Features:
    """Stands in for `Batches`, with a frozen model's features in place of the images."""

    def __init__(self, batches: Batches) -> None:
        self.batches, self.images = batches, batches.images
        self.table = torch.empty(0)
        self.problems: dict[int, str] = {}

    @torch.no_grad()
    def compute(
        self,
        model: nn.Module,
        head: nn.Module,
        device: torch.device,
        batch_size: int,
        workers: int | None,
        after_batch: Callable[[], None],
    ) -> None:
        """Always in the same batches, so that a resume gets the same bits."""
        rows = np.arange(len(self.images))
        jobs = [Job(rows[at : at + batch_size]) for at in range(0, len(rows), batch_size)]
        with self.batches.stream(jobs, workers) as batches:
            for job, (inputs, _, skipped) in zip(jobs, batches, strict=True):
                if skipped:
                    alone = {row: self.batches[Job(rows[[row]])] for row in job.rows.tolist()}
                    self.problems |= {row: b.skipped[0] for row, b in alone.items() if b.skipped}
                if len(inputs):
                    features = features_of(model.eval(), head, inputs.to(device))
                    assert features is not None
                    if not len(self.table):
                        self.table = features.new_zeros(len(rows), *features.shape[1:])
                    self.table[self._readable(job)] = features
                after_batch()

    def _readable(self, job: Job) -> list[int]:
        return [row for row in job.rows.tolist() if row not in self.problems]

    def __getitem__(self, job: Job) -> Batch:
        rows = self._readable(job)
        skipped = [self.problems[row] for row in job.rows.tolist() if row in self.problems]
        return Batch(self.table[rows], torch.from_numpy(self.images.labels[rows]), skipped)

    @contextmanager
    def stream(self, jobs: Iterable[Job], workers: int | None) -> Iterator[Iterator[Batch]]:
        yield map(self.__getitem__, jobs)
