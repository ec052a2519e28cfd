"""A graph for each head. A primitive runs each head on its own form."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from graphattn.core.forms.base import Form, Matrices
from graphattn.core.forms.blocks import lay_out
from graphattn.core.forms.edges import earlier
from graphattn.core.tensors.caching import planned


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PerHead(Form):
    """If the batch shares them all, its edge list is their union. A head ignores the others'."""

    layout: ClassVar[str] = "heads"

    forms: tuple[Form, ...]

    @property
    def parts(self) -> tuple[Form, ...]:
        forms = [form.with_masks(self.update_mask, self.sensor_mask) for form in self.forms]
        return tuple(dataclasses.replace(f, apart=True) if self.apart else f for f in forms)

    @property
    def shared(self) -> bool:
        return all(form.shared for form in self.forms)

    @property
    def home(self) -> torch.device:
        homes = [form.home for form in self.parts]
        return next((home for home in homes if home.type != "cpu"), homes[0])

    @property
    def causal(self) -> bool:
        return all(form.causal for form in self.forms)

    @property
    def origin(self) -> object:
        return tuple(form.origin for form in self.forms)

    def batch_tensors(self) -> dict[str, Tensor]:
        tensors = super().batch_tensors()
        for head, form in enumerate(self.forms):
            tensors |= {f"{name} of head {head}": x for name, x in form.batch_tensors().items()}
        return tensors

    def of_head(self, head: int, heads: int) -> Form:
        return self.parts[head]

    def with_self_loops(self) -> Form:
        return dataclasses.replace(self, forms=tuple(f.with_self_loops() for f in self.parts))

    def matrices(self, device: torch.device) -> Matrices:
        each = [form.matrices(device) for form in self.parts]
        exists = join_heads([own.exists for own in each], 2)
        if all(own.weights is None for own in each):
            return Matrices(exists, None)
        weights = [own.exists.float() if own.weights is None else own.weights for own in each]
        return Matrices(exists, join_heads(weights, 2))

    def candidates(self) -> float | Tensor:
        if self.shared:
            return 1.0
        one = torch.ones(1, 1, device=self.home)
        return join_heads([one * form.candidates() for form in self.parts], 2)

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        sensor, update, *_ = self._union(device)
        return sensor, update

    def edge_numbers(self, device: torch.device) -> tuple[Tensor, ...]:
        """For each head, where its own edges stand in `edge_list`."""
        return self._union(device)[2:]

    def edge_weights(self, device: torch.device) -> Tensor:
        """`(batch or 1, heads, edges)`: 0 where a head lacks the edge."""
        each = [form.edge_weights(device) for form in self.forms]
        return self.on_union(
            [
                torch.ones(len(numbers), device=device) if own is None else own
                for own, numbers in zip(each, self.edge_numbers(device), strict=True)
            ]
        )

    def on_union(self, each: Sequence[Tensor]) -> Tensor:
        """From each head's values on its own edges to `(batch, heads, edges)`."""
        sensor, _, *numbers = self._union(each[0].device)
        spread = [
            own.new_zeros(*own.shape[:-1], len(sensor)).index_copy(-1, number, own)
            for own, number in zip(each, numbers, strict=True)
        ]
        return join_heads(spread, 1)

    def _union(self, device: torch.device) -> tuple[Tensor, ...]:
        if all(form.pattern is not None for form in self.forms):
            return _union_of_patterns(self.origin, device)
        return _union(self.forms, device)


def _union(forms: Sequence[Form], device: torch.device) -> tuple[Tensor, ...]:
    """The sensors and the updates of all the edges, and where each form's stand among them."""
    sensors = forms[0].sensors
    lists = [form.edge_list(device) for form in forms]
    codes = [update * sensors + sensor for sensor, update in lists]
    joined, numbers = torch.unique(torch.cat(codes), return_inverse=True)
    repeat = torch.cat([earlier(*ends) for ends in lists])
    copies = torch.zeros_like(joined).scatter_reduce(0, numbers, repeat + 1, "amax")
    joined = joined.repeat_interleave(copies)
    numbers = (copies.cumsum(0) - copies)[numbers] + repeat
    return joined % sensors, joined // sensors, *numbers.split([len(own) for own in codes])


@planned
def _union_of_patterns(each: object, device: torch.device) -> tuple[Tensor, ...]:
    assert isinstance(each, tuple)
    union = _union([lay_out(*laid) for laid in each], torch.device("cpu"))
    return tuple(table.to(device) for table in union)


def join_heads(each: Sequence[Tensor], own_axes: int) -> Tensor:
    """One tensor for each head, with or without `(batch, 1)` before its own axes, as one."""
    whole = [x[(None,) * (own_axes + 2 - x.ndim)] for x in each]
    return torch.cat(torch.broadcast_tensors(*whole), dim=1)
