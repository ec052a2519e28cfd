"""The one call of `attention` behind the fused functions and the modules, old and new."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import attention
from graphattn.errors import InputError
from graphattn.fronts.natten.flops import counted
from graphattn.fronts.natten.window import HEADS_LAST, Window, check_additional


@counted(0, 2)
def attend(
    window: Window,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    rpb: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention on `(batch, *grid, heads, head_dim)`. As in NATTEN, a scale of 0 is the default."""
    grid = window.check_fits(HEADS_LAST, query=query, key=key, value=value)
    q, k, v = (x.flatten(1, window.ndim) for x in (query, key, value))
    extra = 0
    if additional_keys is not None or additional_values is not None:
        # They become global tokens, whose own results are thrown away.
        k = _prepended("additional_keys", additional_keys, k)
        v = _prepended("additional_values", additional_values, v)
        extra, values = k.shape[1] - q.shape[1], v.shape[1] - q.shape[1]
        if extra != values:
            raise InputError(
                "additional_keys and additional_values must have as many tokens as each other, "
                f"got {extra} and {values}"
            )
        q = F.pad(q, (0, 0, 0, 0, extra, 0))
    if window.kernel_size == grid and not any(window.is_causal) and rpb is None:
        graph, bias = Graph.full(q.shape[1]), None
    else:
        form = window.on(grid, extra)
        graph, bias = Graph(form), None if rpb is None else window.bias(form, rpb, q.shape[2])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = attention(q, k, v, graph, bias, dropout=dropout, scale=scale or None).transpose(1, 2)
    return torch.unflatten(out[:, extra:] if extra else out, 1, grid).contiguous()


def _prepended(name: str, extra: Tensor | None, own: Tensor) -> Tensor:
    if extra is None:
        raise InputError(f"additional_keys and additional_values come together, got no {name}")
    check_additional(name, extra, own, tokens_axis=1)
    return torch.cat([extra, own], dim=1)
