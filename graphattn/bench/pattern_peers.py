"""Pattern attention as an expert would write it without this library.

Each peer plans its tables once, outside the timing, and returns `attend(q, k, v, bias)`, where
`bias` is the kernels' biases flattened to `(heads, pairs)`, or None.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.blocks import Blocks
from graphattn.patterns import Pattern, Shape, neighbourhood
from graphattn.patterns.shape import coordinates
from graphattn.patterns.tiling import sensor_steps

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

Core = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_MOST_DENSE_NODES = 2**14
_MOST_SHIFTS = 32


def peers(pattern: Pattern, graph: Blocks, device: torch.device) -> dict[str, Attend]:
    """The peers that suit `pattern`."""
    kernel = pattern.kernels[0]
    single = len(pattern.kernels) == 1
    found: dict[str, Attend] = {}
    cores: dict[str, Core] = {"matmul": _matmul, "SDPA": F.scaled_dot_product_attention}
    for name, core in cores.items():
        if single and len(kernel.update) > 1:
            found[f"gather + {name}"] = _gathered(graph, device, core)
        else:
            found[f"masked blocks + {name}"] = _blocks(pattern, graph, device, core)
        if _is_window(pattern, graph.grid):
            found[f"Swin's reshapes + {name}"] = _windows(pattern, graph, device, core)
    clipped = set(pattern.border) == {"clip"}
    if single and clipped and len(kernel.update) == 1 and len(kernel.sensor) <= _MOST_SHIFTS:
        found["shifted slices"] = _shifts(pattern, graph, device)
    if device.type == "cuda" and graph.updates <= _MOST_DENSE_NODES:
        found["FlexAttention, compiled"] = flex(graph, device)
    side = math.isqrt(len(kernel.sensor))
    if device.type == "cuda" and pattern == neighbourhood(side, int(sensor_steps(kernel)[0])):
        found["NATTEN"] = _natten(graph, side, int(sensor_steps(kernel)[0]))
    return found


def _matmul(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.softmax((q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1) + mask, -1) @ v


def _on_tables(
    update: Tensor, sensor: Tensor, mask_of: Callable[[Tensor | None, Tensor], Tensor], core: Core
) -> Attend:
    slots = update.flatten().argsort()[int((update < 0).sum()) :]
    update, sensor = update.clamp(min=0), sensor.clamp(min=0)

    def gather(x: Tensor, table: Tensor) -> Tensor:
        rows = x.flatten(0, 1).index_select(1, table.flatten())
        return rows.view(len(x), -1, table.shape[1], x.shape[-1])

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        mask = mask_of(bias, q).flatten(0, 1)[None]
        out = core(gather(q, update), gather(k, sensor), gather(v, sensor), mask)
        out = out.reshape(len(v) * v.shape[1], -1, v.shape[-1])
        return out.index_select(1, slots).view(v.shape)

    return attend


def _gathered(graph: Blocks, device: torch.device, core: Core) -> Attend:
    (group,) = graph.tiles(device).groups
    absent = torch.where(group.sensor < 0, -math.inf, 0)[:, None]

    def mask_of(bias: Tensor | None, q: Tensor) -> Tensor:
        if bias is None:
            return absent.to(q.dtype).expand(q.shape[1], -1, -1, -1)
        return (bias.view(len(bias), 1, group.update.shape[1], -1) + absent).to(q.dtype)

    return _on_tables(group.update, group.sensor, mask_of, core)


def _places(graph: Blocks) -> tuple[Tensor, Tensor, Tensor]:
    """Each edge's sensor, update and place in the flattened bias."""
    sensor, update, place, _ = tables.edge_table(graph.laid, torch.device("cpu"))
    start = flat_start = 0
    flat = place.clone()
    for variants, updates, sensors in tables.kernel_shapes(graph.laid):
        pairs = updates * sensors
        own = (place >= start) & (place < start + variants * pairs)
        flat[own] = flat_start + (place[own] - start) % pairs
        start, flat_start = start + variants * pairs, flat_start + pairs
    return sensor, update, flat + 1  # place 0 stands for no edge


def _looked_up(places: Tensor) -> Callable[[Tensor | None, Tensor], Tensor]:
    unbiased = torch.where(places == 0, -math.inf, 0)

    def mask_of(bias: Tensor | None, q: Tensor) -> Tensor:
        if bias is None:
            return unbiased.to(q.dtype).expand(q.shape[1], *places.shape)
        table = F.pad(bias, (1, 0), value=-math.inf).to(q.dtype)
        return table.index_select(1, places.flatten()).view(-1, *places.shape)

    return mask_of


def _blocks(pattern: Pattern, graph: Blocks, device: torch.device, core: Core) -> Attend:
    """Small kernels grouped into blocks of about 16 cells that share the union of their sensors."""
    cells = np.indices(graph.grid).reshape(pattern.ndim, -1).T
    step, side = sensor_steps(pattern.kernels[0]), round(16 ** (1 / pattern.ndim))
    keys = np.hstack([cells % step, cells // (step * side)])
    block = torch.from_numpy(np.unique(keys, axis=0, return_inverse=True)[1].ravel())
    sensor, update, place = _places(graph)
    update_table, row = _table(block, torch.arange(graph.updates), graph.updates)
    sensor_table, column = _table(block[update], sensor, graph.updates)
    places = torch.zeros(*update_table.shape, sensor_table.shape[1], dtype=torch.long)
    places[..., 0] = (update_table < 0).long()  # a spare row must hear something
    places[block[update], row[update], column] = place
    mask_of = _looked_up(places.to(device))
    return _on_tables(update_table.to(device), sensor_table.to(device), mask_of, core)


def _table(block: Tensor, node: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The distinct nodes of each block, padded with −1, and the column of each given pair."""
    codes, inverse = torch.unique(block * nodes + node, return_inverse=True)
    owner = codes // nodes
    column = torch.arange(len(codes)) - torch.searchsorted(owner, owner)
    table = torch.full((int(owner.max()) + 1, int(column.max()) + 1), -1)
    table[owner, column] = codes % nodes
    return table, column[inverse]


def _is_window(pattern: Pattern, grid: tuple[int, ...]) -> bool:
    side = math.isqrt(len(pattern.kernels[0].update))
    box = Shape.box(side, side).shift(side // 2, side // 2)
    boxes = [(kernel.update, kernel.sensor) for kernel in pattern.kernels] == [(box, box)]
    return boxes and set(pattern.border) == {"clip"} and not any(size % side for size in grid)


def _windows(pattern: Pattern, graph: Blocks, device: torch.device, core: Core) -> Attend:
    side, shift = pattern.lattice[0][0], pattern.offset or (0, 0)
    rows, columns = (size // side for size in graph.grid)
    sizes = {"y": rows, "r": side, "x": columns, "c": side}

    def split(x: Tensor) -> Tensor:
        if any(shift):
            x = x.unflatten(2, graph.grid).roll([-s for s in shift], (2, 3)).flatten(2, 3)
        return rearrange(x, "b h (y r x c) d -> b (h y x) (r c) d", **sizes)

    wrapped = torch.tensor(shift) > torch.from_numpy(np.indices(graph.grid)).flatten(1).T
    region = split(wrapped[None, None])[0].to(device)
    apart = torch.where((region[:, :, None] != region[:, None]).any(-1), -math.inf, 0)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        own = (
            q.new_zeros(q.shape[1], 1, 1, 1) if bias is None else bias.view(-1, 1, *apart.shape[1:])
        )
        out = core(split(q), split(k), split(v), (own + apart).to(q.dtype).flatten(0, 1)[None])
        out = rearrange(out, "b (h y x) (r c) d -> b h (y r) (x c) d", **sizes)
        return (out.roll(shift, (2, 3)) if any(shift) else out).flatten(2, 3)

    return attend


def _shifts(pattern: Pattern, graph: Blocks, device: torch.device) -> Attend:
    offsets = coordinates(pattern.kernels[0].sensor)
    reach = int(np.abs(offsets).max())
    views = [
        (slice(None), slice(None), *map(slice, start, start + graph.grid))
        for start in offsets + reach
    ]
    absent = torch.where(graph.tiles(device).groups[0].sensor.T < 0, -math.inf, 0).unflatten(
        1, graph.grid
    )

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        q = q.unflatten(2, graph.grid) * q.shape[-1] ** -0.5
        k, v = (
            F.pad(x.unflatten(2, graph.grid), (0, 0, *[reach] * 2 * pattern.ndim)) for x in (k, v)
        )
        logits = torch.stack([(q * k[view]).sum(-1) for view in views], dim=2) + absent
        if bias is not None:
            logits = logits + bias.view(*bias.shape, *[1] * pattern.ndim)
        weights = logits.softmax(2).to(v.dtype)[..., None].unbind(2)
        out = weights[0] * v[views[0]]
        for weight, view in zip(weights[1:], views[1:], strict=True):
            out = torch.addcmul(out, weight, v[view])
        return torch.flatten(out, 2, -2)

    return attend


def flex(graph: Blocks, device: torch.device) -> Attend:
    sensor, update, place = _places(graph)
    side = -(-graph.updates // 128) * 128  # its kernels look up whole blocks
    places = torch.zeros(side, side, dtype=torch.int32)
    places[update, sensor] = place.int()
    places = places.to(device)

    @functools.cache
    def plan() -> tuple[Callable[..., Tensor], object]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        nodes = graph.updates
        mask = create_block_mask(
            lambda b, h, i, j: places[i, j] > 0, None, None, nodes, nodes, device
        )
        return torch.compile(flex_attention, dynamic=False), mask

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        compiled, mask = plan()
        if bias is None:
            return compiled(q, k, v, None, mask)
        table = F.pad(bias, (1, 0))
        return compiled(q, k, v, lambda score, b, h, i, j: score + table[h, places[i, j]], mask)

    return attend


def _natten(graph: Blocks, side: int, dilation: int) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        import natten

        if bias is not None:
            raise NotImplementedError("it has no position bias; compare with --no-bias")
        q, k, v = (x.transpose(1, 2).unflatten(1, graph.grid) for x in (q, k, v))
        out: Tensor = natten.na2d(q, k, v, kernel_size=side, dilation=dilation)
        return out.flatten(1, 2).transpose(1, 2)

    return attend
