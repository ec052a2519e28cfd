"""Nearest neighbours, held as the points until the padding is known."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.forms.search import Search
from graphattn.core.forms.tiles import Tiles, chosen
from graphattn.core.tensors.caching import Plans


class Nearest(NamedTuple):
    update_points: Tensor
    """`(batch, nodes, axes)`, in float32 or better and without gradient."""
    sensor_points: Tensor | None
    """None if they are the same points, each of which then picks itself first."""
    search: Search
    plans: Plans
    """Where it keeps what it found, for an operator's further calls and for other layers."""
    self_loops: bool = False
    """Whether a node that is not among its own picks hears itself too."""

    def tensor(self) -> Tensor:
        return self.update_points[:, None]

    def tiles(self, form: Form) -> Tiles:
        """One for each node."""
        heard = self.plans.get("search", lambda: self._found(form))[:, None]
        node = torch.arange(form.updates, device=heard.device)
        own, keys = node[form.global_tokens :, None], [heard]
        if self.self_loops:
            keys.append(torch.where((heard == own).any(-1, keepdim=True), -1, own))
        return chosen(form, own, node.roll(form.global_tokens), keys)

    def _found(self, form: Form) -> Tensor:
        """`(batch, updates, picks)` sensors for the nodes after the global tokens; −1 is none."""
        leaders = form.global_tokens
        sensors = None if self.sensor_points is None else self.sensor_points[:, leaders:]
        real = None if form.sensor_mask is None else form.sensor_mask[:, leaders:]
        found = self.search.run(self.update_points[:, leaders:], sensors, real)
        return torch.where(found < 0, found, found + leaders) if leaders else found
