"""The attention layer: build a graph, pass messages, project."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.core.backends.paths import check_backend
from graphattn.core.forms import tables
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import lay_out
from graphattn.core.graphs import scope
from graphattn.core.graphs.builders import Calibration, Fixed, GraphLike, as_builder
from graphattn.core.graphs.builders.heads import (
    Heads,
    Tokens,
    build,
    by_head,
    laid_by,
    reads_grid,
    reads_of,
)
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.core.layers.boxes import on_boxes
from graphattn.core.layers.linear import quickly
from graphattn.core.layers.places import Axes, rotated
from graphattn.core.layers.position import Alibi, bias_for, check_declared, make_bias, reads_size
from graphattn.core.layers.tokens import (
    Nodes,
    as_edge_features,
    as_nodes,
    check_on_grid,
    without_input,
)
from graphattn.core.operators import Operator, as_operator
from graphattn.core.operators.arguments import check_shared
from graphattn.core.tensors.checks import check_alike, check_device
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.precision import autocasting
from graphattn.core.tensors.private import uncompiled_on_old_torch
from graphattn.errors import InputError, check_count, check_probability
from graphattn.patterns.limits import check_grid
from graphattn.support.registry import Named


class GraphAttention(nn.Module):
    """Multi-head attention on any graph, with any operator.

    The layer holds only parameters that learn: no Q and K unless the builder or the operator reads
    them, and position bias only if the operator takes one.

    Args:
        dim: The width of the input.
        heads: The number of heads; it must divide `out_dim`.
        graph: A pattern, a builder such as `TopK`, a finished `Graph`, or a name: one of the
            gallery, `"full"`, `"knn"`, `"routed"` or a registered builder. A list has one of those
            for each head. With None, each call brings its graph.
        op: `"dot"`, `"gat"`, `"gatv2"`, `"gcn"`, `"gin"`, a registered name, or an `Operator`.
        bias: Position bias: `"pair"` learns a number for each pair of cells of a kernel,
            `"relative"` one for each offset, `"alibi"` is fixed and falls with distance, and
            `"none"` or None has none. `"auto"` is `"pair"` for `dot` on a pattern.
        grid: The grid to assume for input of shape `(batch, nodes, dim)`. Full attention makes its
            position bias for this grid.
        global_tokens: How many nodes before the grid's hear and are heard by all. On a causal
            pattern they hear only one another, in order.
        dropout: The probability of dropping an edge's attention in training.
        backend: As in `attention`.
        rope: Whether to rotate q and k by their place on each axis of the grid.
        kv_heads: Fewer heads for K and V, each shared by a group of consecutive heads.
        out_dim: The width of the output, and of the joined heads. By default, `dim`.
        project: If False, return the joined heads, with no output projection and no ReLU.
        edge_dim: The width of `edge_features`, from which it learns a bias for each edge and head.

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
        graph: GraphLike | None,
        op: Named | Operator = "dot",
        *,
        bias: str | None = "auto",
        grid: Sequence[int] | None = None,
        global_tokens: int = 0,
        dropout: float = 0.0,
        backend: str = "auto",
        rope: bool = False,
        kv_heads: int | None = None,
        out_dim: int | None = None,
        project: bool = True,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = check_count("dim", dim), check_count("heads", heads)
        self.out_dim = dim if out_dim is None else check_count("out_dim", out_dim)
        self.kv_heads = heads if kv_heads is None else check_count("kv_heads", kv_heads)
        if self.out_dim % heads:
            width = "dim" if out_dim is None else "out_dim"
            raise InputError(
                f"heads must divide {width}, got {width}={self.out_dim} and heads={heads}"
            )
        if heads % self.kv_heads:
            raise InputError(
                f"kv_heads must divide heads, got kv_heads={kv_heads} and heads={heads}"
            )
        check_backend(backend)
        self.backend, self.rope, self.edge_dim = backend, bool(rope), edge_dim
        self.grid = None if grid is None else check_grid(grid)
        self.global_tokens = check_count("global_tokens", global_tokens, 0)
        self.dropout = check_probability("dropout", dropout)
        head_dim = self.out_dim // heads

        self.op = as_operator(op, heads, head_dim)
        if not self.op.attends:
            self._check_used([], self.dropout, edge_dim is not None)
        self.builder = None if graph is None else as_builder(graph)
        parts = [] if self.builder is None else list(self.builder.modules())
        if not self.op.reads_weights and any(isinstance(part, Calibration) for part in parts):
            raise InputError(
                f"the operator {type(self.op).__name__} ignores the weights of Top-k, so "
                'calibrate= would have no effect; leave it out, or use op="gat"'
            )
        if isinstance(self.builder, Heads):
            self.builder.check(heads)
        if isinstance(graph, Graph) and graph.grid is not None:
            self.grid, self.global_tokens = self.grid or graph.grid, form_of(graph).global_tokens
        self.bias_kind = bias or "none"
        self.bias = make_bias(self.bias_kind, self.builder, self.op.takes_bias, heads, self.grid)
        self._patterns = tuple(filter(None, map(laid_by, parts)))  # laid, or chosen within

        reads = "input" if self.builder is None else reads_of(self.builder)
        self.q = self.k = None
        if self.op.reads_qk or reads != "input":
            learns = self.op.reads_qk or reads == "qk"
            self.q = nn.Linear(dim, self.out_dim).requires_grad_(learns)
            # A bias on K would move all the scores of a row alike, so it could never learn.
            self.k = nn.Linear(dim, self.kv_heads * head_dim, bias=False).requires_grad_(learns)
        elif self.rope:
            raise InputError(
                "rope=True rotates q and k, which neither this graph nor this op reads"
            )
        self.v = nn.Linear(dim, self.kv_heads * head_dim)
        self.proj = nn.Linear(self.out_dim, self.out_dim) if project else None
        self.edge = None
        if edge_dim is not None:
            self.edge = nn.Linear(check_count("edge_dim", edge_dim), heads, bias=False)

    @uncompiled_on_old_torch
    def forward(
        self,
        x: Tensor,
        grid: Sequence[int] | None = None,
        *,
        mask: Tensor | None = None,
        return_weights: bool = False,
        graph: Graph | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        edge_features: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Graph]:
        """Apply the layer.

        Args:
            x: `(batch, *grid, dim)`, `(batch, nodes, dim)` with any global tokens first, or
                `(nodes, dim)`.
            grid: The grid of flat input.
            mask: Boolean, shaped as `x` less its last axis; False marks padding. A padded sample
                gives what it gives alone.
            return_weights: Also return the graph, weighted by the attention of `dot` and `gat` or
                by the edge weights of `gcn` and `gin`.
            graph: A finished graph for this call, in place of the layer's.
            context: Another node set to be the sensors, shaped as `x` may be: cross-attention.
            context_mask: Its padding mask.
            edge_features: `(edges, edge_dim)` or `(batch, edges, edge_dim)`, in the order in which
                the graph's edges were given.

        Returns:
            A tensor shaped as `x` with `out_dim` last, and the weighted graph if it was asked for.

        Examples:
            >>> import torch, graphattn as ga
            >>> layer = ga.GraphAttention(32, heads=2, graph="cross")
            >>> y, attention = layer(torch.randn(1, 5, 9, 32), return_weights=True)
            >>> attention.to_dense().shape
            torch.Size([1, 2, 45, 45])
        """
        finished = None if graph is None else form_of(graph)
        if graph is None and isinstance(self.builder, Fixed):
            finished = form_of(self.builder.graph)
        updates, sensors = self._nodes(
            x, grid, mask, context, context_mask, finished, graph is None
        )
        attend = functools.partial(self._attend, graph, edge_features, return_weights)
        # Edge features name the edges of the whole grid, so with them those must stay.
        if edge_features is not None or not self._padding_moves(updates, sensors, finished):
            out, weights = attend(updates, sensors)
        elif finished is not None and finished.pattern is not None:
            lay = functools.partial(self._attend_on, finished.pattern, return_weights)
            out, weights = on_boxes(lay, updates, sensors, [finished.pattern])
        else:
            out, weights = on_boxes(attend, updates, sensors, self._patterns)
        if self.proj is not None:
            out = quickly(self.proj, out)
            out = F.relu(out) if self.op.relu else out
        out = out.reshape(*x.shape[:-1], out.shape[-1])
        return out if weights is None else (out, Graph(weights))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, backend={self.backend!r}"

    def _attend(
        self,
        graph: Graph | None,
        edge_features: Tensor | None,
        return_weights: bool,
        updates: Nodes,
        sensors: Nodes,
    ) -> tuple[Tensor, Form | None]:
        """The joined heads, `(batch, updates, out_dim)`, and the weighted graph if it is wanted."""
        causal = self._causal_axes(graph)
        tokens, v = self._tokens(updates, sensors, causal)
        form = self._form(tokens, graph, causal)

        named: dict[str, Any] = {}
        edge_bias = self._edge_bias(form, edge_features, v)
        if self.bias is not None:
            grids = updates.grid, sensors.grid
            named["bias"], by_edge = bias_for(self.bias, form, grids, causal, v, self.heads)
            if by_edge is not None:
                edge_bias = by_edge if edge_bias is None else edge_bias + by_edge
        if sensors is not updates and self.op.takes_own:
            named["own"] = self._heads(self.v, updates, self.kv_heads)

        asked = scope.Scope(
            self.backend,
            self.dropout if self.training else 0.0,
            updates.mask,
            sensors.mask,
            apart=sensors is not updates,
            edge_bias=None if edge_bias is None else scope.EdgeBias(edge_bias, form.origin),
            wants_weights=return_weights,
            planes=(v.shape[0], self.heads),
            device=v.device,
        )
        form = asked.applied_to(form)
        out = scope.within(
            asked, lambda: self.op(Graph(form, asked), tokens.q, tokens.k, v, **named)
        )
        self._check_used(asked.used, asked.dropout, edge_bias is not None)
        weights = form if asked.weights is None else asked.weights
        return rearrange(out, "b h n d -> b n (h d)"), weights if return_weights else None

    def _attend_on(
        self, pattern: str, return_weights: bool, updates: Nodes, sensors: Nodes
    ) -> tuple[Tensor, Form | None]:
        """`_attend` on the pattern of a finished graph, laid on the grids of these nodes."""
        graph = Graph(lay_out(pattern, updates.grid, sensors.grid, updates.global_tokens))
        return self._attend(graph, None, return_weights, updates, sensors)

    def _padding_moves(self, updates: Nodes, sensors: Nodes, finished: Form | None) -> bool:
        """Whether padding could move the edges or the bias of the real nodes."""
        x = updates.features
        if (updates.mask is None and sensors.mask is None) or x.shape[0] == 0 or x.is_meta:
            return False
        if finished is None:
            builders = [] if self.builder is None else by_head(self.builder)
            can_move = not any(isinstance(own, Fixed) for own in builders)
            patterned, uniform = len(self._patterns) > 0, not any(reads_grid(b) for b in builders)
        elif finished.pattern is not None:
            on_these = finished.grid == updates.grid and finished.sensor_grid == sensors.grid
            can_move = not finished.masked and (on_these or not finished.pattern)
            patterned, uniform = finished.pattern != "", tables.is_uniform(finished.pattern)
        else:
            return False
        cross = sensors is not updates
        return can_move and (not uniform or (cross and patterned) or reads_size(self.bias, cross))

    def _causal_axes(self, graph: Graph | None) -> Axes:
        """Those of the graph to come. RoPE needs them before a builder runs."""
        if graph is not None:
            return form_of(graph).causal_axes
        return tables.causal_axes(self._patterns[0]) if self._patterns else ()

    def _nodes(
        self,
        x: Tensor,
        grid: Sequence[int] | None,
        mask: Tensor | None,
        context: Tensor | None,
        context_mask: Tensor | None,
        finished: Form | None,
        own_graph: bool,
    ) -> tuple[Nodes, Nodes]:
        """The update nodes and the sensors, which are the same object without a context."""
        usual, usual_sensors, leaders = self.grid, None, self.global_tokens
        if finished is not None and finished.grid:
            usual = usual if own_graph else finished.grid
            usual_sensors, leaders = finished.sensor_grid, finished.global_tokens
        updates = sensors = as_nodes("x", x, self.dim, mask, grid, usual, leaders)
        if type(self.v) is nn.Linear:  # a wrapped or quantised one checks its own input
            check_device("x", x, "the layer", self.v.weight)
            if x.dtype != self.v.weight.dtype and not autocasting(x.device):
                raise InputError(f"x is {x.dtype} but the layer is {self.v.weight.dtype}")
        if finished is not None and finished.unplaced is not None:
            updates = sensors = without_input(updates, finished.unplaced)
        if context is not None and not (context is x and context_mask is mask):
            sensors = as_nodes(
                "context", context, self.dim, context_mask, None, usual_sensors, leaders
            )
            check_alike("context", sensors.features, "x", updates.features, "batch")
        elif context is None and context_mask is not None:
            raise InputError("context_mask= needs context=; the mask of x is mask=")
        if finished is not None:
            check_on_grid("x", updates, usual)
            check_on_grid("context", sensors, None if sensors is updates else usual_sensors)
        return updates, sensors

    def _tokens(self, updates: Nodes, sensors: Nodes, causal: Axes) -> tuple[Tokens, Tensor]:
        """What the builder and the operator read, and the values."""
        split = self.heads if self.dim % self.heads == 0 else 1
        q = k = rearrange(updates.features, "b n (h d) -> b h n d", h=split)
        if sensors is not updates:
            k = rearrange(sensors.features, "b n (h d) -> b h n d", h=split)
        inputs = q, k
        if self.q is not None and self.k is not None:
            q = self._heads(self.q, updates, self.heads)
            k = self._heads(self.k, sensors, self.kv_heads)
        if self.rope:
            q, k = rotated(q, k, updates, sensors, causal)
        tokens = Tokens(q, k, *inputs, updates.grid, mask=updates.mask)
        if sensors is not updates:
            tokens = tokens._replace(sensor_grid=sensors.grid, sensor_mask=sensors.mask)
        return tokens, self._heads(self.v, sensors, self.kv_heads)

    def _heads(self, projection: nn.Module, nodes: Nodes, heads: int) -> Tensor:
        projected = quickly(projection, nodes.features)
        return with_heads(rearrange(projected, "b n (h d) -> b h n d", h=heads), self.heads)

    def _form(self, tokens: Tokens, graph: Graph | None, causal: Axes) -> Form:
        if graph is not None:
            form = form_of(graph)
        elif self.builder is not None:
            form = build(self.builder, tokens)
            if self.bias_kind == "auto" and self.op.takes_bias:
                check_declared(self.builder, form)
        else:
            raise InputError("the layer was made with graph=None, so each call needs graph=")
        if tokens.sensor_grid is None and not form.one_set:
            raise InputError(
                f"the graph has {form.sensors:,} sensors and {form.updates:,} updates, so the "
                "layer needs the sensors as context="
            )
        placed = tokens.sensor_grid is not None and (self.rope or isinstance(self.bias, Alibi))
        if placed and any(part.causal_axes != causal for part in form.parts or (form,)):
            raise InputError(
                "with context=, rope and alibi align the ends of causal axes, so all heads need "
                "the same ones, and a builder must name its causal pattern in the attribute `lays`"
            )
        if form.grid:
            return form
        return dataclasses.replace(
            form, grid=tokens.grid, sensor_grid=tokens.sensor_grid or tokens.grid
        )

    def _edge_bias(self, form: Form, features: Tensor | None, v: Tensor) -> Tensor | None:
        """`(edges as they were given, batch or 1, heads)`."""
        if self.edge is None and features is None:
            return None
        if self.edge is None:
            raise InputError("edge_features= needs a layer that was made with edge_dim=")
        features = as_edge_features(features, self.edge_dim, v)
        check_shared(form, "edge_features=")
        bias: Tensor = self.edge(features)
        return bias[:, None] if bias.ndim == 2 else bias.transpose(0, 1)

    def _check_used(self, used: list[str], dropout: float, edge_bias: bool) -> None:
        name = type(self.op).__name__
        if dropout and "dropout" not in used:
            raise InputError(f"the operator {name} has no attention to drop, got dropout={dropout}")
        if edge_bias and "edge_bias" not in used:
            raise InputError(
                f"the operator {name} takes no softmax, so edge features cannot bias it"
            )
