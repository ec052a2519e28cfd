"""The first-use check's case for the kernels of a routed graph's choice."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.routed import Question
from graphattn.core.backends.torch import routing as plain_routing
from graphattn.core.backends.triton import routing
from graphattn.core.forms.routed import tiles_of

_GRID, _SIZE, _PICKS = (9, 17), 20, 2


class RoutingCase(NamedTuple):
    dim: int

    def title(self) -> str:
        return f"routing (head size {self.dim})"

    def choices(self, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        nodes, generator = 1 + _GRID[0] * _GRID[1], torch.Generator().manual_seed(0)
        x = torch.randn(2, 1, nodes, 2, self.dim, generator=generator).to(device).transpose(2, 3)
        mask = torch.arange(nodes, device=device)[None] % 7 != 3
        rest = mask, mask, tiles_of(_GRID, 1, device)[0], 1, _SIZE
        found, expected = (
            [members.sort().values.double(), ranking[..., :_PICKS].sort().values.double()]
            for members, ranking in (
                routing.choose(Question(x[0], x[1], *rest)),
                plain_routing.choose(Question(x[0].double(), x[1].double(), *rest)),
            )
        )
        return found, expected
