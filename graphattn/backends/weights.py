"""The weights that a call puts on its edges, for looking at. Fused kernels never store them."""

from graphattn.backends import reference
from graphattn.backends.call import Call, prepared
from graphattn.backends.torch import edges
from graphattn.graphs.edges import EdgeGraph
from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import no_autocast
from graphattn.graphs.samples import DenseGraph


def weighted_graph(call: Call) -> Graph:
    """The call's graph, weighted for each sample and head by its coefficients before dropout."""
    call, graph, device = prepared(call), call.graph, call.v.device
    batch, heads = call.v.shape[:2]
    with no_autocast(device):
        if graph.per_sample:
            dense = graph.dense(device)
            matrix = reference.coefficients(call, dense).expand(batch, heads, -1, -1)
            return DenseGraph(
                nodes=graph.nodes, exists=dense.exists.expand_as(matrix), values=matrix
            )
        sensor, update = graph.edge_list(device)
        values = edges.coefficients(call).expand(batch, heads, -1)
        return EdgeGraph(nodes=graph.nodes, sensor=sensor, update=update, values=values)
