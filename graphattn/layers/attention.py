"""The attention layer: build a graph, pass messages, project."""

import copy
import dataclasses
import math
from collections.abc import Sequence

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.backends.dispatch import check_backend
from graphattn.errors import InputError, by, check_choice, check_count, check_probability
from graphattn.graphs.builders import Fixed, GraphLike, Tiled, TopK, as_builder
from graphattn.graphs.checks import as_grid, check_device, check_floating, check_mask
from graphattn.graphs.graph import Graph, Options
from graphattn.graphs.numerics import autocasting
from graphattn.graphs.tables import decode
from graphattn.graphs.tiles import TileGraph
from graphattn.layers.bias import KINDS, FullBias, PatternBias
from graphattn.layers.linear import Linear
from graphattn.operators import OPERATORS
from graphattn.operators.dot import Dot
from graphattn.operators.gcn import GCN
from graphattn.operators.gin import GIN
from graphattn.patterns.limits import check_grid
from graphattn.support.registry import Named


class GraphAttention(nn.Module):
    """Multi-head attention on any graph, with any operator.

    The layer holds only parameters that learn: no Q and K unless the builder or the operator reads
    them, position bias only for `dot`, and no calibration for `dot`, which ignores edge weights.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads; it must divide `dim`.
        graph: A pattern, a builder such as `TopK`, a finished `Graph`, or a name: one of the
            gallery, `"full"`, `"knn"` or a registered builder.
        op: `"dot"`, `"gat"`, `"gcn"`, `"gin"`, a registered name, or an `Operator`.
        bias: Position bias: `"pair"` learns a number for each pair of cells of a kernel,
            `"relative"` one for each offset, and `"none"` or None has none. `"auto"` is `"pair"`
            for `dot` on a pattern.
        grid: The grid to assume for input of shape `(batch, nodes, dim)`. Full attention makes its
            position bias for this grid.
        global_tokens: How many nodes before the grid's hear and are heard by all.
        dropout: The probability of dropping an edge's attention in training.
        backend: As in `attention`.

    Examples:
        >>> import torch, graphattn as ga
        >>> from graphattn.patterns import octagon
        >>> pat = ga.GraphAttention(96, heads=3, graph=octagon())
        >>> gha = ga.GraphAttention(96, heads=3, graph=ga.TopK(0.3), op="gat")
        >>> gha(pat(torch.randn(2, 5, 9, 96))).shape
        torch.Size([2, 5, 9, 96])
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        graph: GraphLike,
        op: Named | nn.Module = "dot",
        *,
        bias: str | None = "auto",
        grid: Sequence[int] | None = None,
        global_tokens: int = 0,
        dropout: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if check_count("dim", dim) % check_count("heads", heads):
            raise InputError(f"heads must divide dim, got dim={dim} and heads={heads}")
        check_backend(backend)
        self.dim, self.heads, self.backend = dim, heads, backend
        self.grid = None if grid is None else check_grid(grid)
        self.global_tokens = check_count("global_tokens", global_tokens, 0)
        self.dropout = check_probability("dropout", dropout)

        self.op = op if isinstance(op, nn.Module) else OPERATORS.create(op, heads, dim // heads)
        if self.dropout and isinstance(self.op, GCN | GIN):
            raise InputError(f"gcn and gin have no attention to drop, got dropout={dropout}")
        self.builder = as_builder(graph)
        if isinstance(self.op, Dot) and isinstance(self.builder, TopK):
            self.builder = copy.deepcopy(self.builder)
            self.builder.calibration = None
        if isinstance(graph, TileGraph):
            self.grid, self.global_tokens = self.grid or graph.grid, graph.global_tokens
        self.bias = self._position_bias(bias or "none")

        reads = getattr(self.builder, "reads", "qk")
        check_choice("value of a builder's `reads`", reads, ("qk", "ranks", "input"))
        self.builder_reads_qk = reads != "input"
        op_reads_qk = getattr(self.op, "reads_qk", True)
        self.q = self.k = None
        if op_reads_qk or self.builder_reads_qk:
            learns = op_reads_qk or reads == "qk"
            self.q = Linear(dim, dim).requires_grad_(learns)
            # A bias on K would move all the scores of a row alike, so it could never learn.
            self.k = Linear(dim, dim, bias=False).requires_grad_(learns)
        self.v = Linear(dim, dim)
        self.proj = Linear(dim, dim)

    def forward(
        self,
        x: Tensor,
        grid: Sequence[int] | None = None,
        *,
        mask: Tensor | None = None,
        return_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Graph]:
        """Apply the layer.

        Args:
            x: `(batch, *grid, dim)`, or `(batch, nodes, dim)` with any global tokens first.
            grid: The grid of `(batch, nodes, dim)` input.
            mask: Boolean, shaped as `x` less its last axis; False marks padding, which neither
                hears nor is heard.
            return_weights: Also return the graph, weighted by the attention of `dot` and `gat` or
                by the edge weights of `gcn` and `gin`.

        Returns:
            A tensor shaped as `x`, and the weighted graph if it was asked for.
        """
        grid = self._checked_grid(x, grid, mask)
        tokens = x.flatten(1, -2)
        if mask is not None:
            tokens = tokens.masked_fill(~mask.flatten(1)[..., None], 0)
        q = k = features = self._split(tokens)
        if self.q is not None and self.k is not None:
            q, k = self._split(self.q(tokens)), self._split(self.k(tokens))
        v = self._split(self.v(tokens))

        graph = self.builder(*((q, k) if self.builder_reads_qk else (features, features)), grid)
        if not isinstance(graph, Graph):
            raise InputError(f"a builder must return a Graph, got {type(graph).__name__}")
        record: list[Graph] = []
        dropout = self.dropout if self.training else 0.0
        options = Options(self.backend, dropout, record if return_weights else None)
        graph = dataclasses.replace(graph, options=options)
        graph = graph if mask is None else graph.masked(mask.flatten(1))

        extra = () if self.bias is None else (self.bias(graph),)
        out: Tensor = self.proj(rearrange(self.op(graph, q, k, v, *extra), "b h n d -> b n (h d)"))
        out = (F.relu(out) if getattr(self.op, "relu", False) else out).reshape(x.shape)
        return (out, record[-1] if record else graph) if return_weights else out

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, backend={self.backend!r}"

    def _split(self, tokens: Tensor) -> Tensor:
        return rearrange(tokens, "b n (h d) -> b h n d", h=self.heads)

    def _position_bias(self, kind: str) -> nn.Module | None:
        check_choice("bias", kind, ("auto", "none", *KINDS))
        tiled, pattern = isinstance(self.builder, Tiled), None
        if isinstance(self.builder, Tiled):
            pattern = self.builder.pattern
        elif isinstance(self.builder, Fixed) and isinstance(fixed := self.builder.graph, TileGraph):
            tiled, pattern = True, decode(fixed.pattern) if fixed.pattern else None
        possible = tiled and isinstance(self.op, Dot)
        if kind == "auto":
            kind = "pair" if possible and pattern is not None else "none"
        if kind == "none":
            return None
        if not possible:
            raise InputError(f"bias={kind!r} needs op='dot' on a pattern or on full attention")
        if pattern is not None:
            return PatternBias(kind, self.heads, pattern)
        if self.grid is None:
            raise InputError(f"bias={kind!r} on full attention needs grid=, to size its table")
        return FullBias(kind, self.heads, self.grid)

    def _checked_grid(
        self, x: Tensor, grid: Sequence[int] | None, mask: Tensor | None
    ) -> tuple[int, ...]:
        if not isinstance(x, Tensor) or not 3 <= x.ndim <= 5 or x.shape[-1] != self.dim:
            given = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise InputError(
                f"x must have shape (batch, *grid, {self.dim}) or (batch, nodes, {self.dim}), "
                f"got {given}"
            )
        check_floating("x", x)
        check_device("x", x, "the layer", self.proj.weight)
        if x.dtype != self.proj.weight.dtype and not autocasting(x.device):
            raise InputError(f"x is {x.dtype} but the layer is {self.proj.weight.dtype}")
        if mask is not None:
            check_mask(mask, x.shape[1:-1])
            check_device("mask", mask, "x", x)
            if len(mask) not in (1, len(x)):
                raise InputError(f"the padding mask has {len(mask)} samples but x has {len(x)}")
        nodes, grid = math.prod(x.shape[1:-1]), None if grid is None else as_grid(grid)
        if x.ndim > 3:
            sizes = tuple(x.shape[1:-1])
            if grid is not None and grid != sizes:
                raise InputError(f"x has a {by(sizes)} grid, got grid={grid}")
        else:
            sizes = grid or self.grid or (nodes - self.global_tokens,)
        if min(sizes) < 1 or math.prod(sizes) + self.global_tokens != nodes:
            leaders = f" with {self.global_tokens} global tokens" if self.global_tokens else ""
            raise InputError(
                f"x has {nodes:,} tokens but the {by(sizes)} grid{leaders} has "
                f"{math.prod(sizes) + self.global_tokens:,}"
            )
        if (
            isinstance(self.builder, Fixed)
            and self.grid
            and len(self.grid) > 1
            and sizes != self.grid
        ):
            raise InputError(f"the layer's graph is for a {by(self.grid)} grid, got {by(sizes)}")
        return sizes
