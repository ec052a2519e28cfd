"""Importing this module adds graphattn's presets to timm.

Examples:
    >>> import timm, torch
    >>> import graphattn.timm
    >>> backbone = timm.create_model("pat_nano", features_only=True)
    >>> [tuple(features.shape) for features in backbone(torch.randn(1, 3, 32, 48))]
    [(1, 32, 16, 24), (1, 64, 8, 12), (1, 128, 4, 6)]
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from graphattn.errors import InputError
from graphattn.interop.backbone import create_backbone
from graphattn.models import PRESETS
from graphattn.models.baseline import import_timm
from graphattn.models.settings import PATSettings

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


def _entry_point(name: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, **options: Any) -> nn.Module:
        if pretrained and not options.get("pretrained_cfg_overlay"):
            raise InputError(
                f"{name} has no published weights; pass pretrained=False, and for a run of "
                "your own checkpoint_path='RUN/model.safetensors'"
            )
        preset = PRESETS[name]
        levels = len(preset.depths) if isinstance(preset, PATSettings) else 3
        levels = len(options["depths"]) if "depths" in options else levels
        features = {"feature_cls": "getter", "out_indices": min(levels, options.get("depth", 9))}
        maker = functools.partial(create_backbone, name)
        model: nn.Module = _registry.build_model_with_cfg(
            maker, name, pretrained, feature_cfg=features, **options
        )
        return model

    create.__name__ = create.__qualname__ = name
    return create


globals().update({name: _registry.register_model(_entry_point(name)) for name in PRESETS})
