"""A call on an edge list, as one in which each edge has a sensor of its own.

That costs a key and a value for each edge. In return, a back end that knows only pairs of nodes can
add the edges' features to those, and can tell the repeats of an edge apart.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Changes, unchanged, ungrouped
from graphattn.core.backends.modifying import renumbered
from graphattn.core.forms.base import Form, both
from graphattn.core.forms.edges import EdgeList, Edges, earlier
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
    """`call` itself, unless it has edge features, or `if_repeats` is set and its graph has some."""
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
