"""What a converted layer computes in place of ordinary attention."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.errors import InputError, by
from graphattn.graphs.caching import constant
from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import masked_softmax
from graphattn.graphs.tables import decode, kernel_shapes
from graphattn.graphs.tiles import TileGraph
from graphattn.interop.grid import GridTracker
from graphattn.operators.primitives import attention
from graphattn.patterns.tiling import tile


@dataclass(frozen=True)
class Route:
    """Attention on a builder's graph. It is no `nn.Module`, so that the model's tree stays."""

    builder: nn.Module
    tracker: GridTracker
    backend: str

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        """`scaled_dot_product_attention`, where a pair must also be an edge."""
        q, k = _scaled(query, scale), key
        if attn_mask is None and not is_causal:
            graph = self._graph(q, k)
            if self.backend == "auto" and _is_ordinary(graph):  # the original's very rounding
                return F.scaled_dot_product_attention(query, k, value, None, dropout_p, scale=scale)
            return attention(q, k, value, graph, None, self.backend, dropout=dropout_p)
        terms = self._terms(q, k, attn_mask, is_causal)
        deaf = terms.amax(-1, keepdim=True) == -math.inf
        out = F.scaled_dot_product_attention(q, k, value, terms.masked_fill(deaf, 0), dropout_p)
        return out.masked_fill(deaf, 0)

    def weights(self, q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        """The attention as `(batch, heads, nodes, nodes)`, 0 where there is no edge."""
        q = _scaled(q, scale)
        logits = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        return masked_softmax(logits + self._terms(q, k, mask, False), None)

    def _graph(self, q: Tensor, k: Tensor) -> Graph:
        grid = self.tracker.grid()
        reads_input = getattr(self.builder, "reads", "qk") == "input"
        graph: Graph = self.builder(k if reads_input else q, k, grid)
        if isinstance(graph, TileGraph) and graph.pattern and graph.grid != grid:
            raise InputError(
                f"the graph is for a {by(graph.grid)} grid but the image's is {by(grid)}; "
                "give the pattern itself, which follows the input"
            )
        return graph

    def _terms(self, q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        """What the graph and the caller's mask add to each score: −∞ for a pair either forbids."""
        graph, nodes = self._graph(q, k), q.shape[2]
        terms = _as_terms(mask, q)
        if causal:
            terms = terms + q.new_full((nodes, nodes), -math.inf).triu(1)
        if not graph.per_sample:
            return torch.where(graph.dense(q.device).exists, terms, -math.inf)
        # Padding, which nobody may hear, must not use up picks. It makes none itself either.
        heard = (terms > -math.inf).any(2).any(1).expand(-1, nodes)
        exists = graph.masked(heard).dense(q.device).exists | ~heard[:, None, :, None]
        return torch.where(exists, terms, -math.inf)


def _is_ordinary(graph: Graph) -> bool:
    if not isinstance(graph, TileGraph) or graph.mask is not None:
        return False
    return not graph.pattern or _covers(graph.pattern, graph.grid)


@constant
def _covers(pattern: str, grid: tuple[int, ...]) -> bool:
    """Whether every cell of `grid` hears every other."""
    cells = math.prod(grid)
    if min(sensors for _, _, sensors in kernel_shapes(pattern, grid)) < cells:
        return False  # the usual case, which needs no tiling
    return all(
        (tiles.sensor >= 0).sum(1).min(initial=cells) == cells
        for tiles in tile(decode(pattern), grid)
    )


def _scaled(q: Tensor, scale: float | None) -> Tensor:
    factor = 1.0 if scale is None else scale * math.sqrt(q.shape[-1])
    return q if abs(factor - 1) < 1e-9 else q * factor


def _as_terms(mask: object, q: Tensor) -> Tensor:
    """A boolean or additive mask as a 4-D additive one."""
    if mask is None:
        return q.new_zeros(1, 1, 1, 1)
    full = (*q.shape[:3], q.shape[2])
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"an attention mask must be a boolean or float tensor, got {given}")
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if len(shape) > 4 or any(own not in (1, size) for own, size in zip(shape, full, strict=True)):
        raise InputError(f"an attention mask must broadcast to {full}, got {tuple(mask.shape)}")
    if mask.dtype == torch.bool:
        return q.new_zeros(shape).masked_fill(~mask, -math.inf)
    forbidden = mask <= torch.finfo(mask.dtype).min  # how transformers writes −∞
    return mask.to(q.dtype).masked_fill(forbidden, -math.inf).reshape(shape)
