"""Plain torch operations: any device, exportable."""

from torch import Tensor

from graphattn.backends import reference
from graphattn.backends.call import Call
from graphattn.backends.torch import edges, tiles
from graphattn.graphs.tiles import TileGraph


def refusal(call: Call) -> str | None:
    return None


def run(call: Call) -> Tensor:
    if isinstance(call.graph, TileGraph):
        return tiles.run(call, call.graph)
    if call.graph.per_sample:  # these graphs are dense, so the equations are the fast way
        return reference.run(call)
    return edges.run(call)
