"""Any graph as an edge list, for the scores that only edge lists have."""

import torch

from graphattn.core.forms.base import Form
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.forms.heads import PerHead
from graphattn.core.forms.masks import Mask
from graphattn.core.forms.tiles import Tiles, lay_out


def as_edges(form: Form, device: torch.device) -> Edges:
    """A shared graph keeps its order of edges. Any other lists every pair, and keeps its own."""
    if isinstance(form, Edges):
        return form
    if isinstance(form, Tiles | Mask) and form.shared:
        return form.as_edges(device)
    if not form.shared:
        exists, weights = form.evaluated().matrices(device)
        kept = exists if weights is None else exists & (weights > 0)
        values = None if weights is None else torch.where(kept, weights, 1).flatten(2)
        pairs = lay_out("", (form.updates,), (form.sensors,), 0).as_edges(device).edges
        return Edges(**form.sides(), edges=pairs, values=values, kept=kept.flatten(2).float())
    sensor, update = form.edge_list(device)
    edges = EdgeList(sensor, update, sensor.size(0), repeats=True)
    weights = form.edge_weights(device)
    if isinstance(form, PerHead) and weights is not None:
        live = [own.live_edges(device) for own in form.parts]
        counts = [len(numbers) for numbers in form.edge_numbers(device)]
        each = [
            weights.new_ones(n) if x is None else x.float()
            for x, n in zip(live, counts, strict=True)
        ]
        weights = weights * form.on_union(each)
    return Edges(**form.sides(), edges=edges, values=weights)
