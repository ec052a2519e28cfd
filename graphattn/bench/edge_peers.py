"""The four operators on an edge list, as an expert would write them with DGL or PyG.

Each peer plans its graph once, outside the timing, and returns `run(op, tensors, dropout)`. The
tensors are `(nodes, heads, dim)`: `q, k, v` for `dot`, the two terms and `v` for `gat`, else `v`.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.call import NEGATIVE_SLOPE
from graphattn.core.backends.dgl_import import import_dgl

Run = Callable[[str, Sequence[Tensor], float], Tensor]


def _scales(sensor: Tensor, update: Tensor, nodes: int) -> list[Tensor]:
    """GCN's factors for the sensors and for the update nodes."""
    degrees = (torch.bincount(ends, minlength=nodes) for ends in (sensor, update))
    return [degree.clamp(min=1).rsqrt()[:, None, None] for degree in degrees]


def dgl(sensor: Tensor, update: Tensor, nodes: int) -> Run:
    """DGL's fused operations, as its own layers call them, with every sparse format ready."""
    library = import_dgl()
    ops, graph = library.ops, library.graph((sensor, update), num_nodes=nodes)
    graph.create_formats_()
    out_of, into = _scales(sensor, update, nodes)

    def run(op: str, tensors: Sequence[Tensor], dropout: float) -> Tensor:
        *ends, v = tensors
        if op == "gin":
            out: Tensor = ops.copy_u_sum(graph, v)
        elif op == "gcn":
            out = into * ops.copy_u_sum(graph, out_of * v)
        else:
            if op == "dot":
                scores = ops.u_dot_v(graph, ends[1], ends[0] * ends[0].shape[-1] ** -0.5)
            else:
                scores = F.leaky_relu(ops.u_add_v(graph, ends[1], ends[0]), NEGATIVE_SLOPE)
            out = ops.u_mul_e_sum(graph, v, F.dropout(ops.edge_softmax(graph, scores), dropout))
        return out

    return run


def pyg(sensor: Tensor, update: Tensor, nodes: int) -> Run:
    """The steps of PyG's `TransformerConv` and `GATConv`, and its sparse product for the sums."""
    from torch_geometric import EdgeIndex
    from torch_geometric.utils import scatter, softmax

    index = EdgeIndex(torch.stack([sensor, update]), sparse_size=(nodes, nodes), sort_order="col")
    index.fill_cache_()
    out_of, into = _scales(sensor, update, nodes)

    def summed(v: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
            return torch.reshape(index.matmul(v.flatten(1), transpose=True), v.shape)

    def run(op: str, tensors: Sequence[Tensor], dropout: float) -> Tensor:
        *ends, v = tensors
        if not ends:
            return summed(v) if op == "gin" else into * summed(out_of * v)
        own, heard = ends[0].index_select(0, update), ends[1].index_select(0, sensor)
        if op == "dot":
            scores = (own * heard).sum(-1, keepdim=True) * own.shape[-1] ** -0.5
        else:
            scores = F.leaky_relu(own + heard, NEGATIVE_SLOPE)
        alpha = F.dropout(softmax(scores, update, num_nodes=nodes), dropout)
        out: Tensor = scatter(alpha * v.index_select(0, sensor), update, 0, nodes)
        return out

    return run
