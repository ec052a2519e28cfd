"""Plain torch operations: any device, any derivative, exportable."""

from torch import Tensor

from graphattn.core.backends.call import Call
from graphattn.core.backends.table import Path, Table
from graphattn.core.backends.torch import edges, masks, tiles, topk
from graphattn.core.backends.torch.tiles import is_ordinary

__all__ = ["is_ordinary", "paths", "refusal"]


def _run_blocks(call: Call) -> Tensor:
    return masks.run(call) if masks.takes(call) else tiles.run(call)


_PATHS = {"blocks": Path(_run_blocks), "edges": Path(edges.run), "ranked": Path(topk.run)}


def paths() -> Table:
    return _PATHS


def refusal(call: Call) -> str | None:
    return None
