"""Making torch's `BlockMask`, and reading one as a graph."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.flex_attention import BlockMask

from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.masks import Mask
from graphattn.core.graphs import masks
from graphattn.core.graphs.graph import Graph
from graphattn.core.graphs.masks import Shape
from graphattn.core.scores.traced import Traced
from graphattn.core.scores.tracing import trace_mask
from graphattn.errors import check_count


class _Read(NamedTuple):
    """A graph, and all that it was made from."""

    form: Blocks
    facts: tuple[Any, ...]
    tensors: list[Tensor]


_reads: weakref.WeakKeyDictionary[BlockMask, _Read] = weakref.WeakKeyDictionary()


def create_block_mask(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    **options: Any,
) -> BlockMask:
    """torch's function of this name. On a CPU it needs no matrix of all the pairs.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)`, True where that query attends to that key.
        B: The number of samples, or None if the mask is the same for all.
        H: Likewise for the heads.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: Where it will be used. By default, on the accelerator if there is one.
        BLOCK_SIZE: That of the result's blocks. It has no bearing on our speed.
        _compile: For torch's function, which makes the mask on any other device.
        **options: Any further ones of torch's function, which then makes the mask.

    Examples:
        >>> from graphattn.flex import create_block_mask
        >>> create_block_mask(lambda b, h, i, j: j <= i, None, None, 512, 512, "cpu").sparsity()
        37.5
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cpu" or options or torch.compiler.is_compiling():
        return torchs.create_block_mask(
            mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, _compile, **options
        )
    named = {
        "B": 1 if B is None else B,
        "H": 1 if H is None else H,
        "Q_LEN": Q_LEN,
        "KV_LEN": KV_LEN,
    }
    batch, heads, queries, keys = (check_count(name, size) for name, size in named.items())
    sizes = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    traced = trace_mask(mask_mod)
    shape = batch if traced.reads(0) else 1, heads if traced.reads(1) else 1, queries, keys
    form = masks.of_function(traced, shape)
    counts = _edges_in_blocks(form, sizes).expand(batch, heads, -1, -1)
    full = counts == sizes[0] * sizes[1]
    block_mask = BlockMask.from_kv_blocks(
        *_listed((counts > 0) & ~full), *_listed(full), sizes, mask_mod, (queries, keys)
    )
    _remember(block_mask, traced, shape, form)
    return block_mask


def graph_of(block_mask: BlockMask, shape: Shape) -> Graph:
    """The full blocks, and the pairs of the partial ones that its function keeps as of now."""
    traced, (_, _, queries, keys) = trace_mask(block_mask.mask_mod), shape
    batch, heads = (shape[axis] if traced.reads(axis) else 1 for axis in (0, 1))
    shape = batch, heads, queries, keys
    if (read := _reads.get(block_mask)) and read.facts == _facts(block_mask, traced, shape):
        pairs = zip(read.tensors, _tensors(block_mask, traced), strict=True)
        if all(torch.equal(*pair) for pair in pairs):
            return Graph(read.form)
    form = masks.of_blocks(traced, shape, block_mask.BLOCK_SIZE, *blocks_of(block_mask, keys))
    _remember(block_mask, traced, shape, form)
    return Graph(form)


def blocks_of(block_mask: BlockMask, keys: int) -> tuple[Tensor, Tensor]:
    """Which blocks are partial and which are full, as `(batch or 1, heads or 1, rows, columns)`."""
    columns = -(-keys // block_mask.BLOCK_SIZE[1])

    def marked(counts: Tensor, indices: Tensor) -> Tensor:
        listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = torch.where(listed, indices.long().clamp(max=columns), columns)
        blank = listed.new_zeros(*listed.shape[:-1], columns + 1)
        return blank.scatter(-1, places, True)[(None,) * (4 - listed.ndim)][..., :-1]

    partial = marked(block_mask.kv_num_blocks, block_mask.kv_indices)
    if block_mask.full_kv_num_blocks is None or block_mask.full_kv_indices is None:
        return partial, torch.zeros_like(partial)
    return partial, marked(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def _remember(block_mask: BlockMask, traced: Traced, shape: Shape, form: Blocks) -> None:
    copies = [x.detach().clone() for x in _tensors(block_mask, traced)]
    _reads[block_mask] = _Read(form, _facts(block_mask, traced, shape), copies)


def _facts(block_mask: BlockMask, traced: Traced, shape: Shape) -> tuple[Any, ...]:
    constants = [x for x in traced.objects if not callable(x)]
    counts = block_mask.BLOCK_SIZE, len(_tensors(block_mask, traced))
    return shape, counts, traced.text, traced.numbers, repr(constants)


def _tensors(block_mask: BlockMask, traced: Traced) -> list[Tensor]:
    partial = block_mask.kv_num_blocks, block_mask.kv_indices
    full = block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    return [x for x in (*partial, *full, *traced.tensors) if x is not None]


def _edges_in_blocks(form: Blocks, sizes: tuple[int, int]) -> Tensor:
    mask = form.source
    assert isinstance(mask, Mask)
    (tall, wide), rows = sizes, mask.rows[(None,) * (4 - mask.rows.ndim)]
    if mask.is_matrix():
        by_query = F.pad(rows, (0, -form.sensors % wide)).unflatten(3, (-1, wide)).sum(4)
    else:
        borders = torch.arange(0, form.sensors + wide, wide, device=rows.device)
        runs = zip(rows[..., ::2].split(1, dim=3), rows[..., 1::2].split(1, dim=3), strict=True)
        by_query = sum(borders.clamp(first, stop) for first, stop in runs).diff()  # type: ignore[union-attr]
    by_query = F.pad(by_query, (0, 0, 0, -form.updates % tall))
    return torch.unflatten(by_query, 2, (-1, tall)).sum(3)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns first."""
    columns = blocks.int().argsort(dim=3, descending=True, stable=True)
    return blocks.sum(3).int(), columns.int()
