"""The builder of GHA-ViT's Top-k graph, and its learned calibration."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.picking import check_amount
from graphattn.core.forms.ranked import MAX_NODES, SYMMETRIES, Ranked
from graphattn.core.graphs.builders.arguments import check_scores
from graphattn.core.graphs.builders.fixed import Tiled
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.precision import autocast
from graphattn.core.tensors.resampling import resample_pairs
from graphattn.errors import InputError, by, check_choice
from graphattn.patterns import Pattern
from graphattn.patterns.limits import check_grid, check_limit
from graphattn.patterns.loading import as_pattern


class TopK(nn.Module):
    """GHA-ViT's graph: each node hears the nodes with its largest scores `q·k`.

    Called with `q` and `k` of shape `(batch, heads, nodes, head_dim)` and the grid, it returns a
    graph for each sample and head (Kim and Ko 2024, Eq. 3–8). Nodes before the grid's are global
    tokens, which are never left out.

    Args:
        k: A count (int) or a share of the candidates (float). On a tie the lower index wins.
        symmetrize: `"all"` adds every edge's reverse, `"upper"` and `"lower"` mirror that
            triangle of the adjacency matrix, and `"none"` leaves it.
        self_loops: Whether each node also hears itself.
        weights: `"attention"` weighs an edge by its softmax score times the number of
            candidates. `"binary"` weighs all alike, so that Q and K get no gradient from it.
        calibrate: A grid for which to make the learned tables of Eq. 8,
            `w = (A + A_I) ⊙ A_w`. They are resampled for other grids. A layer refuses them with
            `dot`, which reads none of these weights.
        within: A pattern whose edges are the only candidates. Only those are scored.

    Examples:
        >>> q, k = torch.randn(2, 1, 3, 20, 8)
        >>> graph = TopK(5, symmetrize="none", self_loops=False)(q, k, (4, 5))
        >>> (graph.to_dense() > 0).sum(-1).unique()
        tensor([5])
    """

    lays = None

    def __init__(
        self,
        k: int | float,
        *,
        symmetrize: str = "all",
        self_loops: bool = True,
        weights: str = "attention",
        calibrate: Sequence[int] | None = None,
        within: Pattern | str | None = None,
    ) -> None:
        super().__init__()
        check_choice("symmetrize", symmetrize, SYMMETRIES)
        check_choice("weights", weights, ("attention", "binary"))
        self.k = check_amount(k)
        self.symmetrize, self.self_loops, self.weights = symmetrize, bool(self_loops), weights
        self.reads = "ranks" if weights == "binary" else "qk"
        self.within = None if within is None else Tiled(as_pattern(within))
        self.calibration = None if calibrate is None else Calibration(check_grid(calibrate))

    @property
    def reads_grid(self) -> bool:
        return self.calibration is not None or (self.within is not None and self.within.reads_grid)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        grid: Sequence[int] | None = None,
        sensor_grid: Sequence[int] | None = None,
    ) -> Graph:
        q, k = autocast(q), autocast(k)
        sides = check_scores(q, k, grid, sensor_grid)
        if self.within is None or self.calibration is not None:
            nodes = max(sides["sensors"], sides["updates"])
            remedy = "use a pattern, or within= without calibrate="
            check_limit("the number of nodes in a Top-k graph", nodes, MAX_NODES, remedy)
        if sides["apart"] and (self.symmetrize != "none" or self.self_loops or self.calibration):
            raise InputError(
                f"Top-k from {sides['sensors']:,} sensors to {sides['updates']:,} other nodes has "
                'no symmetry, self-loops or calibration; use TopK(k, symmetrize="none", '
                "self_loops=False)"
            )
        calibration = (
            None if self.calibration is None else self.calibration(sides["grid"], q.device)
        )
        fields: dict[str, Any] = sides | {
            "q": q,
            "k": with_heads(k, q.shape[1]),
            "amount": self.k,
            "symmetrize": self.symmetrize,
            "self_loops": self.self_loops,
            "binary": self.weights == "binary",
            "calibration": calibration,
        }
        if self.within is None:
            return Graph(Ranked(**fields))
        pattern = form_of(self.within(q, k, grid, sensor_grid))
        assert isinstance(pattern, Blocks)
        return Graph(Ranked(**fields, within=pattern, causal_axes=pattern.causal_axes))

    def extra_repr(self) -> str:
        return f"{round(self.k, 9)}, symmetrize={self.symmetrize!r}, weights={self.weights!r}"


class Calibration(nn.Module):
    """Eq. 8's tables: `shift` is `A_I` and `gain` is `A_w`."""

    def __init__(self, grid: tuple[int, ...]) -> None:
        super().__init__()
        cells = math.prod(grid)
        check_limit("the number of nodes in a Top-k graph", cells, MAX_NODES)
        self.grid = grid
        self.shift = nn.Parameter(torch.empty(cells, cells))
        self.gain = nn.Parameter(torch.empty(cells, cells))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.shift)
        nn.init.ones_(self.gain)

    def forward(self, grid: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        if device != self.shift.device:
            raise InputError(f"q is on {device} but the calibration is on {self.shift.device}")
        tables = self.tables_for(self.grid if grid == (len(self.shift),) else grid)
        return tables["shift"], tables["gain"]

    def tables_for(self, grid: Sequence[int]) -> dict[str, Tensor]:
        if len(grid) != len(self.grid):
            raise InputError(
                f"the calibration is for a {by(self.grid)} grid, so it needs a "
                f"{len(self.grid)}-D grid, got {by(grid)}"
            )
        return {
            "shift": resample_pairs(self.shift, self.grid, grid),
            "gain": resample_pairs(self.gain, self.grid, grid),
        }
