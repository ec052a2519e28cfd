"""The epochs: step, validate, save."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from graphattn.data.augment import Augmenter
from graphattn.data.loading import Batches
from graphattn.data.survey import refuse_many
from graphattn.models.store import ImageClassifier, save
from graphattn.training.config import Config
from graphattn.training.learner import Learner
from graphattn.training.optimizer import learning_rate
from graphattn.training.plan import Plan
from graphattn.training.records import Records, best_epoch
from graphattn.training.reporter import Reporter
from graphattn.training.run_folder import Checkpoint, RunFolder
from graphattn.training.scoring import Scorer
from graphattn.training.stopping import Stopped, StopRequest
from graphattn.training.task import Task
from graphattn.training.world import World


@dataclass(frozen=True)
class Outcome:
    """A finished training.

    Attributes:
        history: The lines of `metrics.jsonl`.
        split: What they were measured on: `validation` or `test`.
        lead: Whether this is the first of the training's processes.
    """

    folder: Path
    history: list[dict[str, Any]]
    split: str
    lead: bool = True

    @property
    def best(self) -> Mapping[str, Any]:
        """The epoch that `model.safetensors` holds."""
        return best_epoch(self.history)


@dataclass
class Progress:
    """How far a run has come. `loss`, `images` and `skipped` add up over the current epoch."""

    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    loss: float = 0.0
    images: int = 0
    skipped: list[str] = field(default_factory=list)


class Loop:
    """Trains from `progress` to the end. Every process runs it, and only the lead writes."""

    def __init__(
        self,
        config: Config,
        task: Task,
        classifier: ImageClassifier,
        world: World,
        reporter: Reporter,
    ) -> None:
        self.config, self.task, self.world, self.reporter = config, task, world, reporter
        self.plan = Plan(config, len(task.train), world)
        self.learner = Learner(config, classifier, world)
        self.kept = replace(classifier, model=self.learner.averaged)
        augmenter = Augmenter(config.augment, classifier.preprocessing, len(task.classes))
        self.batches = Batches(task.train, classifier.preprocessing, augmenter)
        part_size = math.ceil(config.batch_size / self.plan.part_count)
        self.scorer = Scorer(self.kept, task.val, world, part_size, config.workers)
        self.progress = Progress()
        self.data_checksum = task.checksum()
        self.stop = StopRequest(patient=world.size > 1)
        self.named: set[str] = set()

    def restore(self, checkpoint: Checkpoint) -> None:
        header, tensors = checkpoint
        self.learner.load_state(tensors)
        self.learner.scaler.load_state_dict(header["scaler"])
        self.progress = Progress(**header["progress"])

    def run(self, folder: RunFolder) -> Outcome:
        self.folder, self.records = folder, Records(folder, self.config, self.task.split)
        with self.stop:
            self._save()
            while len(self.progress.history) < self.config.epochs:
                started = time.monotonic()
                self._train_epoch()
                metrics = self._validate()
                self.reporter.epoch(metrics, self.config.epochs, time.monotonic() - started)
            self._write(lambda: self.records.update(self.progress.history, final=True))
            if any(self.world.gather(self.stop.signal)):  # or the caller's next run would start
                self._interrupted()
        return Outcome(folder.path, self.progress.history, self.task.split, self.world.lead)

    def _train_epoch(self) -> None:
        plan, progress, epoch = self.plan, self.progress, len(self.progress.history)
        self.learner.model.train()
        with self.batches.stream(plan.jobs(epoch, progress.step), self.config.workers) as batches:
            for step in range(progress.step, (epoch + 1) * plan.steps_per_epoch):
                parts = zip(plan.dropout_seeds(step), batches, strict=False)
                own = self.learner.backward(parts, plan.batch_size(step))
                due = time.monotonic() - self.saved_at >= 60 * self.config.save_minutes
                loss, images, skipped, stopping, saving = self.world.sum(
                    [own.loss, own.images, len(own.skipped), self.stop.signal, due]
                )
                if not math.isfinite(loss):
                    self._diverged("loss")
                if not self.learner.update(step, learning_rate(self.config, step, plan.steps)):
                    self._diverged("gradient")
                progress.step += 1
                progress.loss += loss
                progress.images += int(images)
                if skipped:
                    problems = [each for some in self.world.gather(own.skipped) for each in some]
                    progress.skipped += self._name(problems)
                    refuse_many(progress.skipped, plan.images)

                done, mean = step % plan.steps_per_epoch + 1, progress.loss / (progress.images or 1)
                self.reporter.step(epoch + 1, self.config.epochs, done, plan.steps_per_epoch, mean)
                if stopping:
                    self._interrupted()
                if saving:
                    self._save()

    def _validate(self) -> dict[str, Any]:
        self.learner.share_buffers()
        with self.learner.autocast():
            scores = self.scorer.score(lambda: self.stop.signal)
        if scores is None:
            self._interrupted()
        if not math.isfinite(scores.loss):
            self._diverged("validation loss")
        progress = self.progress
        metrics = {
            "epoch": len(progress.history) + 1,
            "train_loss": progress.loss / progress.images,
            "val_loss": scores.loss,
            "val_top1": scores.top1,
            **({} if scores.top5 is None else {"val_top5": scores.top5}),
            "val_count": scores.count,
            "lr": learning_rate(self.config, progress.step - 1, self.plan.steps),
            "skipped": len(progress.skipped) + len(self._name(scores.skipped)),
        }
        self.progress = Progress(progress.step, [*progress.history, metrics])
        # The model goes first: if the checkpoint never follows, a resume writes it again.
        if best_epoch(self.progress.history) is metrics:
            self._write(lambda: save(self.kept, self.folder.model))
        self._save()
        self._write(lambda: self.records.update(self.progress.history))
        return metrics

    def _name(self, problems: list[str]) -> list[str]:
        """Report each unreadable image the first time only."""
        for problem in problems:
            if problem not in self.named:
                self.named.add(problem)
                self.reporter.note(f"Skipped: {problem}")
        return problems

    def _save(self) -> None:
        header = {
            **self.kept.describe(),
            "config": self.config.to_dict(),
            "data_checksum": self.data_checksum,
            "progress": asdict(self.progress),
            "scaler": self.learner.scaler.state_dict(),
        }
        if not all(parameter.isfinite().all() for parameter in self.learner.model.parameters()):
            self._diverged("weight")
        self._write(lambda: self.folder.write_checkpoint((header, self.learner.state())))
        self.saved_at = time.monotonic()

    def _write(self, action: Callable[[], None]) -> None:
        try:
            self.world.on_lead(action)
        except OSError as error:
            raise Stopped(f"error: {error}.", self.folder.path, lead=self.world.lead) from error

    def _interrupted(self) -> NoReturn:
        self._save()
        self._write(lambda: self.records.update(self.progress.history, final=True))
        message = f"Stopped and saved after step {self.progress.step:,} of {self.plan.steps:,}."
        signal = max(self.world.gather(self.stop.signal))
        raise Stopped(message, self.folder.path, signal, lead=self.world.lead)

    def _diverged(self, what: str) -> NoReturn:
        self._write(lambda: self.records.update(self.progress.history, final=True))
        message = (
            f"error: a non-finite {what} after {self.progress.step:,} steps. {self.folder.path} "
            f"keeps the last good state. Train again with an lr below {self.config.lr:g}"
            + (", or with precision = float32." if self.config.precision == "float16" else ".")
        )
        raise Stopped(message, self.folder.path, resumable=False, lead=self.world.lead)
