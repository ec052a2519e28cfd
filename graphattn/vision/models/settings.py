"""The settings of each model family. All are plain data, so that a checkpoint can hold them.

A stored model lacks the settings that are newer than it, and takes them from its preset. So a new
setting must leave every existing preset as it was.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphattn.core.forms.ranked import SYMMETRIES
from graphattn.core.graphs.builders.stored import graph_data
from graphattn.core.operators import OPERATORS
from graphattn.errors import InputError, check_choice, check_count, check_probability
from graphattn.patterns.loading import as_pattern
from graphattn.support.registry import Named

READOUTS = ("multi", "seq", "mean", "max")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What both families have. `docs/models.md` describes each field."""

    num_classes: int
    img_size: tuple[int, int]
    in_chans: int = 3
    width: int
    mlp_ratio: int
    op: Named
    pattern: tuple[Named, ...] = ()
    graph: tuple[Named, ...] = ()
    bias: str = "auto"
    drop_path: float = 0.0
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        check_count("num_classes", self.num_classes, 0)
        for name in ("in_chans", "width", "mlp_ratio"):
            check_count(name, getattr(self, name))
        for name in ("drop_path", "attention_dropout"):
            self._set(name, check_probability(name, getattr(self, name)))
        size = (
            _each(self.img_size) if isinstance(self.img_size, list | tuple) else [self.img_size] * 2
        )
        if len(size) != 2:
            raise InputError(f"img_size is a number or (height, width), got {self.img_size!r}")
        self._set("img_size", tuple(check_count("img_size", side) for side in size))
        self._set("op", OPERATORS.stored(self.op))
        self._set("bias", self.bias or "none")
        self._set("pattern", tuple(_pattern_data(pattern) for pattern in _each(self.pattern)))
        self._set("graph", tuple(_graph_data(graph) for graph in _each(self.graph)))
        if self.pattern and self.graph:
            raise InputError("give pattern or graph, not both: graph replaces the whole builder")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _counts(self, name: str) -> None:
        self._set(name, tuple(check_count(name, count) for count in _each(getattr(self, name))))

    def _check_layers(self, layers: int) -> None:
        for name in ("pattern", "graph"):
            if len(getattr(self, name)) > layers:
                raise InputError(
                    f"{name} lists {len(getattr(self, name))} layers but the model has "
                    f"{layers} that take one"
                )


@dataclass(frozen=True, kw_only=True)
class GHASettings(Settings):
    depth: int
    heads: int
    stem_kernel: int
    stem_stride: int
    stem_channels: tuple[int, ...] = ()
    """The channels between the tokenizer's stages."""
    op: Named = "gat"
    symmetrize: str = "all"
    weights: str = "attention"
    calibrate: bool = True
    readout: str = "multi"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("depth", "heads", "stem_kernel", "stem_stride"):
            check_count(name, getattr(self, name))
        self._counts("stem_channels")
        self._check_layers(self.depth)
        check_choice("symmetrize", self.symmetrize, SYMMETRIES)
        check_choice("weights", self.weights, ("attention", "binary"))
        check_choice("readout", self.readout, READOUTS)
        if not isinstance(self.calibrate, bool):
            raise InputError(f"calibrate must be true or false, got {self.calibrate!r}")
        for name in ("symmetrize", "weights", "calibrate"):
            if self.graph and getattr(self, name) != getattr(GHASettings, name):
                raise InputError(f"{name} is a setting of the Top-k graph, which graph replaces")


@dataclass(frozen=True, kw_only=True)
class PATSettings(Settings):
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    patch: int = 4
    stem: str = "patch"
    pattern_stages: int = 2
    op: Named = "dot"
    mlp_ratio: int = 4
    full_bias: str = "auto"
    """The position bias of the full-attention stages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counts("depths")
        self._counts("heads")
        check_choice("stem", self.stem, ("patch", "conv"))
        if check_count("patch", self.patch) % 2 and self.stem == "conv":
            raise InputError(f"stem='conv' needs an even patch, got {self.patch}")
        stages = len(self.depths)
        if len(self.heads) != stages or check_count("pattern_stages", self.pattern_stages) > stages:
            raise InputError(
                f"depths has {stages} stages, so heads needs {stages} numbers and pattern_stages "
                f"is at most {stages}, got {self.heads} and {self.pattern_stages}"
            )
        self._check_layers(sum(self.depths[: self.pattern_stages]))
        check_choice("full_bias", self.full_bias, ("auto", "pair", "relative", "none"))


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _pattern_data(value: object) -> Any:
    if isinstance(value, list | tuple):  # one for each head
        return [_pattern_data(each) for each in value]
    pattern = as_pattern(value)
    if pattern.ndim != 2:
        raise InputError(f"an image model needs a 2-D pattern, got a {pattern.ndim}-D one")
    return pattern.to_dict()


def _graph_data(graph: object) -> Any:
    if isinstance(graph, list | tuple):  # one for each head
        return [_graph_data(each) for each in graph]
    data = graph_data(graph)
    for part in (data, data.get("within")) if isinstance(data, Mapping) else ():
        if isinstance(part, Mapping) and "kernels" in part:
            _pattern_data(part)
    return data
