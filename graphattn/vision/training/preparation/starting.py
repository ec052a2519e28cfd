"""The model that a training starts from: new, pretrained, another run's, or the caller's."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from graphattn.core.layers.bias import PatternBias
from graphattn.errors import InputError, counted
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models import PRESETS, baseline, huggingface
from graphattn.vision.models.base import Classifier
from graphattn.vision.models.classifier import ImageClassifier, build_model
from graphattn.vision.models.declared import Declared, declared_classes, declared_input
from graphattn.vision.models.parts import output_for
from graphattn.vision.models.store import load_classifier
from graphattn.vision.training.preparation.inputs import choose_input, gives_floats
from graphattn.vision.training.preparation.task import Task
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import Config

Steps = Mapping[str, Any]  # the caller's `preprocessing`

# A model with no size of its own takes the data's, up to this side.
LARGEST_LAPTOP_SIDE = 64
LARGEST_BASELINE_SIDE = 224


def untrained(config: Config, options: dict[str, Any], task: Task, given: Steps) -> ImageClassifier:
    size = _natural_size(options["name"], task.survey.size)
    view = choose_input(config, task, Declared({"size": size}), given)
    model = _build(config, options, task, view)
    if isinstance(model, Classifier):
        _draw_by_name(model)
    return ImageClassifier(model, task.classes, view)


def _build(config: Config, options: dict[str, Any], task: Task, view: Preprocessing) -> Any:
    sizes = {"num_classes": len(task.classes), "img_size": view.size, "in_chans": view.channels}
    settings: dict[str, Any] = options | sizes
    return build_model(**settings, backend=config.backend)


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
    config: Config, options: dict[str, Any], task: Task, given: Steps, reporter: Reporter
) -> ImageClassifier:
    """Downloaded weights with their normalisation, under a head of zeros."""
    name = options["name"]
    if not name.startswith((baseline.PREFIX, huggingface.PREFIX)):
        raise InputError(
            f"{name} has no published weights; pretrained takes a model such as timm/resnet18 or "
            "hf/facebook/dinov2-small, and --finetune starts from a run of your own"
        )
    source = baseline if name.startswith(baseline.PREFIX) else huggingface
    view = choose_input(config, task, Declared(source.expected_input(name), True), given)
    classifier = ImageClassifier(model := _build(config, options, task, view), task.classes, view)
    if lacking := model.load_pretrained():
        reporter.note(f"{name} lacks {counted(len(lacking), 'weight')}, such as {lacking[0]}.")
    for parameter in () if classifier.head is None else classifier.head.parameters():
        nn.init.zeros_(parameter)
    return classifier


def adopted(config: Config, module: nn.Module, task: Task, given: Steps) -> ImageClassifier:
    """The caller's module as it is, with the input that it or its backbone declares."""
    if config.finetune:
        raise InputError("finetune contradicts a module; give model=ga.load(RUN) and no finetune")
    if config.backend != "auto":
        raise InputError("backend cannot apply to a module; choose it where you make the module")
    declared = declared_input(module)
    steps, found = dict(declared.steps), task.survey
    backbone = declared.pretrained or (config.pretrained and "mean" in steps)
    own = not (backbone or isinstance(module, Classifier))
    as_given = own and gives_floats(task)
    if "size" not in steps or declared.nested or (as_given and declared.any_size):
        steps["size"] = found.size if gives_floats(task) else _natural_size("", found.size)
    size = config.img_size or given.get("size") or steps["size"]
    if declared.nested and "mean" in steps and not _runs(module, len(steps["mean"]), size):
        steps = {"size": steps["size"]}  # it makes its backbone's input from other bands
    if not steps.keys() & {"channels", "mean"} and len(found.moments) > 1:
        either = (found.channels, 4 - found.channels)  # the data's, or else grey for colour
        steps["channels"] = next((n for n in either if _runs(module, n, size)), found.channels)
    declared = replace(declared, steps=steps, pretrained=declared.pretrained or config.pretrained)
    view = choose_input(config, task, declared, given, own)
    named = declared_classes(module, len(task.classes)) or ()
    return ImageClassifier.adopt(
        module, named if {*named} == {*task.classes} else task.classes, view
    )


@torch.no_grad()
def _runs(module: nn.Module, channels: int, size: Any) -> bool:
    with suppress(RuntimeError, ValueError, AssertionError):
        output_for(module, torch.zeros(1, channels, *np.broadcast_to(size, 2).tolist()))
        return True
    return False


def from_run(
    config: Config, run: str, options: dict[str, Any], task: Task, given: Steps, reporter: Reporter
) -> ImageClassifier:
    source = load_classifier(run, backend=config.backend)
    spec, steps = source.describe()["model"], source.preprocessing
    names = (spec["name"], getattr(source.model, "_source", None))
    if options.get("name") not in (None, *names):
        raise InputError(
            f"model.name = {options['name']!r} contradicts finetune: {run} has {spec['name']!r}"
        )
    view = choose_input(config, task, Declared(asdict(steps), pretrained=True), given)
    model: Any = source.model
    if options.keys() - {"name"}:
        try:
            model = _altered(source, options, config.backend, reporter)
        except InputError as error:
            raise InputError(f"cannot fine-tune {run} with {', '.join(options)}: {error}") from None
    if view.size != steps.size:
        model = model.resized(view.size)
    if {*task.classes} == {*source.classes}:
        return ImageClassifier(model, source.classes, view)
    model.reset_classifier(len(task.classes))
    return ImageClassifier(model, task.classes, view)


def _altered(
    source: ImageClassifier, options: dict[str, Any], backend: str, reporter: Reporter
) -> nn.Module:
    """The model with other options. A table that belongs to the old graph starts afresh."""
    described = source.describe()
    if options.keys() & {"pattern", "graph"}:
        for replaced in ("pattern", "graph", "conversion"):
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
