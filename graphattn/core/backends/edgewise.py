"""Rewriting a call as one on a plainer edge list, for back ends that know only pairs of nodes."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Changes, Dot, prepared, unchanged, ungrouped
from graphattn.core.backends.modifying import renumbered
from graphattn.core.forms.base import Form, both
from graphattn.core.forms.biases import bias_matrix
from graphattn.core.forms.edges import EdgeList, Edges, earlier
from graphattn.core.forms.tiles import Tiles
from graphattn.core.scores.tracing import trace_score
from graphattn.core.tensors.precision import wide

REPEAT_KEY = 0x3C6EF372
"""What each repeat of an edge adds to its sensor's key for dropout. Even, so keys stay odd."""


def repeats(form: Form) -> bool:
    return isinstance(form, Edges) and form.edges.repeats


def edge_keys(call: Call) -> Tensor:
    """Dropout's key for the sensor's end of each edge."""
    assert call.dropout is not None
    sensor, update = call.form.edge_list(call.v.device)
    keys = call.dropout.sensor_keys[sensor]
    return keys + earlier(sensor, update).int() * REPEAT_KEY if repeats(call.form) else keys


def expanded(call: Call, if_repeats: bool = False) -> Call:
    """`call` with a sensor for each edge, if it has edge features, or `if_repeats` and repeats.

    That costs a key and a value for each edge. In return, the edges' features can be added to
    those, and the repeats of an edge can be told apart.
    """
    form = call.form
    if call.features is None and not (if_repeats and repeats(form)):
        return call
    assert isinstance(form, Edges)
    sensor, update = form.edge_list(call.v.device)
    count = sensor.size(0)
    live = Form.live_edges(form, call.v.device)
    others = None if call.self_loops else (sensor != update)[None]
    live = both(None if live is None else live[:, 0], others)
    edges = EdgeList(torch.arange(count, device=sensor.device), update, count)

    def gathered(x: Tensor) -> Tensor:
        return x.index_select(2, sensor)

    call = call._replace(
        form=dataclasses.replace(form, edges=edges, sensors=count, sensor_mask=live, apart=True),
        score=call.score.changed(Changes(unchanged, gathered, unchanged, unchanged)),
        v=gathered(call.v),
        self_loops=True,
        score_mod=renumbered(call, lambda h, i, j: (h, i, sensor[j])),
        dropout=call.dropout and call.dropout._replace(sensor_keys=edge_keys(call)),
    )
    return call if call.features is None else _with_features(ungrouped(call))


def flattened(call: Call) -> Call:
    """A call on a graph for each sample and head, as one on their disjoint union."""
    call = prepared(call)
    form, score, dropout, mod = call.form, call.score, call.dropout, call.score_mod
    (batch, heads, sensors), updates = call.v.shape[:3], form.updates
    exists, weights = form.matrices(call.v.device)
    if not call.self_loops:
        exists = exists & ~torch.eye(updates, dtype=torch.bool, device=exists.device)
    exists, planes = exists.expand(batch, heads, updates, sensors), batch * heads
    plane, update, sensor = exists.flatten(0, 1).nonzero(as_tuple=True)

    def joined(x: Tensor) -> Tensor:
        return x.flatten(0, 2)[None, None]

    def on_edges(matrix: Tensor) -> Tensor:
        return matrix.expand_as(exists)[exists][None, None]

    def on_union(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        assert mod is not None
        return mod(x, i // updates // heads, i // updates % heads, i % updates, j % sensors)

    if isinstance(score, Dot) and score.tables is not None:
        score = score._replace(tables=None, on_edges=on_edges(bias_matrix(form, score.tables)))
    if isinstance(form.source, Tiles) and form.source.key_bias is not None:
        score = score._replace(on_edges=on_edges(form.source.key_bias[:, :, None]))
    if dropout is not None:
        own, theirs = joined(dropout.update_keys), dropout.sensor_keys.repeat(planes)
        dropout = dropout._replace(update_keys=own, sensor_keys=theirs)
    union = Edges(
        sensors=planes * sensors,
        updates=planes * updates,
        from_scores=form.from_scores,
        edges=EdgeList(plane * sensors + sensor, plane * updates + update, len(plane)),
        values=None if weights is None else on_edges(weights),
    )
    return call._replace(
        form=union,
        score=score.changed(Changes(joined, joined, unchanged, unchanged)),
        v=joined(call.v),
        heads=1,
        self_loops=True,
        dropout=dropout,
        score_mod=None if mod is None else trace_score(on_union, call.v),
        sinks=None if call.sinks is None else call.sinks.repeat(batch).repeat_interleave(updates),
    )


def _with_features(call: Call) -> Call:
    assert call.features is not None
    features, to_keys, to_values = call.features
    dtype = wide(call.v.dtype)
    if (live := call.form.sensor_mask) is not None:
        features = torch.where(live[..., None], features, 0)

    def added(rows: Tensor, matrix: Tensor | None) -> Tensor:
        return rows if matrix is None else rows + features[:, None].to(dtype) @ matrix.mT.to(dtype)

    score: Any = call.score
    score = score if to_keys is None else score._replace(k=added(score.k, to_keys))
    return call._replace(score=score, v=added(call.v, to_values), features=None)
