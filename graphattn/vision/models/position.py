"""A learned position table."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graphattn.core.tensors.resampling import resample
from graphattn.core.tensors.tracing import pinned


class PositionTable(nn.Module):
    """Adds a vector to each cell of `(batch, height, width, dim)`; resampled for other grids."""

    def __init__(self, grid: tuple[int, ...], dim: int) -> None:
        super().__init__()
        self.grid = grid
        self.table = nn.Parameter(torch.empty(*grid, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=0.2)

    def tables_for(self, grid: Sequence[int]) -> dict[str, Tensor]:
        table = resample(self.table.flatten(0, 1), self.grid, grid, axis=0)
        return {"table": table.unflatten(0, tuple(grid))}

    def forward(self, x: Tensor) -> Tensor:
        return x + self.tables_for(pinned(x.shape[1:3]))["table"]
