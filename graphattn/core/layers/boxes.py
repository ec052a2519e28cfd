"""Padded samples, each on the box around its real cells, where it gives what it gives alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Grid
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.edges import listed
from graphattn.core.forms.masks import Mask
from graphattn.core.layers.tokens import Nodes
from graphattn.core.tensors.precision import widened
from graphattn.core.tensors.private import is_transformed
from graphattn.core.tensors.tracing import is_exporting
from graphattn.errors import InputError
from graphattn.patterns.lattice import period

Attend = Callable[[Nodes, Nodes], tuple[Tensor, Form | None]]
"""From the update nodes and the sensors to `(batch, updates, dim)`, and any weighted graph."""


class Box(NamedTuple):
    """Each is `(batch or 1, axes)`."""

    start: Tensor
    size: Tensor


class _Crop(NamedTuple):
    """The samples of one side that share a box."""

    samples: Tensor
    nodes: Tensor
    """The global tokens, and then the box's cells."""
    grid: Grid


def box_of(grid: Grid, mask: Tensor | None, device: torch.device) -> Box:
    """The least box around each sample's real cells. A sample without any has the whole grid."""
    whole = torch.tensor([grid], device=device)
    if mask is None:
        return Box(torch.zeros_like(whole), whole)
    cells = mask[:, -math.prod(grid) :].unflatten(1, (*grid, 1))
    lines = [cells.movedim(1 + axis, 1).flatten(2).any(2).int() for axis in range(len(grid))]
    before = torch.stack([line.argmax(1) for line in lines], dim=1)
    after = torch.stack([line.flip(1).argmax(1) for line in lines], dim=1)
    return Box(before, whole - before - after)


def on_boxes(
    attend: Attend, updates: Nodes, sensors: Nodes, patterns: Sequence[str]
) -> tuple[Tensor, Form | None]:
    """`attend`, called once for each box that some samples have. `patterns` are laid on those."""
    if is_exporting():
        raise InputError(
            "this layer lays its graph on each sample's real cells, so it cannot be exported with "
            "a padding mask; export it without one"
        )
    if torch.compiler.is_compiling():  # the sizes depend on the mask's values
        return torch.compiler.disable(on_boxes)(attend, updates, sensors, patterns)  # type: ignore[no-any-return]
    update_crops, sensor_crops = _crops(updates, sensors, patterns)
    if [(u.grid, s.grid) for u, s in zip(update_crops, sensor_crops, strict=True)] == [
        (updates.grid, sensors.grid)
    ]:
        return attend(updates, sensors)

    cut = _cut(updates, update_crops)
    heard = cut if sensors is updates else _cut(sensors, sensor_crops)
    outs, forms = zip(*map(attend, cut, heard), strict=True)
    batch, nodes, _ = updates.features.shape
    rows = torch.cat([out.flatten(0, 1) for out in outs])
    out = rows.new_zeros(batch * nodes, rows.shape[1])
    out = out.index_copy(0, _rows(updates, update_crops), rows).unflatten(0, (batch, nodes))
    if forms[0] is None:
        return out, None
    whole = Form(
        sensors=sensors.features.shape[1],
        updates=nodes,
        grid=updates.grid,
        sensor_grid=sensors.grid,
        global_tokens=updates.global_tokens,
        apart=sensors is not updates,
        from_scores=forms[0].from_scores,
    )
    join = _joined_edges if all(form.shared for form in forms) else _joined_matrices
    return out, join(whole, forms, update_crops, sensor_crops, out)


def _crops(
    updates: Nodes, sensors: Nodes, patterns: Sequence[str]
) -> tuple[list[_Crop], list[_Crop]]:
    """For each pair of boxes that occurs, the crop of the update nodes and that of the sensors."""
    own = _spans(updates, _periods(patterns, len(updates.grid)))
    theirs = own if sensors is updates else _spans(sensors, [1] * len(sensors.grid))
    samples = defaultdict(list)
    for sample, pair in enumerate(zip(own, theirs, strict=True)):
        samples[pair].append(sample)
    return (
        [_crop(updates, spans, some) for (spans, _), some in samples.items()],
        [_crop(sensors, spans, some) for (_, spans), some in samples.items()],
    )


def _periods(patterns: Sequence[str], axes: int) -> list[int]:
    """On each axis, what the size must be a multiple of for `patterns` to wrap."""
    periods = [1] * axes
    for pattern in map(tables.decode, filter(None, patterns)):
        for axis, border in enumerate(pattern.border[:axes]):
            if border == "wrap":
                periods[axis] = math.lcm(periods[axis], period(pattern.lattice, axis))
    return periods


def _spans(nodes: Nodes, periods: Sequence[int]) -> list[tuple[range, ...]]:
    """Each sample's box. One on which a pattern could not wrap takes in some padding."""
    box = box_of(nodes.grid, nodes.mask, nodes.features.device)
    rows: Any = torch.stack(box, dim=2).expand(len(nodes.features), -1, -1)
    rows = rows if is_transformed() else rows.tolist()  # which torch 2.4 refuses under torch.func

    def span(start_and_size: Sequence[int], length: int, multiple: int) -> range:
        start, size = map(int, start_and_size)
        size += -size % multiple
        stop = min(start + size, length)
        return range(max(stop - size, 0), stop)

    return [tuple(map(span, row, nodes.grid, periods)) for row in rows]


def _crop(nodes: Nodes, spans: Sequence[range], samples: list[int]) -> _Crop:
    device, leaders = nodes.features.device, nodes.global_tokens
    numbers = torch.arange(nodes.features.shape[1], device=device)
    cells = numbers[leaders:].view(nodes.grid)[tuple(slice(s.start, s.stop) for s in spans)]
    kept = torch.cat([numbers[:leaders], cells.flatten()])
    return _Crop(torch.tensor(samples, device=device), kept, tuple(cells.shape))


def _rows(nodes: Nodes, crops: Sequence[_Crop]) -> Tensor:
    """Where the nodes of all the crops stand in the flattened batch."""
    length = nodes.features.shape[1]
    return torch.cat([(crop.samples[:, None] * length + crop.nodes).flatten() for crop in crops])


def _cut(nodes: Nodes, crops: Sequence[_Crop]) -> list[Nodes]:
    """One gather serves all the crops, so the backward pass fills one gradient."""
    rows, shapes = _rows(nodes, crops), [(len(crop.samples), len(crop.nodes)) for crop in crops]

    def cut(x: Tensor) -> list[Tensor]:
        parts = x.flatten(0, 1).index_select(0, rows).split([math.prod(own) for own in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    mask = None if nodes.mask is None else nodes.mask.expand(len(nodes.features), -1)
    masks = [None] * len(crops) if mask is None else cut(mask)
    return list(map(Nodes, cut(nodes.features), [crop.grid for crop in crops], masks))


def _joined_edges(
    whole: Form,
    forms: Sequence[Form],
    updates: Sequence[_Crop],
    sensors: Sequence[_Crop],
    like: Tensor,
) -> Form:
    """The edges of all the crops' graphs, with weight 0 where a sample lacks one."""
    codes, weights = [], []
    for form, own, theirs in zip(forms, updates, sensors, strict=True):
        sensor, update = form.edge_list(like.device)
        codes.append(own.nodes[update] * whole.sensors + theirs.nodes[sensor])
        found, live = form.edge_weights(like.device), form.live_edges(like.device)
        found = like.new_ones(len(sensor)) if found is None else found
        weights.append(torch.atleast_2d(found if live is None else found * live))
    union, numbers = torch.unique(torch.cat(codes), return_inverse=True)
    values = weights[0].new_zeros(len(like), weights[0].shape[-2], len(union))
    head = torch.arange(values.shape[1], device=like.device)[:, None]
    for own, number, found in zip(updates, numbers.split([*map(len, codes)]), weights, strict=True):
        values.index_put_((own.samples[:, None, None], head, number), found, accumulate=True)
    return listed(whole, union % whole.sensors, union // whole.sensors, values)


def _joined_matrices(
    whole: Form,
    forms: Sequence[Form],
    updates: Sequence[_Crop],
    sensors: Sequence[_Crop],
    like: Tensor,
) -> Form:
    whole.check_dense()
    matrices = [form.matrices(like.device) for form in forms]
    heads = max(own.exists.shape[1] for own in matrices if own.exists.ndim == 4)
    exists = like.new_zeros(len(like), heads, whole.updates, whole.sensors, dtype=torch.bool)
    values, head = widened(like).new_zeros(exists.shape), torch.arange(heads, device=like.device)
    for found, own, theirs in zip(matrices, updates, sensors, strict=True):
        place = own.samples[:, None, None, None], head[:, None, None], own.nodes[:, None]
        exists[(*place, theirs.nodes)] = found.exists
        values[(*place, theirs.nodes)] = 1 if found.weights is None else found.weights
    return Blocks(**whole.sides(), source=Mask(exists), values=values)
