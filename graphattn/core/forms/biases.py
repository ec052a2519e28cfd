"""A position bias: a table for each kernel of a pattern, or one matrix for a mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError

Biases = tuple[Tensor | None, ...]
"""For each group of tiles, `(heads, [variants,] update cells, sensor cells)` or None."""


def checked_biases(form: Form, bias: Any, heads: int) -> Any:
    """A user's bias as `Biases`. With a graph for each head, each has those or None."""
    if form.parts:
        if not isinstance(bias, list | tuple) or len(bias) != len(form.parts):
            raise InputError(
                f"a graph for each of {len(form.parts)} heads takes a list of as many biases"
            )
        pairs = zip(form.parts, bias, strict=True)
        return tuple([None if own is None else checked_biases(f, own, 1) for f, own in pairs])
    if form.pattern is not None:
        return _of_pattern(form, list(bias) if isinstance(bias, list | tuple) else [bias], heads)
    if form.kind != "mask" or form.shared:
        raise InputError(
            f"only a pattern, or a mask for each sample, takes a bias, got {form.kind!r}; "
            "use score_mod=, or on an edge list edge_bias="
        )
    size = tuple(bias.shape) if isinstance(bias, Tensor) else type(bias).__name__
    if not isinstance(bias, Tensor) or size[2:] != (form.updates, form.sensors):
        raise InputError(
            "a mask's bias has shape (batch or 1, heads or 1, queries, keys), and the graph "
            f"has {form.updates:,} queries and {form.sensors:,} keys, got {size}"
        )
    return (bias,)


def with_variants(table: Tensor) -> Tensor:
    """One of a pattern's `Biases` as `(heads, variants or 1, update cells, sensor cells)`."""
    return table if table.ndim == 4 else table[:, None]


def flat_biases(form: Form, biases: Biases) -> Tensor:
    """`(heads, entries)`: the tables of every kernel and variant, end to end."""
    kernels = [bias for bias in biases if bias is not None]
    flat = [
        with_variants(bias).expand(-1, variants, -1, -1).flatten(1)
        for bias, (variants, _, _) in zip(kernels, tables.kernel_shapes(form.laid), strict=True)
    ]
    return torch.cat(flat, dim=1) if flat[1:] else flat[0]


def bias_on_edges(form: Form, biases: Biases) -> Tensor:
    """`(heads, edges)`: the bias of each edge of a pattern."""
    flat = flat_biases(form, biases)
    place = tables.edge_table(form.laid, flat.device)[2]
    return F.pad(flat, (0, form.global_tokens * form.sensors))[:, place]


def bias_matrix(form: Form, biases: Biases) -> Tensor:
    """`(…, update, sensor)`: the bias of each pair that is an edge."""
    if form.pattern is not None:
        return form.as_matrix(bias_on_edges(form, biases))
    assert biases[0] is not None
    return biases[0]


def _of_pattern(form: Form, given: list[Any], heads: int) -> Biases:
    shapes, leaders = tables.kernel_shapes(form.laid), form.global_tokens
    if len(given) != len(shapes):
        raise InputError(
            f"the pattern has {len(shapes)} kernels, so it takes as many biases, got {len(given)}"
        )
    biases: list[Tensor | None] = []
    for table, shape in zip(given, shapes, strict=True):
        expected = (heads, *shape[1:])
        size = pinned(table.shape) if isinstance(table, Tensor) else type(table).__name__
        if not isinstance(table, Tensor) or (size != expected and size != (heads, *shape)):
            raise InputError(
                f"bias must have shape (heads, update cells, sensor cells) = {expected}, got {size}"
            )
        biases.append(F.pad(table, (leaders, 0)) if leaders else table)
    return (*biases, None) if leaders else tuple(biases)  # global tokens get none
