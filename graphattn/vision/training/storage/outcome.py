"""What a training gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from graphattn.vision.models.store import load


@dataclass(frozen=True)
class Outcome:
    """A finished training.

    Attributes:
        history: The lines of `metrics.jsonl`.
        split: What they were measured on: `validation` or `test`.
        kept: The epoch that `model.safetensors` holds, from 1.
        lead: Whether this is the first of the training's processes.
        module: The caller's own model, if that is what was trained.
    """

    folder: Path
    history: list[dict[str, Any]]
    split: str
    kept: int
    lead: bool = True
    module: nn.Module | None = field(default=None, repr=False, compare=False)

    @cached_property
    def model(self) -> nn.Module:
        """The kept epoch's model, as `load` gives it."""
        return load(self.folder, model=self.module)

    @property
    def best(self) -> Mapping[str, Any]:
        """That epoch's metrics: the best on a validation split, the last on a test split."""
        return self.history[self.kept - 1]
