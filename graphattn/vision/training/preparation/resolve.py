"""Filling in what the settings leave to the data, and making the model to start from."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from graphattn.core.graphs.builders.stored import as_trained
from graphattn.errors import InputError, by
from graphattn.vision.models import PRESETS, baseline, huggingface, preset_name
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.foreign import OWN
from graphattn.vision.models.parts import hidden_matrices
from graphattn.vision.models.presets import graph_data, pattern_data
from graphattn.vision.training.preparation import starting
from graphattn.vision.training.preparation.inputs import describe_values, gives_floats
from graphattn.vision.training.preparation.task import Task
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import NOT_MODEL_OPTIONS, Config
from graphattn.vision.training.storage.folder import run_of


def inherit(config: Config, reporter: Reporter) -> Config:
    """With `finetune`, that run's data unless other is given, and then how it used that data."""
    if not config.finetune:
        return config
    folder, given = run_of(config.finetune), config.model_fields_set
    if not folder:
        if "data" not in given and Path(config.finetune).expanduser().exists():
            raise InputError(f"{config.finetune} does not say what it was trained on; give --data")
        return config
    earlier = folder.read_config()
    if "data" in given and earlier.data not in (config.data, _absolute(config.data)):
        return config
    taken = set() if "data" in given else {"data", "val_fraction"} - given
    augment = {"flip", "random_crop"} - config.augment.model_fields_set
    changes = earlier.model_dump(include=taken, exclude_none=True)
    steps = earlier.augment.model_dump(include=augment)
    if names := [*changes, *(f"augment.{name}" for name in steps)]:
        reporter.note(f"As in {config.finetune}: {', '.join(names)}.")
    return config.model_copy(update=changes | {"augment": config.augment.model_copy(update=steps)})


def resolve(
    config: Config,
    task: Task,
    reporter: Reporter | None = None,
    module: nn.Module | None = None,
    steps: Mapping[str, Any] | None = None,
) -> tuple[Config, ImageClassifier]:
    """Settings that mean the same from any folder, and the model with its first weights."""
    options, classifier = _start(config, task, steps or {}, reporter or Reporter(), module)
    if reporter and (task.survey.has_floats or not task.survey.pixels):
        reporter.note(describe_values(classifier.preprocessing))
    name = classifier.describe()["model"]["name"]
    sides = [max(m.flatten(1).shape) for m in hidden_matrices(classifier.model, classifier.head)]
    config = config.model_copy(update={"model": {"name": name} | options}).with_defaults(
        pretrained=config.pretrained or bool(config.finetune and name not in PRESETS),
        width=statistics.median(sides or [1]),
    )

    size = classifier.preprocessing.size
    untouched = config.freeze or (module is not None and gives_floats(task))
    augment = _augment(config, task, size, untouched)
    settings = config.to_dict()
    settings |= {
        "data": task.dataset.source,
        "img_size": size,
        "center_crop": classifier.preprocessing.crop,
        "channels": classifier.preprocessing.channels,
        "augment": augment,
    }
    if config.finetune:
        settings["finetune"] = _absolute(config.finetune)
    if config.distill:
        settings["distill"]["teacher"] = _teacher(config.distill.teacher)
    return Config.from_dict(settings), classifier


def _augment(config: Config, task: Task, size: tuple[int, int], untouched: bool) -> dict[str, Any]:
    """The `[augment]` table. Mirroring changes what some images mean, so it must be asked for."""
    given, channels = config.augment, task.survey.channels
    augment = {
        "shift": 0 if given.random_crop or untouched else min(size) // 28,
        "flip": bool(task.dataset.flip) and not untouched,
    } | given.model_dump(exclude_none=True)
    if given.flip == "colour":
        augment["flip"] = channels == 3 and task.dataset.flip is not False
    if augment["shift"] >= min(size):
        raise InputError(f"augment.shift ({given.shift}) would move {by(size)} images out of sight")
    if given.has_policy and channels not in (1, 3):
        raise InputError(f"auto_augment and rand_augment take 1 or 3 bands, got {channels}")
    return augment


def _start(
    config: Config,
    task: Task,
    steps: Mapping[str, Any],
    reporter: Reporter,
    module: nn.Module | None,
) -> tuple[dict[str, Any], ImageClassifier]:
    """The `[model]` table as plain data, and the model."""
    stored = as_stored({f"model.{key}": value for key, value in config.model.items()})
    options = {key.removeprefix("model."): value for key, value in stored.items()}
    if module is not None:
        classifier = starting.adopted(config, module, task, steps)
        spec = classifier.describe()["model"]
        if spec["name"] == OWN and options.keys() <= {"name", "class"}:
            return {"class": spec["class"]}, classifier
        if wrong := [key for key in options if key != "name" and options[key] != spec.get(key)]:
            raise InputError(
                f"model.{wrong[0]} cannot apply to a module; set it where you make that"
            )
        shown = spec.keys() - {"architecture", "conversion", *NOT_MODEL_OPTIONS}
        return {key: spec[key] for key in spec if key in shown}, classifier

    if config.finetune:
        classifier = starting.from_run(config, config.finetune, options, task, steps, reporter)
    else:
        options = {"name": "pat_nano" if "pattern" in options else "gha_nano"} | options
        if config.pretrained and options["name"] != OWN:
            classifier = starting.published(config, options, task, steps, reporter)
        else:
            classifier = starting.untrained(config, options, task, steps)
    return options, classifier


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted name, with names, paths and graphs written as a run stores them."""

    def name(model: str) -> str:
        foreign = model == OWN or str(model).startswith((baseline.PREFIX, huggingface.PREFIX))
        return model if foreign else preset_name(model)

    def graph(given: Any) -> Any:
        each = given if isinstance(given, list | tuple) else [given]
        plain = all(isinstance(g, str | dict) for g in each) and as_trained(each) == list(each)
        return given if plain else graph_data(graph=given)

    ways: dict[str, Callable[[Any], Any]] = {
        "model.name": name,
        "model.pattern": pattern_data,
        "model.graph": graph,
        "finetune": _absolute,
        "distill.teacher": _teacher,
    }
    return {key: ways[key](value) if key in ways else value for key, value in settings.items()}


def _teacher(teacher: str) -> str:
    return teacher if teacher.startswith(baseline.PREFIX) else _absolute(teacher)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())
