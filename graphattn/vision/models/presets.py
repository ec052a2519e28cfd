"""The presets, and making a model from one."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from graphattn.errors import check_choice
from graphattn.patterns import Pattern
from graphattn.patterns.loading import load_pattern
from graphattn.vision.models.base import Classifier
from graphattn.vision.models.gha import GHA
from graphattn.vision.models.pat import PAT
from graphattn.vision.models.settings import GHASettings, PATSettings, Settings


def _gha_7_3(heads: int) -> GHASettings:
    return GHASettings(
        num_classes=10,
        img_size=(32, 32),
        width=64 * heads,
        heads=heads,
        depth=7,
        mlp_ratio=2,
        stem_kernel=3,
        stem_stride=1,
    )


def _gha_14_7(heads: int) -> GHASettings:
    deep = replace(_gha_7_3(heads), num_classes=1000, img_size=(224, 224), depth=14, mlp_ratio=4)
    return replace(deep, stem_kernel=7, stem_stride=2, stem_channels=(64,))


def _pat(heads: int, drop_path: float) -> PATSettings:
    return PATSettings(
        num_classes=1000,
        img_size=(224, 224),
        width=32 * heads,
        heads=(heads, 2 * heads, 4 * heads, 8 * heads),
        depths=(1, 1, 15, 2),
        drop_path=drop_path,
    )


PRESETS: dict[str, Settings] = {
    "gha_nano": replace(_gha_7_3(heads=2), width=64, depth=4, stem_channels=(32,)),
    "gha_s_7_3": _gha_7_3(heads=3),
    "gha_b_7_3": _gha_7_3(heads=6),
    "gha_s_14_7": _gha_14_7(heads=3),
    "gha_b_14_7": _gha_14_7(heads=6),
    "pat_nano": PATSettings(
        num_classes=10,
        img_size=(32, 32),
        patch=2,
        stem="conv",
        width=32,
        heads=(2, 4, 4),
        depths=(1, 2, 1),
        mlp_ratio=2,
    ),
    "pat_s": _pat(heads=3, drop_path=0.3),
    "pat_b": _pat(heads=4, drop_path=0.5),
}


def preset_name(name: str) -> str:
    """The preset that `name` spells: `GHA-S-7/3` is `gha_s_7_3`."""
    spelled = re.sub(r"[-/ ]", "_", str(name).strip().lower())
    check_choice("model", spelled if spelled in PRESETS else name, PRESETS)
    return spelled


def pattern_data(pattern: object) -> object:
    """A pattern, or one a layer, in a form that needs no file of the user's."""
    if isinstance(pattern, list | tuple):
        return [pattern_data(each) for each in pattern]
    if isinstance(pattern, str | Path):
        pattern = load_pattern(str(pattern))
    return pattern.to_dict() if isinstance(pattern, Pattern) else pattern


def graph_data(**given: Any) -> list[Any]:
    """The `pattern` or the `graph` of each layer, as JSON holds it."""
    plain = Settings(num_classes=0, img_size=(1, 1), width=1, mlp_ratio=1, op="dot", **given)
    graphs: list[Any] = json.loads(json.dumps(plain.pattern or plain.graph))
    return graphs


def create_model(
    name: str,
    *,
    num_classes: int | None = None,
    img_size: int | Sequence[int] | None = None,
    in_chans: int = 3,
    backend: str = "auto",
    **options: Any,
) -> Classifier:
    """An untrained image classifier that maps `(batch, in_chans, height, width)` to logits.

    Args:
        name: A preset, as `graphattn models` lists them. `GHA-S-7/3` and `pat-s` work too.
        num_classes: The number of logits; 0 gives the pooled features. By default the preset's.
        img_size: The size that position tables are made for. Other sizes work, by resampling.
        in_chans: The number of image channels.
        backend: As in `attention`.
        **options: The settings of the model's family, such as `pattern`, `op`, `symmetrize` or
            `readout`. An unknown one is refused with the list. A `pattern` may be a text file or
            `file.py:object`.

    Examples:
        >>> import torch, graphattn as ga
        >>> model = ga.create_model("pat_nano", num_classes=5, pattern=["window", "shifted_window"])
        >>> model(torch.randn(2, 3, 32, 40)).shape
        torch.Size([2, 5])
    """
    if "pattern" in options:
        options["pattern"] = pattern_data(options["pattern"])
    sizes = {"num_classes": num_classes, "img_size": img_size, "in_chans": in_chans}
    return from_settings(name, backend=backend, **sizes, **options)


def from_settings(name: str, *, backend: str = "auto", **options: Any) -> Classifier:
    """`create_model` for stored settings, which must not get a file read or its code run."""
    name = preset_name(name)
    for option in options:
        check_choice(f"{name} option", option, [f.name for f in fields(PRESETS[name])])
    changes: dict[str, Any] = {
        key: value for key, value in options.items() if value is not None or key == "bias"
    }
    settings = replace(PRESETS[name], **changes)
    if isinstance(settings, GHASettings):
        return GHA(name, settings, backend)
    assert isinstance(settings, PATSettings)
    return PAT(name, settings, backend)
