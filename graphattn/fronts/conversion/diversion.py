"""What a converted layer computes in place of ordinary attention."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.core.forms.base import Form
from graphattn.core.forms.tiles import Tiles
from graphattn.core.graphs.builders.heads import Heads, Tokens, build
from graphattn.core.graphs.given import full_form
from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import attention
from graphattn.core.tensors.softmax import masked_softmax
from graphattn.core.tensors.tracing import is_eager, pinned
from graphattn.errors import InputError, by
from graphattn.fronts.conversion.grid import GridTracker


@dataclass(frozen=True)
class Diversion:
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
        q, k, bias = _scaled(query, scale), key, None
        terms = _terms(attn_mask, is_causal, q)
        form = self._form(q, k, terms)
        ordinary = self.backend == "auto" and _is_ordinary(form)
        if terms is None and ordinary:  # the original's very rounding
            return F.scaled_dot_product_attention(query, k, value, None, dropout_p, scale=scale)
        if terms is not None and (ordinary or not _is_padding(terms, form)):
            terms = terms if ordinary else _on_graph(terms, form)
            if self.backend == "auto":
                deaf = terms.amax(-1, keepdim=True) == -math.inf
                terms = terms.masked_fill(deaf, 0)
                return F.scaled_dot_product_attention(q, k, value, terms, dropout_p).masked_fill(
                    deaf, 0
                )
            form = form if form.shared else full_form(q.shape[2])
            sensor, update = form.edge_list(q.device)
            bias = terms.expand(-1, -1, form.updates, form.sensors)[..., update, sensor]
        return attention(
            q, k, value, Graph(form), None, self.backend, dropout=dropout_p, edge_bias=bias
        )

    def weights(self, q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        """The attention as `(batch, heads, nodes, nodes)`, 0 where there is no edge."""
        q, terms = _scaled(q, scale), _terms(mask, False, q)
        form = self._form(q, k, terms)
        if form.kind == "routed":
            return attention(q, k, k, Graph(form), return_weights=True)[1].to_dense().to(q.dtype)
        terms = _on_graph(q.new_zeros(()) if terms is None else terms, form)
        return masked_softmax(q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1]) + terms, None)

    def _form(self, q: Tensor, k: Tensor, terms: Tensor | None) -> Form:
        """The graph. Padding, which nobody may hear, uses up no picks."""
        grid = pinned(self.tracker.grid())
        heard = None if terms is None else (terms > -math.inf).any(2).any(1).expand(-1, k.shape[2])
        if isinstance(self.builder, Heads):
            self.builder.check(q.shape[1])
        form = build(self.builder, Tokens(q, k, k, k, grid, None, heard))
        if isinstance(form, Tiles) and form.pattern and form.grid != grid:
            raise InputError(
                f"the graph is for a {by(form.grid)} grid but the image's is {by(grid)}; "
                "give the pattern itself, which follows the input"
            )
        if terms is None:
            return form
        form = form.with_masks(None, heard)
        if form.kind == "routed" and not _is_padding(terms, form):  # a mean cannot obey such a mask
            return full_form(q.shape[2]).with_masks(None, heard)
        return form


def _is_ordinary(form: Form) -> bool:
    """Whether every node hears every node that the caller's mask leaves."""
    if not isinstance(form, Tiles) or form.update_mask is not None:
        return False
    return form.edge_count() == form.sensors * form.updates


def _is_padding(terms: Tensor, form: Form) -> bool:
    """Whether `terms` say no more than the form's own mask. A trace cannot look."""
    assert form.sensor_mask is not None
    same = torch.where(form.sensor_mask[:, None, None], terms == 0, True)
    return is_eager(terms) and not terms.requires_grad and bool(same.all())


def _on_graph(terms: Tensor, form: Form) -> Tensor:
    return torch.where(form.matrices(terms.device).exists, terms, -math.inf)


def _terms(mask: Tensor | None, causal: bool, q: Tensor) -> Tensor | None:
    """What the caller adds to each score, in four axes: −∞ for a pair that it forbids."""
    if not causal:
        return None if mask is None else _as_terms(mask, q)
    return _as_terms(mask, q) + q.new_full((q.shape[2], q.shape[2]), -math.inf).triu(1)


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
