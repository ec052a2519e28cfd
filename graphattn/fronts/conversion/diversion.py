"""What a converted layer computes in place of ordinary attention."""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.core.forms.base import Form
from graphattn.core.graphs.builders import GraphLike, Routed, Tiled, as_builder
from graphattn.core.graphs.builders.heads import Heads, Tokens, build
from graphattn.core.graphs.builders.stored import graph_data
from graphattn.core.graphs.given import full_form
from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import attention
from graphattn.core.tensors.precision import autocast
from graphattn.core.tensors.private import uncompiled_on_old_torch
from graphattn.core.tensors.tracing import is_eager, is_exporting, pinned
from graphattn.errors import InputError, by

Grid = tuple[int, ...] | None
"""That of the call's patches. It is None for text, and for a layer that is called by itself."""


@dataclass(frozen=True)
class Diversion:
    """Attention on a builder's graph. It is no `nn.Module`, so that the model's tree stays."""

    builder: nn.Module
    backend: str
    data: Any
    """The graph as a file can hold it, or None if it cannot."""
    recipe: str | None
    """JSON from which a built-in builder is made again, inside a compiled model."""

    @staticmethod
    def on(graph: GraphLike, backend: str = "auto") -> "Diversion":
        builder, data, recipe = as_builder(graph), None, None
        if builder.state_dict():
            raise InputError(
                f"a converted model keeps its state_dict, so its builder can hold no weights, "
                f"got a {type(builder).__name__} with {', '.join(builder.state_dict())}"
            )
        for pattern in _patterns(builder):
            if pattern.ndim != 2:
                raise InputError(f"a ViT needs a 2-D pattern, got a {pattern.ndim}-D one")
        with contextlib.suppress(InputError, TypeError):
            data = json.loads(json.dumps(graph_data(graph)))
            recipe = json.dumps(graph_data(builder))
        return Diversion(builder, backend, data, recipe)

    @uncompiled_on_old_torch
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        *,
        grid: Grid,
    ) -> Tensor:
        """`scaled_dot_product_attention`, where a pair must also be an edge."""
        q, k, v = autocast(query), autocast(key), autocast(value)
        if self._is_dense(q, k, grid):  # a trace can tell this without fixing the sizes
            return _ordinary(q, k, v, attn_mask, dropout_p, is_causal, scale)
        learned = attn_mask is not None and attn_mask.requires_grad
        replayable = self.recipe is not None and not dropout_p and not learned
        if replayable and torch.compiler.is_compiling() and not is_exporting():
            from graphattn.fronts.conversion.compiled import opaque

            settings = is_causal, scale, list(grid or ()), self.recipe, self.backend
            out: Tensor = opaque(q, k, v, attn_mask, *settings)
            return out

        form, terms = self._form(_scaled(q, scale), k, grid, attn_mask, is_causal)
        if self.backend == "auto" and _is_ordinary(form):
            return _ordinary(q, k, v, attn_mask, dropout_p, is_causal, scale)
        return attention(
            *(q, k, v, Graph(form)),
            backend=self.backend,
            dropout=dropout_p,
            scale=scale,
            score_mod=adding(terms),
        )

    def weights(
        self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, mask: Tensor | None, scale: float
    ) -> Tensor:
        """The attention as `(batch, heads, queries, keys)`, 0 where there is no edge."""
        form, terms = self._form(_scaled(q, scale), k, grid, mask, False)
        _, weighted = attention(
            q, k, v, Graph(form), scale=scale, score_mod=adding(terms), return_weights=True
        )
        return weighted.to_dense()

    def _is_dense(self, q: Tensor, k: Tensor, grid: Grid) -> bool:
        if self.backend != "auto" or not isinstance(self.builder, Routed):
            return False
        return self.builder.is_dense(math.prod(grid or [min(q.shape[2], k.shape[2])]), q)

    def _form(
        self, q: Tensor, k: Tensor, grid: Grid, mask: Tensor | None, causal: bool
    ) -> tuple[Form, Tensor | None]:
        """The graph without padding, which uses up no picks, and what else the mask adds."""
        if grid is None and _patterns(self.builder):
            raise InputError(
                "a pattern needs the grid of the images, so call the whole model, or convert it "
                "with a finished graph: Graph.from_pattern(pattern, grid, global_tokens=…)"
            )
        if isinstance(self.builder, Heads):
            self.builder.check(q.shape[1])
        terms = None if mask is None else additive(mask, q, k)
        if causal:
            later = q.new_full((1, 1, q.shape[2], k.shape[2]), -math.inf).triu(1)
            terms = later if terms is None else terms + later
        heard = None if terms is None else (terms > -math.inf).any(2).any(1).expand(-1, k.shape[2])
        sizes, same = pinned(grid or [q.shape[2]]), q.shape[2] == k.shape[2]
        form = build(self.builder, Tokens(q, k, k, k, sizes, None, heard if same else None, heard))
        if grid and form.pattern and form.grid != sizes:
            raise InputError(
                f"the graph is for a {by(form.grid)} grid but the image's is {by(sizes)}; "
                "give the pattern itself, which follows the input"
            )
        if terms is None or heard is None:
            return form, None
        if not causal and _is_padding(mask, terms, heard):
            return form.with_masks(None, heard), None
        if any(own.kind == "routed" for own in form.parts or [form]):  # a mean cannot obey it
            form = full_form((k.shape[2], q.shape[2]))
        return form.with_masks(None, heard), terms


def describe(layer: nn.Module) -> str:
    """A layer's `extra_repr`."""
    diversion = getattr(layer, "graphattn", None)
    return "" if diversion is None else f"graph={diversion.builder!r}"


def additive(mask: object, q: Tensor, k: Tensor) -> Tensor:
    """A boolean or additive mask as a 4-D additive one, with −∞ for a pair that it forbids."""
    full = (*q.shape[:3], k.shape[2])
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


def adding(terms: Tensor | None) -> Callable[..., Tensor] | None:
    """The `score_mod` that adds `terms`, which broadcast to the scores."""
    if terms is None:
        return None
    terms = terms[(None,) * (4 - terms.ndim)]
    # Indices of 0 on the broadcast axes keep the gradient as small as `terms`.
    kept = [int(size > 1) for size in terms.shape]
    return lambda score, b, h, i, j: (
        score + terms[b * kept[0], h * kept[1], i * kept[2], j * kept[3]]
    )


def _patterns(builder: nn.Module) -> list[Any]:
    return [own.pattern for own in builder.modules() if isinstance(own, Tiled) and own.pattern]


def _is_ordinary(form: Form) -> bool:
    """Whether every node hears every node that the caller's mask leaves."""
    if form.pattern is None or form.update_mask is not None:
        return False
    return form.edge_count() == form.sensors * form.updates


def _is_padding(mask: Any, terms: Tensor, heard: Tensor) -> bool:
    """Whether the mask says no more than `heard`. A trace can tell only by its type and shape."""
    if mask.dtype == torch.bool and terms.shape[1:3] == (1, 1):
        return True
    same = torch.where(heard[:, None, None], terms == 0, True)
    return is_eager(terms) and not terms.requires_grad and bool(same.all())


def _ordinary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """The original's very rounding."""
    grouped = {"enable_gqa": True} if k.shape[1] != q.shape[1] else {}
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, **grouped)


def _scaled(q: Tensor, scale: float | None) -> Tensor:
    """`q` for a builder, which divides by √dim."""
    factor = 1.0 if scale is None else scale * math.sqrt(q.shape[-1])
    return q if abs(factor - 1) < 1e-9 else q * factor
