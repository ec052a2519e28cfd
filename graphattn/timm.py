"""Importing this module adds graphattn's presets to timm.

Examples:
    >>> import timm, torch
    >>> import graphattn.timm
    >>> backbone = timm.create_model("pat_nano", features_only=True)
    >>> [tuple(features.shape) for features in backbone(torch.randn(1, 3, 32, 48))]
    [(1, 32, 16, 24), (1, 64, 8, 12), (1, 128, 4, 6)]
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.vision.backbone import create_backbone
from graphattn.vision.models import PRESETS
from graphattn.vision.models.archive import is_archive
from graphattn.vision.models.baseline import import_timm
from graphattn.vision.models.settings import PATSettings
from graphattn.vision.models.store import ImageClassifier, load_classifier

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


def _checkpoint_path() -> str | Path | None:
    """`timm.create_model`'s. It loads the tensors itself, and tells a model nothing of the file."""
    caller = inspect.unwrap(import_timm().create_model).__code__
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is caller)
    return next((frame.f_locals.get("checkpoint_path") for frame in frames), None)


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


def _published(run: ImageClassifier, options: Mapping[str, Any]) -> dict[str, Any]:
    """The run's preprocessing, as timm's transforms and scripts read it."""
    view, size = run.preprocessing, options["img_size"]
    return {
        "input_size": (view.channels, *((size, size) if isinstance(size, int) else size)),
        "mean": view.mean,
        "std": view.std,
        "crop_pct": view.crop,
        "num_classes": len(run.classes),
        "label_names": list(run.classes),
    }


def _create(name: str, run: ImageClassifier | None, **options: Any) -> nn.Module:
    """At another size than the run's, the model resamples the first weights that it is given."""
    model = create_backbone(name, **options)
    source: Any = run and run.model
    if source and source.settings.img_size != model.settings.img_size:
        resampled = source.resized(model.settings.img_size).state_dict()

        def load_once(state: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
            del vars(model)["load_state_dict"]
            fitted = {key: resampled.get(key, state[key]) for key in state}
            return model.load_state_dict(fitted, *args, **kwargs)

        vars(model)["load_state_dict"] = load_once
    return model


def _entry_point(name: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, **options: Any) -> nn.Module:
        if pretrained and not options.get("pretrained_cfg_overlay"):
            raise InputError(
                f"{name} has no published weights; pass pretrained=False, and for a run of "
                "your own checkpoint_path='RUN/model.safetensors'"
            )
        overlay = dict(options.get("pretrained_cfg_overlay") or {})
        run = _run_in(overlay.get("file") if pretrained else _checkpoint_path(), name)
        if run:
            options = _settings_of(run, options) | options
            overlay = _published(run, options) | overlay
            options["pretrained_cfg_overlay"] = overlay
        preset = PRESETS[name]
        levels = len(preset.depths) if isinstance(preset, PATSettings) else 3
        levels = len(options["depths"]) if "depths" in options else levels
        features = {"feature_cls": "getter", "out_indices": min(levels, options.get("depth", 9))}
        maker = functools.partial(_create, name, run)
        model: nn.Module = _registry.build_model_with_cfg(
            maker, name, pretrained, feature_cfg=features, **options
        )
        return model

    create.__name__ = create.__qualname__ = name
    return create


globals().update({name: _registry.register_model(_entry_point(name)) for name in PRESETS})
