"""Importing this module adds graphattn's presets to timm.

Examples:
    >>> import timm, torch
    >>> import graphattn.timm
    >>> backbone = timm.create_model("pat_nano", features_only=True)
    >>> [tuple(features.shape) for features in backbone(torch.randn(1, 3, 32, 48))]
    [(1, 32, 16, 24), (1, 64, 8, 12), (1, 128, 4, 6)]
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.vision.backbone import Backbone, create_backbone
from graphattn.vision.models import PRESETS
from graphattn.vision.models.archive import is_archive
from graphattn.vision.models.baseline import import_timm
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.settings import PATSettings
from graphattn.vision.models.store import Origin, load_classifier

__all__: list[str] = []  # timm adds the presets' names

_registry = import_timm().models

default_cfgs = _registry.generate_default_cfgs(
    {
        name: {
            "input_size": (3, *settings.img_size),
            "num_classes": settings.num_classes,
            "interpolation": "bicubic",
            "classifier": "head",
        }
        for name, settings in PRESETS.items()
    }
)


def _run_in(file: str | Path | None, name: str) -> ImageClassifier | None:
    """The model in `file`, unless that holds bare weights, as timm's own scripts write them."""
    if file is None or not is_archive(Path(file)):
        return None
    run = load_classifier(file)
    if (stored := run.describe()["model"]["name"]) != name:
        raise InputError(f"{file} holds a {stored}, not a {name}")
    return run


def _settings_of(run: ImageClassifier, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's settings, but for those of its training and those that `given` replaces."""
    replaced = ("pattern", "graph") if given.keys() & {"pattern", "graph"} else ()
    left_out = ("name", "drop_path", "attention_dropout", *replaced)
    return {key: value for key, value in run.describe()["model"].items() if key not in left_out}


def _published(run: ImageClassifier, size: int | Sequence[int]) -> dict[str, Any]:
    """The run's preprocessing, as timm's transforms and scripts read it."""
    view = run.preprocessing
    return {
        "input_size": (view.channels, *((size, size) if isinstance(size, int) else size)),
        "mean": view.mean,
        "std": view.std,
        "crop_pct": view.crop,
        "crop_mode": "squash" if view.stretch else "center",
        "interpolation": view.resize,
        "num_classes": len(run.classes),
        "label_names": list(run.classes),
    }


def _resampled(run: Any, state: Mapping[str, Tensor], model: Backbone) -> Mapping[str, Tensor]:
    """The run's weights, with its position tables made for the size of `model`."""
    size = model.settings.img_size
    return state if size == run.model.settings.img_size else run.model.resized(size).state_dict()


def _entry_point(name: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, **options: Any) -> nn.Module:
        if pretrained and not options.get("pretrained_cfg_overlay"):
            raise InputError(
                f"{name} has no published weights; pass pretrained=False, or for a run of "
                "your own pretrained_cfg_overlay={'file': 'RUN/model.safetensors'}"
            )
        overlay = dict(options.get("pretrained_cfg_overlay") or {})
        if run := _run_in(overlay.get("file") if pretrained else None, name):
            options = _settings_of(run, options) | options
            options["pretrained_cfg_overlay"] = _published(run, options["img_size"]) | overlay
            options["pretrained_filter_fn"] = functools.partial(_resampled, run)
        preset = PRESETS[name]
        levels = len(preset.depths) if isinstance(preset, PATSettings) else 3
        levels = len(options["depths"]) if "depths" in options else levels
        features = {"feature_cls": "getter", "out_indices": min(levels, options.get("depth", 9))}
        maker = functools.partial(create_backbone, name)
        model: nn.Module = _registry.build_model_with_cfg(
            maker, name, pretrained, feature_cfg=features, **options
        )
        if run:
            Origin.of(overlay["file"]).mark(model)
        return model

    create.__name__ = create.__qualname__ = name
    return create


def _load_checkpoint(model: nn.Module, path: str | Path, *args: Any, **named: Any) -> Any:
    """timm's step for `checkpoint_path=`, which alone would take only the tensors from a run.

    The model is built by then, so other settings than the run's are refused.
    """
    if isinstance(model, Backbone) and (run := _run_in(path, model.name)):
        own, stored = model.spec(), _settings_of(run, {})
        if unlike := [f"{key}={value!r}" for key, value in stored.items() if own[key] != value]:
            raise InputError(
                f"{path} was trained with {', '.join(unlike)}; to build the model from the file, "
                f"pass pretrained=True, pretrained_cfg_overlay={{'file': {str(path)!r}}}"
            )
        vars(model)["pretrained_cfg"].update(_published(run, model.settings.img_size))
        Origin.of(path).mark(model)
    return _registry.load_checkpoint(model, path, *args, **named)


_registry._factory.load_checkpoint = _load_checkpoint
globals().update({name: _registry.register_model(_entry_point(name)) for name in PRESETS})
