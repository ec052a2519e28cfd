"""Filling in what the settings leave to the data, and making the model to start from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from graphattn.data.survey import Survey, survey
from graphattn.errors import InputError, by
from graphattn.images.preprocessing import Preprocessing
from graphattn.models import PRESETS, baseline, preset_name
from graphattn.models.store import ImageClassifier, build_model, load_classifier
from graphattn.patterns import Pattern
from graphattn.patterns.loading import load_pattern
from graphattn.training.config import Config
from graphattn.training.reporter import Reporter
from graphattn.training.run_folder import run_of
from graphattn.training.task import Task

# A model with no size of its own takes the data's, up to this side.
LARGEST_LAPTOP_SIDE = 64
LARGEST_BASELINE_SIDE = 224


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


def resolve(config: Config, task: Task) -> tuple[Config, ImageClassifier]:
    """Settings that mean the same from any folder, and the model with its first weights."""
    found = survey(task.train)
    options = dict(config.model)
    if "pattern" in options:
        options["pattern"] = _as_data(options["pattern"])
    if "name" in options and not options["name"].startswith(baseline.PREFIX):
        options["name"] = preset_name(options["name"])
    if config.finetune:
        classifier = _pretrained(config, config.finetune, options, task)
    else:
        options = {"name": "pat_nano" if "pattern" in options else "gha_nano"} | options
        classifier = _untrained(config, options, task, found)

    size, given = classifier.preprocessing.size, config.augment
    augment = {
        "shift": 0 if given.random_crop else min(size) // 28,
        # Grey images of unknown kind are often writing, which mirroring would change.
        "flip": found.channels == 3 if task.dataset.flip is None else task.dataset.flip,
    } | given.model_dump(exclude_none=True)
    if augment["shift"] >= min(size):
        raise InputError(f"augment.shift ({given.shift}) would move {by(size)} images out of sight")
    settings = config.to_dict()
    settings |= {
        "data": task.dataset.source,
        "img_size": size,
        "center_crop": classifier.preprocessing.crop,
        "channels": classifier.preprocessing.channels,
        "model": {"name": classifier.describe()["model"]["name"]} | options,
        "augment": augment,
    }
    if config.finetune:
        settings["finetune"] = _absolute(config.finetune)
    if config.distill and not config.distill.teacher.startswith(baseline.PREFIX):
        settings["distill"]["teacher"] = _absolute(config.distill.teacher)
    return Config.from_dict(settings), classifier


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _as_data(pattern: object) -> object:
    """A pattern, or one a layer, in a form that needs no file of the user's."""
    if isinstance(pattern, list | tuple):
        return [_as_data(each) for each in pattern]
    if isinstance(pattern, str):
        pattern = load_pattern(pattern)
    return pattern.to_dict() if isinstance(pattern, Pattern) else pattern


def _untrained(
    config: Config, options: dict[str, Any], task: Task, found: Survey
) -> ImageClassifier:
    size = config.img_size or _natural_size(options["name"], found.size)
    channels = config.channels or found.channels
    model = build_model(
        **options,
        num_classes=len(task.classes),
        img_size=size,
        in_chans=channels,
        backend=config.backend,
    )
    preprocessing = Preprocessing(size, *found.moments[channels], config.center_crop)
    return ImageClassifier(model, task.classes, preprocessing)


def _natural_size(name: str, own: tuple[int, int]) -> tuple[int, int]:
    if name in PRESETS and not name.endswith("_nano"):
        return PRESETS[name].img_size
    side = LARGEST_LAPTOP_SIDE if name in PRESETS else LARGEST_BASELINE_SIDE
    return own if max(own) <= side else (side, side)


def _pretrained(config: Config, run: str, options: dict[str, Any], task: Task) -> ImageClassifier:
    source = load_classifier(run, backend=config.backend)
    described, steps = source.describe(), source.preprocessing
    fixed = {
        "model.name": (options.get("name"), described["model"]["name"]),
        "channels": (config.channels, steps.channels),
    }
    for setting, (wanted, actual) in fixed.items():
        if wanted not in (None, actual):
            raise InputError(f"{setting} = {wanted!r} contradicts finetune: {run} has {actual!r}")
    model: Any = source.model
    if options.keys() - {"name"}:
        described["model"] |= options
        try:
            model = ImageClassifier.rebuild(described, model.state_dict(), config.backend).model
        except InputError as error:
            raise InputError(f"cannot fine-tune {run} with {', '.join(options)}: {error}") from None
    size = config.img_size or steps.size
    if size != steps.size:
        model = model.resized(size)
    if task.classes != source.classes:
        model.reset_classifier(len(task.classes))
    crop = config.center_crop if "center_crop" in config.model_fields_set else steps.crop
    return ImageClassifier(model, task.classes, replace(steps, size=size, crop=crop))
