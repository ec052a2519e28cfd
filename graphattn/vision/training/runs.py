"""Starting and resuming a run."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from graphattn.errors import InputError, by
from graphattn.vision.data import Dataset
from graphattn.vision.data.torch_datasets import open_named
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models.size import count_parameters
from graphattn.vision.models.store import ImageClassifier
from graphattn.vision.training.learning.learner import part_of
from graphattn.vision.training.learning.loop import Loop
from graphattn.vision.training.machine.device import (
    STAYS_ON_CPU,
    borrowed,
    device_for,
    stays_on_cpu,
)
from graphattn.vision.training.machine.world import World, join_world
from graphattn.vision.training.preparation.resolve import inherit, resolve
from graphattn.vision.training.preparation.task import Task, open_task, reopen_task
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import MACHINE_SETTINGS, Config
from graphattn.vision.training.settings.files import flatten
from graphattn.vision.training.storage.folder import Checkpoint, RunFolder, fresh_folder
from graphattn.vision.training.storage.outcome import Outcome
from graphattn.vision.training.storage.provenance import Provenance
from graphattn.vision.training.storage.records import best_epoch, check_tensorboard


class Given(NamedTuple):
    """What no setting can name: the caller's own model and data."""

    module: nn.Module | None = None
    dataset: Dataset | None = None


def train(
    config: Config,
    output: str | Path | None = None,
    *,
    reporter: Reporter | None = None,
    given: Given | None = None,
) -> Outcome:
    """Train a new run to its end, in silence unless given a `reporter`.

    Args:
        config: The settings, from `load_config`.
        output: A new or empty folder. By default, a new one under `runs/`.

    Raises:
        InputError: The settings, the data or the folder cannot be used.
        Stopped: Ctrl-C, SIGTERM, a non-finite loss or a failed save ended it early.
    """
    with join_world(device_for(config)) as world, borrowed(config, world), ExitStack() as cleanup:
        if output is not None:
            world.on_lead(RunFolder(output).check_unused)
        loop = _prepare(config, None, None, world, reporter, given or Given())
        cleanup.callback(loop.learner.close)
        folder = RunFolder(output or world.on_lead(lambda: fresh_folder(loop.config.model["name"])))
        cleanup.callback(folder.unlock)
        world.on_lead(lambda: folder.create(loop.config))
        return _run(loop, folder)


def resume(
    run: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    reporter: Reporter | None = None,
    given: Given | None = None,
) -> Outcome:
    """Continue a run from its last save to its end, as `train` would have. It may be finished.

    Args:
        run: The run's folder.
        changes: New values for settings that concern the machine, such as `device` or `threads`.
    """
    folder = RunFolder(run)
    # Only the lead need see the folder, so the device must be known before it is read.
    known = (changes or {}).get("device", "auto")
    known = device_for(folder.read_config(changes)) if folder.config.is_file() else known
    with join_world(known) as world, ExitStack() as cleanup:
        cleanup.callback(folder.unlock)
        config, checkpoint, past = world.on_lead(lambda: _reopen(folder, changes))
        with borrowed(config, world):
            loop = _prepare(config, checkpoint, past, world, reporter, given or Given())
            cleanup.callback(loop.learner.close)
            del checkpoint
            world.on_lead(lambda: folder.write_config(loop.config))
            world.on_lead(lambda: _restore_model(loop, folder))
            outcome = _run(loop, folder)
            world.on_lead(lambda: _check_model(loop, folder))
            return outcome


def _reopen(
    folder: RunFolder, changes: Mapping[str, Any] | None
) -> tuple[Config, Checkpoint | None, Provenance | None]:
    config = folder.read_config(changes)
    folder.lock()
    checkpoint = folder.read_checkpoint()
    first = Config.from_dict(checkpoint[0]["config"]) if checkpoint else folder.read_config()
    before, now = flatten(first.to_dict()), flatten(config.to_dict())
    for name in sorted((before.keys() | now.keys()) - set(MACHINE_SETTINGS)):
        if before.get(name) != now.get(name):
            raise InputError(
                f"{name} cannot change from {before.get(name)!r} to {now.get(name)!r} in a resume; "
                f"to go on with other settings, start a new run with --finetune {folder.path}"
            )
    past = Provenance.read(folder.split) if checkpoint and folder.split.exists() else None
    return config, checkpoint, past


def _restore_model(loop: Loop, folder: RunFolder) -> None:
    """Write a lost model file again, if the checkpoint has the best epoch's weights."""
    history = loop.progress.history
    at_an_end = history and loop.progress.step == len(history) * loop.plan.steps_per_epoch
    if at_an_end and best_epoch(history) is history[-1] and not folder.has_model():
        loop.kept.write(folder.model)
        loop.reporter.note(f"Restored {folder.model} from the checkpoint.")


def _check_model(loop: Loop, folder: RunFolder) -> None:
    if not folder.has_model():
        loop.kept.write(last := folder.path / "last-epoch.safetensors")
        raise InputError(
            f"{folder.model} is missing or damaged, and the checkpoint is past the best epoch, "
            f"{best_epoch(loop.progress.history)['epoch']}. The last epoch's model is now in {last}"
        )


def _prepare(
    config: Config,
    checkpoint: Checkpoint | None,
    past: Provenance | None,
    world: World,
    reporter: Reporter | None,
    given: Given,
) -> Loop:
    """Everything that can refuse the settings, before anything is written."""
    check_tensorboard(config)
    reporter = reporter if reporter and world.lead else Reporter()
    module, dataset = given
    if dataset:
        config = config.model_copy(update={"data": dataset.source})
    config = config if checkpoint else inherit(config, reporter)
    scales = checkpoint and Preprocessing.from_dict(checkpoint[0]["preprocessing"]).scales
    dataset = dataset or open_named(config.data, scales or None)
    task = reopen_task(config, past, dataset) if checkpoint else open_task(config, dataset)
    if len(set(world.gather(task.checksum()))) > 1:
        raise InputError(f"{config.data} does not hold the same images on every machine")
    if checkpoint:
        header, tensors = checkpoint
        if header["data_checksum"] != task.checksum():
            raise InputError(
                f"{config.data} is not the data that this run began with: images were added, "
                "removed, renamed or relabelled. Restore them, or start a new run with --finetune"
            )
        if past and task.provenance.teacher not in (None, past.teacher):
            raise InputError(
                "the teacher is not the model that this run began with. Restore it, or start a "
                "new run with --finetune"
            )
        config = config.model_copy(update={"data": task.dataset.source})
        weights = part_of(tensors, "model")
        classifier = ImageClassifier.rebuild(header, weights, config.backend, module)
    else:
        world.seed(config.seed)
        config, classifier = resolve(config, task, reporter, module)
    loop = Loop(config, task, classifier, world, reporter)
    if checkpoint:
        loop.restore(checkpoint)
    return loop


def _run(loop: Loop, folder: RunFolder) -> Outcome:
    config, task, world, view = loop.config, loop.task, loop.world, loop.kept.preprocessing
    parameters = count_parameters(loop.kept.model)
    place = world.device if world.size == 1 else f"{world.size} {world.device.type} processes"
    notes = [
        *task.dataset.notes,
        f"{task.dataset.source}: {len(task.classes):,} classes, {len(task.train):,} training and "
        f"{len(task.val):,} {task.split} images, read as {by(view.size)} "
        f"{'grey' if view.channels == 1 else 'colour'}"
        f"{', mirrored at random' if config.augment.flip else ''}.",
        _census(task),
        f"{config.model['name']}: {parameters / 1e6:.2f} M parameters, on {place}, "
        f"saving to {folder.path}",
    ]
    if stays_on_cpu(config):
        notes.append(STAYS_ON_CPU)
    if loop.progress.step:
        notes.append(f"Resuming after step {loop.progress.step:,} of {loop.plan.steps:,}.")
    for note in notes:
        loop.reporter.note(note)
    world.on_lead(lambda: task.provenance.write(folder.split))
    return loop.run(folder)


def _census(task: Task, most: int = 20) -> str:
    counts = np.bincount(task.train.labels)
    each = ", ".join(f"{name} {n:,}" for name, n in zip(task.classes[:most], counts, strict=False))
    if len(rest := counts[most:]):
        each += f", and {len(rest):,} more with {rest.min():,} to {rest.max():,}"
    return f"Classes and their training images: {each}."
