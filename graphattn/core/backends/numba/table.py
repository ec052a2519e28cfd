"""The CPU kernels' path for each layout."""

from torch import Tensor

from graphattn.core.backends import ranked
from graphattn.core.backends.call import Call
from graphattn.core.backends.numba import block_paths, edge_paths, topk
from graphattn.core.backends.table import Path


def _run_edges(call: Call) -> Tensor:
    """The kernels of edge lists take no user's score. For one, each query is a block."""
    return block_paths.run(call) if call.is_custom else edge_paths.run(call)


PATHS = {
    "blocks": Path(block_paths.run, block_paths.refusal, block_paths.pays_off),
    "edges": Path(_run_edges, block_paths.refusal),
    "ranked": Path(topk.run, ranked.refusal),
}
