"""The walks of graphs that no pattern gives. They are made on the device and never wait for it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.triton.blocks import SIZES, Walk

EDGE_SEATS, EDGE_COLUMNS = 16, 32
TILE_SEATS = SIZES[-1]


def edge_lists(mine: Tensor, theirs: Tensor, nodes: int) -> list[Tensor]:
    """What `of_edges` needs, from the two ends of each edge as `(batch, heads, edges)`.

    An entry is one edge, and a block is a run of nodes. −1 at either end is no edge.
    """
    mine, order = mine.int().sort(dim=-1, stable=True)
    bounds = torch.arange(0, nodes + EDGE_SEATS, EDGE_SEATS, dtype=torch.int32, device=mine.device)
    starts = torch.searchsorted(mine, bounds.repeat(*mine.shape[:2], 1))
    bits = torch.ones_like(mine) << (mine % EDGE_SEATS)
    partners, own = theirs.gather(-1, order).int(), _runs(nodes, EDGE_SEATS, mine.device)
    return [own, starts[..., :-1].clone(), starts[..., 1:].clone(), partners, bits, order.int()]


def of_edges(lists: Sequence[Tensor]) -> Walk:
    own, begin, end, partners, bits, order = lists
    return Walk(own, begin, end, partners, bits, EDGE_COLUMNS, True, numbers=order.view(-1, 1))


def of_chosen(tables: Sequence[Tensor], by_sensor: bool, updates: int, sensors: int) -> Walk:
    """`tables` holds each group's update table and then its sensor table."""
    planes = tables[1].shape[:2]
    groups = [
        (update, sensor.expand(*planes, -1, -1))
        for update, sensor in zip(tables[::2], tables[1::2], strict=True)
    ]
    if tables[0].shape[1] > 1:
        return _tiles_by_sensor(groups, sensors) if by_sensor else _tiles_by_update(groups)
    # With one cell a tile, as in k-NN, nothing is known to be shared.
    ends = [torch.broadcast_tensors(u[:, :, None], s[:, :, :, None]) for u, s in groups]
    update, sensor = (torch.cat([x.flatten(2) for x in end], 2) for end in zip(*ends, strict=True))
    sides = (sensor, update, sensors) if by_sensor else (update, sensor, updates)
    return of_edges(edge_lists(*sides))


def _tiles_by_update(groups: Sequence[tuple[Tensor, Tensor]]) -> Walk:
    own, lists = zip(*[_in_blocks(*group) for group in groups], strict=True)
    lengths = torch.cat([x.new_full((1, 1, x.shape[2]), x.shape[3]) for x in lists], 2)
    end, partners = lengths.cumsum(2), torch.cat([x.flatten(2).int() for x in lists], 2)
    return Walk(torch.cat(own), end - lengths, end, partners, None, TILE_SEATS, skewed=True)


def _tiles_by_sensor(groups: Sequence[tuple[Tensor, Tensor]], sensors: int) -> Walk:
    """A block is a run of sensors, and its list holds the tiles that hear any of them."""
    cells, lists = zip(*[_in_blocks(*group) for group in groups], strict=True)
    own = _runs(sensors, TILE_SEATS, cells[0].device)
    heard = [
        x.new_zeros(*x.shape[:3], len(own)).scatter_add_(
            3, x.clamp(min=0) // TILE_SEATS, (x >= 0).long() << (x % TILE_SEATS)
        )
        for x in lists
    ]
    bits = torch.cat(heard, 2).transpose(2, 3)
    tiles = (bits == 0).byte().argsort(dim=3, stable=True)
    begin = torch.arange(len(own), device=own.device)[None, None] * tiles.shape[3]
    end, partners = begin + (bits != 0).sum(3), tiles.flatten(2).int()
    bits = bits.gather(3, tiles).flatten(2)
    return Walk(own, begin, end, partners, bits, TILE_SEATS, cells=torch.cat(cells))


def _in_blocks(update: Tensor, sensor: Tensor) -> tuple[Tensor, Tensor]:
    """A group's tables with tiles of exactly `TILE_SEATS` cells."""
    own = F.pad(update.int(), (0, -update.shape[1] % TILE_SEATS), value=-1)
    copies = sensor[:, :, :, None].expand(-1, -1, -1, own.shape[1] // TILE_SEATS, -1)
    return own.reshape(-1, TILE_SEATS), copies.flatten(2, 3).long()


def _runs(nodes: int, seats: int, device: torch.device) -> Tensor:
    every = torch.arange(nodes, dtype=torch.int32, device=device)
    return F.pad(every, (0, -nodes % seats), value=-1).view(-1, seats)
