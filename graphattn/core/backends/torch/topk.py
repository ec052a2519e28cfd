"""Top-k, which keeps only its inputs and makes its graph again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Additive, Call, Dot, ungrouped
from graphattn.core.backends.torch import dense, edges
from graphattn.core.forms import within
from graphattn.core.forms.ranked import Ranked


def run(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Ranked)
    if call.primitive == "degrees":
        whole = form if form.within is None else within.on_edges(form)
        return torch.cat(whole.degrees(call.v.device, call.v.dtype), dim=-1)
    if form.within is None:
        return _in_blocks(dense.run, call, form.updates * form.sensors)
    if call.primitive == "picks":
        assert call.score.on_edges is not None
        return within.weights_from(form, call.score.on_edges)
    dim = max(form.q.shape[-1], call.v.shape[-1])
    return _in_blocks(_on_picks, call, form.within.edge_count() * dim)


def _on_picks(call: Call) -> Tensor:
    assert isinstance(call.form, Ranked)
    return edges.run(call._replace(form=within.on_edges(call.form)))


def _in_blocks(work: Callable[[Call], Tensor], call: Call, size: int) -> Tensor:
    call = ungrouped(call)
    form, score, dropout = call.form, call.score, call.dropout
    assert isinstance(form, Ranked)
    ends = [score[0], score[1]] if isinstance(score, Dot | Additive) else []
    keys = [] if dropout is None else [dropout.update_keys]

    def block(part: Ranked, v: Tensor, *rest: Tensor) -> Tensor:
        fields: list[Any] = [*rest[: len(ends)], *score[len(ends) :]]
        own = type(score)(*fields)
        dropped = None if dropout is None else dropout._replace(update_keys=rest[-1])
        return work(Call(part, call.primitive, own, v, v.shape[1], call.self_loops, dropped))

    return form.in_blocks(block, [call.v, *ends, *keys], size)
