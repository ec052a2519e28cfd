"""Small calls that compile to the same kernels as a user's call, for the first-use check."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from graphattn.core.backends.call import Call

BATCH, HEADS = 2, 2

Draw = Callable[..., Tensor]
"""`draw(*shape, features=False)`: a random tensor whose gradient the check compares."""

Fields = list[tuple[int | str, ...]]


class Case(Protocol):
    """A small call that stands for all those which compile to the same kernels."""

    @staticmethod
    def fields_like(call: Call) -> Fields:
        """The fields of the cases that stand for `call`, as constants to `torch.compile`.

        They hold what the kernels are compiled for, and so no number of nodes.
        """

    def title(self) -> str: ...

    def call(self, draw: Draw) -> Call: ...


@runtime_checkable
class Choosing(Protocol):
    """A case for kernels that choose a graph, and so serve no `Call`."""

    def title(self) -> str: ...

    def choices(self, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """What the kernels choose, and what torch does."""


def features(draw: Draw, nodes: int, *dims: int) -> list[Tensor]:
    """A tensor for each of `dims`, laid out as a layer's `q`, `k` and `v` are."""
    return [draw(BATCH, nodes, HEADS, dim, features=True).transpose(1, 2) for dim in dims]
