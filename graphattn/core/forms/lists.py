"""Any graph as an edge list, or as the lists of whom its nodes hear for operators that gather."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import within
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import Blocks, lay_out
from graphattn.core.forms.edges import Edges, listed
from graphattn.core.forms.heads import PerHead, join_heads
from graphattn.core.forms.masks import Mask, keys_of, row_lengths
from graphattn.core.forms.nearest import Nearest
from graphattn.core.forms.ranked import Ranked
from graphattn.core.forms.tiles import Tiles, present
from graphattn.core.tensors.tracing import is_eager
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit


class Lists(NamedTuple):
    """Lists of sensors, end to end. The update nodes of a tile share one."""

    sensor: Tensor
    """`(batch or 1, heads or 1, entries)`, with −1 for none and for padding."""
    owner: Tensor
    """`(entries,)`: the list of each entry, in rising order."""
    lists: int
    longest: int | None
    """The most entries in a list, if that is known without counting."""
    list_of_node: Tensor | None = None
    """`(updates,)`. None if each update node has the list of its own number."""

    def starts(self) -> Tensor:
        """Where each list starts, and the last one ends."""
        numbers = torch.arange(self.lists + 1, device=self.owner.device)
        return torch.searchsorted(self.owner, numbers)

    def by_node(self, rows: Tensor) -> Tensor:
        """From `(batch, heads, lists, …)` to `(batch, heads, updates, …)`."""
        return rows if self.list_of_node is None else rows.index_select(2, self.list_of_node)


@torch.no_grad()
def lists_of(form: Form, device: torch.device) -> Lists:
    """The lists of a form that has no `parts`. Those of padded update nodes may not be empty."""
    source = form.source
    if isinstance(form, Blocks) and not isinstance(source, Mask):
        lists = _of_tiles(form, form.tiles(device))
        in_order = isinstance(source, Nearest) and not form.global_tokens  # a tile for each node
        return lists._replace(list_of_node=None) if in_order else lists
    if isinstance(form, Ranked) and form.within is not None:
        form = within.on_edges(form)
    if form.shared:
        return _of_edges(form, device)
    if isinstance(source, Mask) and not source.is_matrix():
        bounds = source.rows_on(device)
        return _of_runs(form, bounds) if _is_readable(bounds) else _of_matrices(form, device)
    return _of_matrices(form, device)


def neighbours(form: Form, device: torch.device) -> tuple[Tensor, Tensor]:
    """`(batch or 1, heads or 1, updates, most)` sensors in rising order, and which are real."""
    tables = [_table(part, device) for part in form.parts or (form,)]
    table = tables[0]
    if form.parts:
        most = max(own.shape[3] for own in tables)
        table = join_heads([F.pad(own, (0, most - own.shape[3]), value=-1) for own in tables], 2)
    table = torch.where(table < 0, form.sensors, table).sort().values
    real = table < form.sensors
    return torch.where(real, table, 0), real


def edges(form: Form) -> tuple[Tensor, Tensor]:
    """`form.edge_list`, or one for each sample of a k-NN graph."""
    if not isinstance(form.source, Nearest):
        return form.edge_list(form.home)
    index, real = neighbours(form, form.home)
    update, column = real.any(0)[0].nonzero(as_tuple=True)
    return index[:, 0, update, column], update.expand(index.shape[0], -1)


def live_edges(form: Form, device: torch.device) -> Tensor:
    """`(batch or 1, heads or 1, edges)`: which of `edges` a sample and head have."""
    if isinstance(form.source, Nearest):
        real = neighbours(form, device)[1]
        return real[:, :, real.any(0)[0]]
    if isinstance(form, PerHead):
        return form.on_union([live_edges(part, device) for part in form.parts])
    if (live := form.live_edges(device)) is not None:
        return live
    return torch.ones(1, 1, form.edge_count(), dtype=torch.bool, device=device)


def as_edges(form: Form, device: torch.device) -> Edges:
    """A shared graph keeps its order of edges. Any other lists every pair, and keeps its own."""
    if isinstance(form, Edges):
        return form
    if isinstance(form, Blocks) and form.shared:
        return form.as_edges(device)
    if isinstance(form, PerHead) and form.shared:
        union = listed(form, *form.edge_list(device), None).edges
        values = form.edge_weights(device) * live_edges(form, device)
        return Edges(**form.sides(), edges=union, values=values)
    exists, weights = form.matrices(device)
    kept = exists if weights is None else exists & (weights > 0)
    weights = None if weights is None else torch.where(kept, weights, 1).flatten(2)
    pairs = lay_out("", (form.updates,), (form.sensors,), 0).as_edges(device).edges
    return Edges(**form.sides(), edges=pairs, values=weights, kept=kept.flatten(2).float())


def _table(form: Form, device: torch.device) -> Tensor:
    """`(batch or 1, heads or 1, updates, most)` sensors, with −1 for none."""
    lists = lists_of(form, device)
    starts = lists.starts()
    most = lists.longest or int(starts.diff().max().clamp(min=1))
    check_limit(
        "the number of nodes times the most neighbours that one has",
        form.updates * most,
        MAX_TABLE_ENTRIES,
        "use graph.edges() or a primitive",
    )
    entry = starts[:-1, None] + torch.arange(most, device=device)
    entry = torch.where(entry < starts[1:, None], entry, -1)
    table = lists.by_node(F.pad(lists.sensor, (0, 1), value=-1)[:, :, entry])
    if form.update_mask is None:
        return table
    return torch.where(form.update_mask[:, None, :, None], table, -1)


def _is_readable(x: Tensor) -> bool:
    return is_eager(x) and not x.is_meta and x.numel() > 0


def _of_tiles(form: Form, tiles: Tiles) -> Lists:
    sensors, owners, list_of_slot, lists, longest = [], [], [], 0, 1
    for update, sensor, _ in tiles.groups:
        count, cells = sensor.size(-2), sensor.size(-1)
        heard = torch.where(present(sensor, form.sensor_mask), sensor, -1).flatten(-2)
        sensors.append(heard if heard.ndim == 3 else heard[None, None])
        numbers = torch.arange(lists, lists + count, device=sensor.device)[:, None]
        owners.append(numbers.expand(-1, cells).flatten())
        list_of_slot.append(numbers.expand(-1, update.size(1)).flatten())
        lists, longest = lists + count, max(longest, cells)
    planes = torch.broadcast_shapes(*(own.shape[:2] for own in sensors))
    return Lists(
        sensor=torch.cat([own.expand(*planes, -1) for own in sensors], dim=2),
        owner=torch.cat(owners),
        lists=lists,
        longest=longest,
        list_of_node=torch.cat(list_of_slot)[tiles.slots],
    )


def _of_edges(form: Form, device: torch.device) -> Lists:
    sensor, update = form.edge_list(device)
    heard = torch.where(live_edges(form, device), sensor, -1)
    return Lists(heard, update.contiguous(), form.updates, None)


def _of_runs(form: Form, rows: Tensor) -> Lists:
    """A run of negative keys fills each query's list to its longest in any sample and head."""
    lengths = row_lengths(rows)
    longest = lengths.amax((0, 1))
    filling = F.pad((lengths - longest)[..., None], (0, 1))
    owner = torch.repeat_interleave(longest)
    heard = (
        keys_of(torch.cat([rows, filling], dim=3)).clamp(min=-1).view(*rows.shape[:2], len(owner))
    )
    if form.sensor_mask is not None:
        real = form.sensor_mask[:, None].take_along_dim(heard.clamp(min=0), dim=2)
        heard = torch.where(real, heard, -1)
    return Lists(heard, owner, form.updates, None)


def _of_matrices(form: Form, device: torch.device) -> Lists:
    exists = form.matrices(device).exists
    heard = torch.where(exists, torch.arange(form.sensors, device=device), -1)
    if _is_readable(exists):
        heard = heard.topk(int(exists.sum(-1).max().clamp(min=1)), sorted=False).values
    owner = torch.arange(form.updates, device=device)[:, None].expand(-1, heard.shape[3])
    return Lists(heard.flatten(2), owner.flatten(), form.updates, heard.shape[3])
