"""The model that a training starts from: new, pretrained, another run's, or the caller's."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from graphattn.core.layers.bias import PatternBias
from graphattn.errors import InputError, counted
from graphattn.vision.data.survey import Survey
from graphattn.vision.data.torch_datasets import TorchData
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models import PRESETS, baseline, huggingface
from graphattn.vision.models.base import Classifier
from graphattn.vision.models.parts import head_of
from graphattn.vision.models.store import (
    ImageClassifier,
    build_model,
    load_classifier,
    stated_input,
)
from graphattn.vision.training.preparation.task import Task
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import Config

# A model with no size of its own takes the data's, up to this side.
LARGEST_LAPTOP_SIDE = 64
LARGEST_BASELINE_SIDE = 224


def untrained(
    config: Config, options: dict[str, Any], task: Task, found: Survey
) -> ImageClassifier:
    size = config.img_size or _natural_size(options["name"], found.size)
    channels = config.channels or found.channels
    model = _build(config, options, task, size, channels)
    if config.seeding > 1 and isinstance(model, Classifier):
        _draw_by_name(model)
    preprocessing = Preprocessing(size, *found.moments[channels], config.center_crop)
    return ImageClassifier(model, task.classes, preprocessing)


def _build(
    config: Config, options: dict[str, Any], task: Task, size: tuple[int, int], channels: int
) -> Any:
    shape: dict[str, Any] = {
        "num_classes": len(task.classes),
        "img_size": size,
        "in_chans": channels,
    }
    return build_model(**options, **shape, backend=config.backend)


def _natural_size(name: str, own: tuple[int, int]) -> tuple[int, int]:
    if name in PRESETS and not name.endswith("_nano"):
        return PRESETS[name].img_size
    side = LARGEST_LAPTOP_SIDE if name in PRESETS else LARGEST_BASELINE_SIDE
    return own if max(own) <= side else (side, side)


def _draw_by_name(model: Classifier) -> None:
    """Draw each module's weights from the seed and its name, so that variants start alike."""
    seed = zlib.crc32(str(torch.initial_seed()).encode())
    for name, module in reversed([*model.named_modules()]):  # a parent has the last word
        torch.default_generator.manual_seed(zlib.crc32(name.encode(), seed))
        if isinstance(module, nn.Linear):
            model._initialise(module)
        elif not isinstance(module, nn.Conv2d | Classifier):
            getattr(module, "reset_parameters", bool)()


def published(
    config: Config, options: dict[str, Any], task: Task, reporter: Reporter
) -> ImageClassifier:
    """Downloaded weights with their normalisation, under a head of zeros."""
    name = options["name"]
    if not name.startswith((baseline.PREFIX, huggingface.PREFIX)):
        raise InputError(
            f"{name} has no published weights; pretrained takes a model such as timm/resnet18 or "
            "hf/facebook/dinov2-small, and --finetune starts from a run of your own"
        )
    source = baseline if name.startswith(baseline.PREFIX) else huggingface
    size, mean, std = source.expected_input(name)
    view = Preprocessing(config.img_size or size, mean, std, config.center_crop)
    if config.channels not in (None, view.channels):
        raise InputError(f"channels = {config.channels} contradicts {name}: it has {view.channels}")
    model = _build(config, options, task, view.size, view.channels)
    if lacking := model.load_pretrained():
        reporter.note(f"{name} lacks {counted(len(lacking), 'weight')}, such as {lacking[0]}.")
    for parameter in head_of(model).parameters():
        nn.init.zeros_(parameter)
    return ImageClassifier(model, task.classes, view)


def adopted(config: Config, module: nn.Module, task: Task, found: Survey) -> ImageClassifier:
    """The caller's module as it is, normalised as it was trained, or else as a Dataset is."""
    if config.finetune:
        raise InputError("finetune contradicts a module; give model=ga.load(RUN) and no finetune")
    if config.backend != "auto":
        raise InputError("backend cannot apply to a module; choose it where you make the module")
    stated = stated_input(module)
    trained = hasattr(module, "preprocessing") or config.pretrained
    if trained and "mean" in stated:
        view = Preprocessing.from_dict(stated)
        if config.channels not in (None, view.channels):
            raise InputError(f"channels = {config.channels} contradicts the model's preprocessing")
    else:
        first = next((m for m in module.modules() if isinstance(m, nn.Conv2d)), None)
        takes = stated.get("channels", first and first.in_channels)
        channels = config.channels or (takes if takes in (1, 3) else found.channels)
        floats = task.dataset.moments if isinstance(task.dataset, TorchData) else None
        mean, std = (each[:channels] for each in floats or found.moments[channels])
        own = {"size": _natural_size("", found.size)}
        view = Preprocessing.from_dict(own | stated | {"mean": mean, "std": std})
    crop = config.center_crop if "center_crop" in config.model_fields_set else view.crop
    view = replace(view, size=config.img_size or view.size, crop=crop)
    return ImageClassifier.adopt(module, task.classes, view)


def from_run(
    config: Config, run: str, options: dict[str, Any], task: Task, reporter: Reporter
) -> ImageClassifier:
    source = load_classifier(run, backend=config.backend)
    spec, steps = source.describe()["model"], source.preprocessing
    fixed = {
        "model.name": (options.get("name"), spec["name"]),
        "channels": (config.channels, steps.channels),
    }
    for setting, (wanted, actual) in fixed.items():
        if wanted not in (None, actual):
            raise InputError(f"{setting} = {wanted!r} contradicts finetune: {run} has {actual!r}")
    model: Any = source.model
    if options.keys() - {"name"}:
        try:
            model = _altered(source, options, config.backend, reporter)
        except InputError as error:
            raise InputError(f"cannot fine-tune {run} with {', '.join(options)}: {error}") from None
    size = config.img_size or steps.size
    if size != steps.size:
        model = model.resized(size)
    if task.classes != source.classes:
        model.reset_classifier(len(task.classes))
    crop = config.center_crop if "center_crop" in config.model_fields_set else steps.crop
    return ImageClassifier(model, task.classes, replace(steps, size=size, crop=crop))


def _altered(
    source: ImageClassifier, options: dict[str, Any], backend: str, reporter: Reporter
) -> nn.Module:
    """The model with other options. A table that belongs to the old graph starts afresh."""
    described = source.describe()
    if options.keys() & {"pattern", "graph"}:
        for replaced in ("pattern", "graph"):
            described["model"].pop(replaced, None)
    described["model"] |= options
    with torch.random.fork_rng(devices=[]):
        model = build_model(**described["model"], backend=backend)
    old, new = _tables(source.model), _tables(model)
    dropped, fresh = ({key for key, _ in these} for these in (old - new, new - old))
    weights = {key: value for key, value in source.model.state_dict().items() if key not in dropped}
    weights |= {key: model.get_parameter(key) for key in fresh}
    model = ImageClassifier.rebuild(described, weights, backend).model
    if fresh:
        reporter.note(f"Starting {counted(len(fresh), 'fresh bias table')} for the new graph.")
    if unused := dropped - fresh:
        reporter.note(f"Leaving out {counted(len(unused), 'table')} of the old graph.")
    return model


def _tables(model: Any) -> set[tuple[str, str]]:
    """The name of each table of a preset, with what gives its entries their meaning."""
    if not isinstance(model, Classifier):
        return set()
    spec = model.spec()
    graphs = repr([spec[option] for option in ("pattern", "graph", "bias")])
    meanings = {key: str(model.get_parameter(key).shape) for key in model.no_weight_decay()}
    for name, module in model.named_modules():
        if isinstance(module, PatternBias):
            meanings |= {key: graphs for key, _ in module.named_parameters(name)}
    return set(meanings.items())
