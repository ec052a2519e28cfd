"""A mask, some queries at a time and only over the keys that they span, in bounded memory."""

import dataclasses

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from graphattn.core.backends.call import Call, Changes, Dot, unchanged
from graphattn.core.backends.modifying import renumbered
from graphattn.core.backends.torch import dense
from graphattn.core.forms.masks import Mask, window_of
from graphattn.core.tensors.tracing import is_eager, is_exporting

PAIRS_ON_CPU, PAIRS_ELSEWHERE = 2**22, 2**26
"""Over all samples and heads, in one step. A step has at least `_FEWEST_QUERIES`."""
MOST_COMPILED_PAIRS = 2**28
"""A trace cannot tell which keys to skip, and holds all pairs. Above this, its graph breaks."""
_FEWEST_QUERIES = 64
_LONG = 1024


def takes(call: Call) -> bool:
    """Whether it is on a mask, or has a user's score on long rows of full attention."""
    form, score = call.form, call.score
    if call.is_custom and form.pattern == "" and isinstance(score, Dot):
        return score.tables is None and score.on_edges is None and form.sensors > _LONG
    return isinstance(form.source, Mask)


def run(call: Call) -> Tensor:
    form, mask = call.form, call.form.source
    pairs = call.v.shape[0] * call.heads * form.updates * form.sensors
    if torch.compiler.is_compiling() and not is_exporting() and pairs > MOST_COMPILED_PAIRS:
        out: Tensor = torch.compiler.disable(run)(call)
        return out
    if not isinstance(mask, Mask):
        mask = Mask(torch.tensor([0, form.sensors], device=call.v.device).expand(form.updates, 2))
    most = PAIRS_ON_CPU if call.v.is_cpu else PAIRS_ELSEWHERE
    if not is_eager(call.v) or call.v.is_meta:
        return dense.run(call)
    step = max(most // max(len(call.v) * call.heads * form.sensors, 1), _FEWEST_QUERIES)
    if step >= form.updates:
        return dense.run(call)
    cutter, rows = _Cutter(step), mask.rows_on(call.v.device).split(step, dim=-2)
    spans = [_span(own, form.sensors, step) for own in rows]
    parts = [
        checkpoint(_part, call, cutter, own, step * number, span, use_reentrant=False)
        for number, (own, span) in enumerate(zip(rows, spans, strict=True))
    ]
    return torch.cat(parts, dim=2)


class _Cutter:
    """Slices, made from pieces. The gradient of a plain slice is as large as the whole tensor."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.pieces: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def __call__(self, x: Tensor, span: slice) -> Tensor:
        """`x[:, :, span]`, where `span` starts at a multiple of the step."""
        if id(x) not in self.pieces:
            self.pieces[id(x)] = x, x.split(self.step, dim=2)
        pieces = self.pieces[id(x)][1]
        return torch.cat(pieces[span.start // self.step : -(-span.stop // self.step)], dim=2)


def _span(rows: Tensor, keys: int, step: int) -> slice:
    """Whole steps of keys, at least one, that hold all the edges of `rows`."""
    if rows.dtype == torch.bool:
        ends = rows.flatten(0, -2).any(0).nonzero()
    else:
        first, stop = rows[..., ::2], rows[..., 1::2]
        ends = torch.cat([first[stop > first], stop[stop > first] - 1])
    low, high = (int(ends.min()), int(ends.max())) if len(ends) else (0, 0)
    return slice(low - low % step, min(high - high % step + step, keys))


def _part(call: Call, cut: _Cutter, rows: Tensor, first: int, keys: slice) -> Tensor:
    form = call.form
    queries, exists = slice(first, first + rows.shape[-2]), window_of(rows, keys.start, keys.stop)
    if not call.self_loops:
        query, key = (torch.arange(s.start, s.stop, device=rows.device) for s in (queries, keys))
        exists = exists & (query[:, None] != key)

    def pairs(matrix: Tensor) -> Tensor:
        return cut(matrix, queries)[..., keys]

    values = form.values
    part = dataclasses.replace(
        form,
        updates=exists.shape[-2],
        sensors=exists.shape[-1],
        source=Mask(exists),
        values=None if values is None else values[..., queries, keys],
        update_mask=None if form.update_mask is None else form.update_mask[:, queries],
        sensor_mask=None if form.sensor_mask is None else form.sensor_mask[:, keys],
    )
    if (dropout := call.dropout) is not None:
        own, theirs = dropout.update_keys[..., queries], dropout.sensor_keys[keys]
        dropout = dropout._replace(update_keys=own, sensor_keys=theirs)
    changes = Changes(lambda x: cut(x, queries), lambda x: cut(x, keys), unchanged, pairs)
    return dense.run(
        call._replace(
            form=part,
            score=call.score.changed(changes),
            v=cut(call.v, keys),
            self_loops=True,
            dropout=dropout,
            score_mod=renumbered(call, lambda h, i, j: (h, i + first, j + keys.start)),
        )
    )
