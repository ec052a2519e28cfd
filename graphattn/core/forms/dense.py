"""The dense form: a matrix for each sample and head."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from graphattn.core.forms.base import Form, Matrices
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.precision import widened


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dense(Form):
    """`values` is shaped as `exists`, or lacks its axis of heads."""

    kind: ClassVar[str] = "dense"

    exists: Tensor
    """Boolean `(batch or 1, heads or 1, update, sensor)`."""
    picked_among: float | Tensor = 1.0

    @property
    def home(self) -> torch.device:
        return (self.exists if self.values is None else self.values).device

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph": self.exists.to(self.home)}

    def matrices(self, device: torch.device) -> Matrices:
        weights = self.values
        if weights is not None:
            weights = (
                widened(weights if weights.ndim == 4 else weights[:, None]).to(device).clamp(min=0)
            )
        return Matrices(self.without_padding(self.exists.to(device)), weights)

    def candidates(self) -> float | Tensor:
        return self.picked_among

    def of_head(self, head: int, heads: int) -> Form:
        values = self.values
        if values is not None and values.ndim == 4:
            values = one_head(values, head, heads)
        return dataclasses.replace(self, exists=one_head(self.exists, head, heads), values=values)

    def with_self_loops(self) -> Form:
        return looped(self)


def looped(form: Form) -> Dense:
    """Any form as matrices, with the self-loops that it lacks at weight 1."""
    exists, weights = form.matrices(form.home)
    added = torch.eye(form.updates, dtype=torch.bool, device=form.home) & ~exists
    values = None if weights is None else torch.where(added, 1, weights)
    return Dense(
        **form.sides(), exists=exists | added, values=values, picked_among=form.candidates()
    )
