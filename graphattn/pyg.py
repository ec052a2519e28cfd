"""PyTorch Geometric's layers, fused: `from graphattn.pyg import GATConv`.

Each is a subclass of the layer of that name in `torch_geometric.nn`, with its arguments, its
`state_dict` and its results. It needs the extra `pyg`.
"""

try:
    import torch_geometric  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("graphattn.pyg needs PyG: pip install 'graphattn[pyg]'") from error

from graphattn.fronts.pyg.attention import GATConv, GATv2Conv, TransformerConv
from graphattn.fronts.pyg.sums import GCNConv, GINConv

__all__ = ["GATConv", "GATv2Conv", "GCNConv", "GINConv", "TransformerConv"]
