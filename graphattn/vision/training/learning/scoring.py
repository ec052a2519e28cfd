"""Measuring a classifier on labelled images, each counted exactly once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from graphattn.vision.data.collection import Images, Indices
from graphattn.vision.data.loading import Batches, Job
from graphattn.vision.data.survey import refuse_many
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.training.learning.frozen import Features
from graphattn.vision.training.machine.world import World


@dataclass(frozen=True)
class Scores:
    """A label and a prediction for each readable image. Accuracies are in percent."""

    classes: tuple[str, ...]
    labels: Indices
    predictions: Indices
    loss: float
    top5: float | None  # None with five classes or fewer, where it says nothing
    skipped: list[str]

    @property
    def count(self) -> int:
        return len(self.labels)

    @property
    def top1(self) -> float:
        return 100 * int((self.labels == self.predictions).sum()) / self.count

    def per_class(self) -> list[dict[str, Any]]:
        """`label`, `count` and `top1` for each class that has an image."""
        counts = np.bincount(self.labels).tolist()
        right = np.bincount(self.labels, self.labels == self.predictions).tolist()
        return [
            {"label": label, "count": count, "top1": 100 * hits / count}
            for label, count, hits in zip(self.classes, counts, right, strict=False)
            if count
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "top1": self.top1,
            "top5": self.top5,
            "loss": self.loss,
            "count": self.count,
            "skipped": len(self.skipped),
            "classes": self.per_class(),
        }


class Scorer:
    """Scores one set of images, as often as asked. The processes share them out."""

    def __init__(
        self,
        classifier: ImageClassifier,
        images: Images,
        world: World,
        batch_size: int,
        workers: int | None,
    ) -> None:
        self.model, self.classes = classifier.model, classifier.classes
        self.world, self.workers = world, workers
        self.batches = Batches(images, classifier.preprocessing, device=world.device)
        self.source: Batches | Features = self.batches
        rows = np.arange(world.rank, len(images), world.size)
        self.jobs = [Job(rows[at : at + batch_size]) for at in range(0, len(rows), batch_size)]

    @torch.no_grad()
    def score(self, give_up: Callable[[], object] = bool) -> Scores | None:
        """The scores of the model as it is now, or None if any process gave up midway."""
        model, classes = self.model.eval(), self.classes
        # Label, prediction, loss and whether the label is among the first five.
        columns, skipped = [np.zeros((4, 0))], []
        with self.source.stream(self.jobs, self.workers) as batches:
            for inputs, labels, problems in batches:
                if give_up():
                    break
                skipped += problems
                if len(labels):
                    logits = model(inputs.to(self.world.device)).float().cpu()
                    labels = labels.cpu()
                    best = logits.topk(min(5, len(classes))).indices
                    losses = F.cross_entropy(logits, labels, reduction="none")
                    hits = (best == labels[:, None]).any(1)
                    columns.append(np.stack([labels, logits.argmax(1), losses, hits]))

        shares = self.world.gather((np.hstack(columns), skipped))
        table = np.hstack([share[0] for share in shares])
        skipped = [problem for share in shares for problem in share[1]]
        if table.shape[1] + len(skipped) < len(self.batches.images):
            return None
        refuse_many(skipped, len(self.batches.images))
        truths, predictions = table[:2].astype(np.int64)
        top5 = 100 * float(table[3].mean()) if len(classes) > 5 else None
        return Scores(classes, truths, predictions, float(table[2].mean()), top5, skipped)
