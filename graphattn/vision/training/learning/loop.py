"""The epochs: step, validate, save."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from graphattn.vision.data.augment import Augmenter
from graphattn.vision.data.loading import Batches
from graphattn.vision.data.survey import refuse_many
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.structure import fingerprint
from graphattn.vision.training.learning.frozen import Features
from graphattn.vision.training.learning.learner import Learner, StepResult
from graphattn.vision.training.learning.optimizer import learning_rate
from graphattn.vision.training.learning.plan import Plan
from graphattn.vision.training.learning.scoring import Scorer
from graphattn.vision.training.machine.device import is_out_of_memory
from graphattn.vision.training.machine.stopping import Stopped, StopRequest
from graphattn.vision.training.machine.world import World
from graphattn.vision.training.preparation.task import Task
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import Config
from graphattn.vision.training.storage.folder import Checkpoint, RunFolder
from graphattn.vision.training.storage.outcome import Outcome
from graphattn.vision.training.storage.records import Records, epoch_to_keep

# Reading a loss makes the host wait for the device, so a GPU's are read several at a time.
STEPS_UNREAD = {"cpu": 1, "cuda": 10, "mps": 10}


@dataclass
class Progress:
    """How far a run has come. `loss`, `images` and `skipped` add up over the current epoch.

    `kept` is the epoch that the model file holds.
    """

    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    kept: int = 0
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
        given: bool = False,
    ) -> None:
        """`given` says that the model is the caller's, who may edit it before a resume."""
        self.given = given
        self.config, self.task, self.world, self.reporter = config, task, world, reporter
        self.plan = Plan(config, len(task.train), world)
        steady = config.augment.changes_nothing and not task.train.varies
        self.learner = Learner(config, classifier, world, steady)
        self.kept = replace(classifier, model=self.learner.averaged)
        view = classifier.preprocessing
        augmenter = Augmenter(config.augment, view, len(task.classes))
        self.batches = Batches(task.train, view, augmenter, world.device)
        self.part_size = math.ceil(config.batch_size / self.plan.part_count)
        self.scorer = Scorer(self.kept, task.val, world, self.part_size, config.workers)
        self.progress = Progress()
        self.stop = StopRequest(patient=world.size > 1)
        self.named: set[str] = set()

    def restore(self, checkpoint: Checkpoint) -> None:
        header, tensors = checkpoint
        self.learner.load_state(tensors)
        self.learner.scaler.load_state_dict(header["scaler"])
        self.progress = Progress(**header["progress"])

    def run(self, folder: RunFolder) -> Outcome:
        self.folder = folder
        self.records = Records(folder, self.config, self.task.split, self.reporter)
        with self.stop, self.batches, self.scorer.batches:
            self._save()
            try:
                self._train()
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    self._out_of_memory(error)
                raise
            self._record(final=True)
            if any(self.world.gather(self.stop.signal)):  # or the caller's next run would start
                self._interrupted()
        history, kept = self.progress.history, self.progress.kept
        return Outcome(folder.path, history, self.task.split, kept, self.world.lead)

    def _train(self) -> None:
        source: Batches | Features = self.batches
        if self.learner.on_features and len(self.progress.history) < self.config.epochs:
            self.reporter.note("Computing the frozen model's features, once.")
            source = self._features(self.batches)
            head = self.kept.head if self.config.ema_decay else self.learner.head
            assert head is not None
            self.scorer.model = head
            self.scorer.source = self._features(self.scorer.batches)
        while len(self.progress.history) < self.config.epochs:
            started = time.monotonic()
            self._train_epoch(source)
            metrics = self._validate()
            self.reporter.epoch(metrics, self.config.epochs, time.monotonic() - started)

    def _features(self, batches: Batches) -> Features:
        def after_batch() -> None:
            if any(self.world.gather(self.stop.signal)):
                self._interrupted()

        features, device = Features(batches), self.world.device
        model, head = self.learner.model, self.learner.head
        assert head is not None
        with self.learner.autocast():
            features.compute(model, head, device, self.part_size, self.config.workers, after_batch)
        return features

    def _train_epoch(self, source: Batches | Features) -> None:
        plan, epoch = self.plan, len(self.progress.history)
        first, end = self.progress.step, (epoch + 1) * plan.steps_per_epoch
        unread: list[tuple[StepResult, Tensor]] = []
        with source.stream(plan.jobs(epoch, first), self.config.workers) as batches:
            for step in range(first, end):
                parts = zip(plan.dropout_seeds(step), batches, strict=False)
                own = self.learner.backward(parts, plan.batch_size(step))
                norm = self.learner.update(step, learning_rate(self.config, step, plan.steps))
                unread.append((own, norm))
                urgent = self.stop.signal and self.world.size == 1
                if len(unread) == STEPS_UNREAD[self.world.device.type] or step + 1 == end or urgent:
                    self._catch_up(unread)
                    unread.clear()

    def _catch_up(self, steps: list[tuple[StepResult, Tensor]]) -> None:
        """Read the steps' figures from the device, check and count them, then save if it is due."""
        plan, progress, epoch = self.plan, self.progress, len(self.progress.history)
        figures = torch.stack([torch.stack([*own.losses, norm]) for own, norm in steps]).tolist()
        for (own, _), (*losses, norm) in zip(steps, figures, strict=True):
            total = 0.0
            for loss, size in zip(losses, own.sizes, strict=True):
                total += loss * size
            due = time.monotonic() - self.saved_at >= 60 * self.config.save_minutes
            total, images, skipped, stopping, saving = self.world.sum(
                [total, sum(own.sizes), len(own.skipped), self.stop.signal, due]
            )
            for what, value in (("loss", total), ("gradient", norm)):
                if not math.isfinite(value):
                    self._diverged(what)
            progress.step += 1
            progress.loss += total
            progress.images += int(images)
            if skipped:
                problems = [each for some in self.world.gather(own.skipped) for each in some]
                progress.skipped += self._name(problems)
                refuse_many(progress.skipped, plan.images)

            done = progress.step - epoch * plan.steps_per_epoch
            mean = progress.loss / (progress.images or 1)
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
        history = [*progress.history, metrics]
        self.progress = Progress(progress.step, history, epoch_to_keep(history, self.task.split))
        # The model goes first: if the checkpoint never follows, a resume writes it again.
        if self.progress.kept == len(history):
            self._write(lambda: self.kept.write(self.folder.model))
        self._save()
        self._record()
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
            "data_checksum": self.task.checksum,
            "progress": asdict(self.progress),
            "scaler": self.learner.scaler.state_dict(),
        }
        if not all(parameter.isfinite().all() for parameter in self.learner.model.parameters()):
            self._diverged("weight")
        if self.given:
            header["fingerprint"] = fingerprint(self.learner.model, self.kept.image_shape)
        self._write(lambda: self.folder.write_checkpoint((header, self.learner.state())))
        self.saved_at = time.monotonic()

    def _record(self, final: bool = False) -> None:
        self._write(lambda: self.records.update(self.progress.history, self.progress.kept, final))

    def _write(self, action: Callable[[], None]) -> None:
        try:
            self.world.on_lead(action)
        except OSError as error:
            raise Stopped(f"error: {error}.", self.folder.path, lead=self.world.lead) from error

    def _interrupted(self) -> NoReturn:
        self._save()
        self._record(final=True)
        message = f"Stopped and saved after step {self.progress.step:,} of {self.plan.steps:,}."
        signal = max(self.world.gather(self.stop.signal))
        raise Stopped(message, self.folder.path, signal, lead=self.world.lead)

    def _out_of_memory(self, error: BaseException) -> NoReturn:
        """Only this process may know, so it waits for no other, and the last save stands."""
        parts = min(2 * self.config.accumulate, self.config.batch_size // self.world.size)
        remedy = (
            f"Resume with --set accumulate={parts}, which cuts each batch into {parts} parts"
            if parts > self.config.accumulate
            else "Resume with --set grad_checkpointing=true, or train again with a smaller img_size"
        )
        place = f"{self.world.device} ran out of memory on {self.part_size} images at once"
        raise Stopped(f"error: {place}. {remedy}.", self.folder.path) from error

    def _diverged(self, what: str) -> NoReturn:
        self._record(final=True)
        message = (
            f"error: a non-finite {what} after {self.progress.step:,} steps. {self.folder.path} "
            f"keeps the last good state. Train again with an lr below {self.config.lr:g}"
            + (", or with precision = float32." if self.config.precision == "float16" else ".")
        )
        raise Stopped(message, self.folder.path, resumable=False, lead=self.world.lead)
