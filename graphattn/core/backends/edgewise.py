"""A call on an edge list, as one in which each edge has a sensor of its own.

That costs a key and a value for each edge. In return, a back end that knows only pairs of nodes can
tell the repeats of an edge apart.
"""

import dataclasses

import torch

from graphattn.core.backends.call import Call, Changes, unchanged
from graphattn.core.forms.base import both
from graphattn.core.forms.edges import EdgeList, Edges


def if_needed(call: Call) -> Call:
    """`call`, or its equal on a graph without repeats if those can differ in it."""
    form = call.form
    differ = call.score.on_edges is not None or call.dropout or call.primitive == "scores"
    if not (differ and isinstance(form, Edges) and form.edges.has_repeats()):
        return call
    sensor, update = form.edge_list(call.v.device)
    count = len(sensor)
    real = None if form.sensor_mask is None else form.sensor_mask[:, sensor]
    form = dataclasses.replace(
        form,
        edges=EdgeList(torch.arange(count, device=sensor.device), update, count),
        sensors=count,
        sensor_mask=both(real, None if call.self_loops else (sensor != update)[None]),
        apart=True,
    )
    score = call.score.changed(Changes(unchanged, lambda x: x[:, :, sensor], unchanged, unchanged))
    dropout = call.dropout and call.dropout._replace(sensor_keys=call.dropout.sensor_keys[sensor])
    v = call.v[:, :, sensor]
    return call._replace(form=form, score=score, v=v, self_loops=True, dropout=dropout)
