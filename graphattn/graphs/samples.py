"""The per-sample form: a dense graph for each sample and head."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from graphattn.errors import InputError
from graphattn.graphs.edges import check_weights, of_one_sample
from graphattn.graphs.graph import Dense, Graph


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SampleGraph(Graph):
    """Its subclasses supply `dense`."""

    per_sample: ClassVar[bool] = True

    def degrees(self, device: torch.device) -> tuple[Tensor, Tensor]:
        weights = self.to_dense()
        return weights.sum(-1), weights.sum(-2)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class DenseGraph(SampleGraph):
    exists: Tensor
    """Boolean `(batch or 1, heads or 1, update, sensor)`."""
    values: Tensor | None = None

    @property
    def home(self) -> torch.device:
        return self.exists.device

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph": self.exists}

    def dense(self, device: torch.device) -> Dense:
        return Dense(self.without_padding(self.exists), self.values)


def dense_graph(matrix: Tensor) -> Graph:
    matrix = torch.as_tensor(matrix)
    if not 2 <= matrix.ndim <= 4 or matrix.shape[-1] != matrix.shape[-2] or not matrix.shape[-1]:
        raise InputError(
            "a dense graph has shape (nodes, nodes), (batch, nodes, nodes) or "
            f"(batch, heads, nodes, nodes), got {tuple(matrix.shape)}"
        )
    shared = matrix.ndim == 2
    matrix = matrix[None] if shared else matrix
    matrix = matrix[:, None] if matrix.ndim == 3 else matrix
    values = None
    if matrix.dtype != torch.bool:
        values = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        # Reading values would stall a GPU and break a trace; there a negative entry is no edge.
        if type(values) is Tensor and values.is_cpu and not torch.compiler.is_compiling():
            check_weights(values)
    exists = matrix if values is None else values > 0
    graph = DenseGraph(nodes=matrix.shape[-1], exists=exists, values=values)
    return of_one_sample(graph, 0, 0) if shared else graph
