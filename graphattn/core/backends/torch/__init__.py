"""Plain torch operations: any device, any derivative, exportable."""

from graphattn.core.backends.call import Call
from graphattn.core.backends.table import Path, Table, custom, edge_lists, per_sample, shared
from graphattn.core.backends.torch import edges, masks, tiles, topk
from graphattn.core.backends.torch.tiles import is_ordinary

__all__ = ["is_ordinary", "paths", "refusal"]

_PATHS = {
    **shared("tiles", Path(tiles.run)),
    **edge_lists(Path(edges.run)),
    **per_sample("mask", Path(masks.run)),
    **per_sample("ranked", Path(topk.run)),
    ("ranked", "degrees", "own"): Path(topk.degrees),
    **per_sample("within", Path(topk.run_within)),
    ("within", "picks", "given"): Path(edges.picks),
    **per_sample("chosen", Path(tiles.run)),
    **custom(Path(tiles.run), "tiles", "chosen"),
    **custom(Path(edges.run), "edges"),
    **custom(Path(masks.run), "mask"),
}


def paths() -> Table:
    return _PATHS


def refusal(call: Call) -> str | None:
    return None
