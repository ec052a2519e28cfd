"""Starting and resuming a run."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from graphattn.errors import InputError, by
from graphattn.support.locking import lock_folder
from graphattn.vision.data import Dataset, open_dataset
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models.classifier import ImageClassifier, is_stock
from graphattn.vision.models.foreign import OWN
from graphattn.vision.models.parts import modes_kept
from graphattn.vision.models.size import count_parameters
from graphattn.vision.models.store import origins_of
from graphattn.vision.models.structure import difference, fingerprint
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
from graphattn.vision.training.storage.migration import migrate
from graphattn.vision.training.storage.outcome import Outcome
from graphattn.vision.training.storage.provenance import Provenance
from graphattn.vision.training.storage.records import check_tensorboard


class Given(NamedTuple):
    """What no setting can name: the caller's own model, data and preprocessing."""

    module: nn.Module | None = None
    dataset: Dataset | None = None
    steps: Mapping[str, Any] | None = None


def train(
    config: Config,
    output: str | Path | None = None,
    *,
    reporter: Reporter | None = None,
    given: Given | None = None,
) -> Outcome:
    """Train a new run to its end, as `api.train` describes, in silence without a `reporter`."""
    with join_world(device_for(config)) as world, borrowed(config, world), ExitStack() as cleanup:
        if output is not None:
            world.on_lead(RunFolder(output).check_unused)
        loop = _prepare(config, None, None, world, reporter, given or Given())
        cleanup.callback(loop.learner.close)
        folder = RunFolder(output or world.on_lead(lambda: fresh_folder(loop.config.model["name"])))
        world.on_lead(lambda: folder.create(loop.config, cleanup))
        return _run(loop, folder)


def resume(
    run: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    reporter: Reporter | None = None,
    given: Given | None = None,
) -> Outcome:
    """Continue a run, which may be finished, with `changes` to the settings of the machine."""
    folder = RunFolder(run)
    # Only the lead need see the folder, so the device must be known before it is read.
    known = (changes or {}).get("device", "auto")
    known = device_for(folder.read_config(changes)) if folder.config.is_file() else known
    with join_world(known) as world, ExitStack() as cleanup:
        config, checkpoint, past = world.on_lead(lambda: _reopen(folder, changes, cleanup))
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
    folder: RunFolder, changes: Mapping[str, Any] | None, until: ExitStack
) -> tuple[Config, Checkpoint | None, Provenance | None]:
    config = folder.read_config(changes)
    lock_folder(folder.path, "training", until)
    checkpoint = folder.read_checkpoint()
    first = Config.from_dict(checkpoint[0]["config"]) if checkpoint else folder.read_config()
    if config.augment.flip == "colour":  # the recipe's, which the data has settled
        config = config.model_copy(
            update={"augment": config.augment.model_copy(update={"flip": first.augment.flip})}
        )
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
    if at_an_end and loop.progress.kept == len(history) and not folder.has_model():
        loop.kept.write(folder.model)
        loop.reporter.note(f"Restored {folder.model} from the checkpoint.")


def _check_model(loop: Loop, folder: RunFolder) -> None:
    if not folder.has_model():
        loop.kept.write(last := folder.path / "last-epoch.safetensors")
        raise InputError(
            f"{folder.model} is missing or damaged, and the checkpoint is past the best epoch, "
            f"{loop.progress.kept}. The last epoch's model is now in {last}"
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
    module, dataset, steps = given
    if dataset:
        config = config.model_copy(update={"data": dataset.source})
    config = config if checkpoint else inherit(config, reporter)
    dataset = dataset or open_dataset(config.data, checkpoint[0]["classes"] if checkpoint else ())
    if checkpoint:
        task = _same_task(config, checkpoint[0], past, dataset)
    else:
        task = open_task(config, dataset, [] if module is None else origins_of(module))
    if len(set(world.gather(task.checksum))) > 1:
        raise InputError(f"{config.data} does not hold the same images on every machine")
    if checkpoint:
        config = config.model_copy(update={"data": task.dataset.source})
        classifier = _same_model(config, checkpoint, given)
    else:
        world.seed(config.seed)
        config, classifier = resolve(config, task, reporter, module, steps)
    task = task.in_order(classifier.classes)
    loop = Loop(config, task, classifier, world, reporter, given=module is not None)
    if checkpoint:
        loop.restore(checkpoint)
    return loop


def _same_task(
    config: Config, header: dict[str, Any], past: Provenance | None, dataset: Dataset
) -> Task:
    past = migrate(header, past, dataset)
    view = Preprocessing.from_stored(header["preprocessing"])
    task = reopen_task(config, past, dataset.for_model(view))
    same_images = header["data_checksum"] in (None, task.checksum)
    if not same_images or {*header["classes"]} != {*task.classes}:
        raise InputError(
            f"{config.data} is not the data that this run began with: images were added, "
            "removed, renamed or relabelled. Restore them, or start a new run with --finetune"
        )
    if past and task.provenance.teacher not in (None, past.teacher):
        raise InputError(
            "the teacher is not the model that this run began with. Restore it, or start a "
            "new run with --finetune"
        )
    return task


def _same_model(config: Config, checkpoint: Checkpoint, given: Given) -> ImageClassifier:
    """The checkpoint's model, in the caller's module if that is still the one that it came from."""
    header, weights, module = checkpoint[0], part_of(checkpoint[1], "model"), given.module
    view = Preprocessing.from_stored(header["preprocessing"])
    asked = {**view.to_stored(), "channels": view.channels, **(given.steps or {})}
    if Preprocessing.from_dict(asked) != view:
        raise InputError(f"preprocessing cannot change in a resume; the run has {view}")
    if module is None:
        return ImageClassifier.rebuild(header, weights, config.backend)
    before = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
    with modes_kept(module), ExitStack() as undo:
        undo.callback(module.load_state_dict, before)
        classifier = ImageClassifier.rebuild(header, weights, module=module)
        if "fingerprint" in header:
            now = fingerprint(classifier.model, classifier.image_shape)
            edit = difference(now, header["fingerprint"])
        elif (name := header["model"]["name"]) != OWN:
            stock = ImageClassifier.rebuild(header, weights)
            edit = None if is_stock(module, stock.model) else f"it is no unaltered {name}"
        else:
            edit = None
        if edit:
            raise InputError(
                f"the module is not the one that this run began with: {edit}. Undo the edit, or "
                "train it in another folder"
            )
        undo.pop_all()
    return classifier


def _run(loop: Loop, folder: RunFolder) -> Outcome:
    config, task, world, view = loop.config, loop.task, loop.world, loop.kept.preprocessing
    parameters = count_parameters(loop.kept.model)
    place = world.device if world.size == 1 else f"{world.size} {world.device.type} processes"
    notes = [
        *task.dataset.notes,
        f"{task.dataset.source}: {len(task.classes):,} classes, {len(task.train):,} training and "
        f"{len(task.val):,} {task.split} images, read as {by(view.size)} "
        f"{({1: 'grey', 3: 'colour'}).get(view.channels, f'in {view.channels} bands')}"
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
