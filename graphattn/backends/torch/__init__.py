"""Plain torch operations: any device, any derivative, exportable."""

from graphattn.backends.call import Call
from graphattn.backends.table import Path, Table, per_sample, shared
from graphattn.backends.torch import dense, edges, tiles
from graphattn.backends.torch.tiles import is_ordinary

__all__ = ["is_ordinary", "paths", "refusal"]

_PATHS = {
    **shared("tiles", Path(tiles.run)),
    **shared("edges", Path(edges.run)),
    **per_sample("dense", Path(dense.run)),
    **per_sample("ranked", Path(dense.run)),
    **per_sample("within", Path(edges.run_within)),
    ("within", "picks", "given"): Path(edges.picks),
    **per_sample("chosen", Path(tiles.run)),
}


def paths() -> Table:
    return _PATHS


def refusal(call: Call) -> str | None:
    return None
