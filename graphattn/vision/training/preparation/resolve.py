"""Filling in what the settings leave to the data, and making the model to start from."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from graphattn.errors import InputError, by
from graphattn.vision.data.survey import Survey, survey
from graphattn.vision.models import PRESETS, baseline, huggingface, preset_name
from graphattn.vision.models.foreign import OWN
from graphattn.vision.models.parts import hidden_matrices
from graphattn.vision.models.presets import graph_data, pattern_data
from graphattn.vision.models.store import ImageClassifier
from graphattn.vision.training.preparation import starting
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
    config: Config, task: Task, reporter: Reporter | None = None, module: nn.Module | None = None
) -> tuple[Config, ImageClassifier]:
    """Settings that mean the same from any folder, and the model with its first weights."""
    found = survey(task.train)
    options, classifier = _start(config, task, found, reporter or Reporter(), module)
    view = replace(classifier.preprocessing, scales=task.dataset.scales)
    classifier = replace(classifier, preprocessing=view)
    name = classifier.describe()["model"]["name"]
    sides = [max(m.flatten(1).shape) for m in hidden_matrices(classifier.model)]
    config = config.model_copy(update={"model": {"name": name} | options}).with_defaults(
        pretrained=config.pretrained or bool(config.finetune and name not in PRESETS),
        width=statistics.median(sides or [1]),
    )

    size, given = classifier.preprocessing.size, config.augment
    augment = {
        "shift": 0 if given.random_crop or config.freeze else min(size) // 28,
        # Grey images of unknown kind are often writing, which mirroring would change.
        "flip": found.channels == 3 if task.dataset.flip is None else task.dataset.flip,
    }
    augment["flip"] &= not config.freeze
    augment |= given.model_dump(exclude_none=True)
    if augment["shift"] >= min(size):
        raise InputError(f"augment.shift ({given.shift}) would move {by(size)} images out of sight")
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


def _start(
    config: Config, task: Task, found: Survey, reporter: Reporter, module: nn.Module | None
) -> tuple[dict[str, Any], ImageClassifier]:
    """The `[model]` table as plain data, and the model."""
    stored = as_stored({f"model.{key}": value for key, value in config.model.items()})
    options = {key.removeprefix("model."): value for key, value in stored.items()}
    if module is not None:
        classifier = starting.adopted(config, module, task, found)
        spec = classifier.describe()["model"]
        if spec["name"] == OWN and options.keys() <= {"name", "class"}:
            return {"class": spec["class"]}, classifier
        if wrong := [key for key in options if key != "name" and options[key] != spec.get(key)]:
            raise InputError(
                f"model.{wrong[0]} cannot apply to a module; set it where you make that"
            )
        shown = spec.keys() - {"architecture", *NOT_MODEL_OPTIONS}
        return {key: spec[key] for key in spec if key in shown}, classifier

    if config.finetune:
        classifier = starting.from_run(config, config.finetune, options, task, reporter)
    else:
        options = {"name": "pat_nano" if "pattern" in options else "gha_nano"} | options
        if config.pretrained and options["name"] != OWN:
            classifier = starting.published(config, options, task, reporter)
        else:
            classifier = starting.untrained(config, options, task, found)
    return options, classifier


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted name, with names, paths and graphs written as a run stores them."""

    def name(model: str) -> str:
        foreign = model == OWN or str(model).startswith((baseline.PREFIX, huggingface.PREFIX))
        return model if foreign else preset_name(model)

    def graph(given: Any) -> Any:
        each = given if isinstance(given, list | tuple) else [given]
        return given if all(isinstance(g, str | dict) for g in each) else graph_data(graph=given)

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
