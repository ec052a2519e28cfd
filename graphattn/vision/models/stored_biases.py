"""The position biases of a stored model whose graph comes from a user's builder.

Its settings do not say whether such a layer has one, and the builder that was registered for the
run may not either. The weights do.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.core.forms.base import Form, Grid
from graphattn.core.graphs.builders.heads import Heads, by_head
from graphattn.core.layers.attention import GraphAttention
from graphattn.core.layers.bias import LearnedBias


class StoredBias(LearnedBias):
    """A `"pair"` bias for whatever pattern the builder lays."""

    def __init__(self, tables: list[Tensor]) -> None:
        super().__init__("pair", "")
        self.tables = nn.ParameterList(torch.zeros(table.shape) for table in tables)

    def fits(self, form: Form) -> bool:
        return form.pattern is not None

    def forward(self, form: Form, grid: Grid) -> list[Tensor]:
        return list(self.tables)


def make_stored_biases(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a new `model` just the tables that `weights` has for its users' builders."""
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, GraphAttention) or layer.builder is None:
            continue
        builders = by_head(layer.builder)
        if layer.bias_kind != "auto" or all(map(_is_built_in, builders)):
            continue
        if isinstance(layer.builder, Heads):
            made: Any = layer.bias or [None] * len(builders)
            each = [
                bias if _is_built_in(builder) else _stored(bias, f"{name}.bias.{head}", weights)
                for head, (builder, bias) in enumerate(zip(builders, made, strict=True))
            ]
            layer.bias = None if each.count(None) == len(each) else nn.ModuleList(each)
        else:
            layer.bias = _stored(layer.bias, f"{name}.bias", weights)
        layer.bias_kind = "stored"


def _is_built_in(builder: nn.Module) -> bool:
    return type(builder).__module__.startswith("graphattn.")


def _stored(made: nn.Module | None, name: str, weights: Mapping[str, Tensor]) -> Any:
    count = sum(key.startswith(f"{name}.tables.") for key in weights)
    if not count:
        return None
    return made or StoredBias([weights[f"{name}.tables.{index}"] for index in range(count)])
