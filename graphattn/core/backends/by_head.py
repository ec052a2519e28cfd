"""A call on a graph for each head, as one call a head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Changes, unchanged
from graphattn.core.backends.modifying import renumbered
from graphattn.core.forms.base import Form
from graphattn.core.forms.heads import PerHead, join_heads
from graphattn.core.tensors.heads import one_head


def split(call: Call) -> list[Call]:
    assert isinstance(call.form, PerHead)
    numbers = None if call.score.on_edges is None else call.form.edge_numbers(call.v.device)
    return [
        _of_head(call, head, form, None if numbers is None else numbers[head])
        for head, form in enumerate(call.form.parts)
    ]


def joined(call: Call, results: Sequence[Tensor]) -> Tensor:
    assert isinstance(call.form, PerHead)
    if call.primitive == "scores":
        return call.form.on_union(results)
    # With the heads of a node side by side in memory, a layer joins them without a copy.
    return torch.cat([own.transpose(1, 2) for own in results], 2).transpose(1, 2)


def degrees(each: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return join_heads([own[0] for own in each], 1), join_heads([own[1] for own in each], 1)


def _of_head(call: Call, head: int, form: Form, edges: Tensor | None) -> Call:
    def own(tensor: Tensor) -> Tensor:
        return one_head(tensor, head, call.heads)

    score: Any = call.score
    if score.kind == "dot" and score.tables is not None:
        score = score._replace(tables=score.tables[head])
    score = score.changed(Changes(own, own, lambda x: own(x)[..., edges], unchanged))
    dropout = call.dropout
    if dropout is not None:
        dropout = dropout._replace(update_keys=own(dropout.update_keys))
    return call._replace(
        form=form,
        score=score,
        v=own(call.v),
        heads=1,
        dropout=dropout,
        score_mod=renumbered(call, lambda h, i, j: (h + head, i, j)),
        sinks=None if call.sinks is None else call.sinks[head : head + 1],
    )
