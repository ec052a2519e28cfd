"""What the layers share: when PyG's own code must run, and how its edges become a graph."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear, MessagePassing, SumAggregation
from torch_geometric.utils import to_edge_index

from graphattn.core.backends import choices, numba
from graphattn.core.backends.sorting import sorted_edges
from graphattn.core.forms.edges import Edges
from graphattn.core.graphs.graph import Graph
from graphattn.core.tensors.private import constant

Pair = tuple[Tensor, Tensor | None]
Size = tuple[int, int] | None

_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = [f"_{step}_forward_{when}hooks" for step in _STEPS for when in ("pre_", "")]
_METHODS = (*_STEPS, "edge_updater", "update")


class Fused(MessagePassing):  # type: ignore[misc]
    """The first base of each layer. The second is PyG's class of the same name.

    PyG reads the arguments of a layer's steps from comments in its source, which it looks up by the
    name of the class. So each layer must repeat those comments.
    """

    # PyG keeps what a class inherits here for explainers, and then writes faster ones for it.
    # Those that it wrote for the second base would ignore an explainer's mask.
    propagate, edge_updater = MessagePassing.propagate, MessagePassing.edge_updater

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyG's layer, with the same parameters."""
        if Fused not in type(self).__bases__:
            return self
        theirs = copy.copy(self)
        theirs.__class__ = type(self).__bases__[1]
        theirs._set_jittable_templates()
        return theirs

    def _sides(self, x: Tensor | Pair, size: Size = None) -> tuple[int, int]:
        """How many nodes send, and how many receive."""
        first, second = (x, x) if isinstance(x, Tensor) else x
        count = first.size(-2)
        other = second.size(-2) if second is not None else count if size is None else size[1]
        return count, count if other is None else other

    def _graph(
        self, edge_index: Tensor, sides: tuple[int, int], loops: int = 0
    ) -> tuple[Graph, Tensor | None]:
        """The graph, with so many self-loops after its edges, and the values of a sparse matrix."""
        if edge_index.layout == torch.strided:
            index, values = self._index(edge_index).long(), None
        else:
            turned, values = to_edge_index(edge_index)
            index = turned.flip(0)
        drops = self.training and getattr(self, "dropout", 0) > 0
        edges = sorted_edges(index, *sides, loops, by_sensor=drops)
        return Graph(Edges(sensors=sides[0], updates=sides[1], edges=edges)), values

    def _index(self, edge_index: Tensor) -> Tensor:
        """With the sensors in row 0."""
        index = plain(edge_index)
        return index if self.flow == "source_to_target" else index.flip(0)

    def _declines(self, reason: str | None) -> bool:
        """Whether there is a reason to run PyG's code, which `record_paths` then gives."""
        if reason is not None and not torch.compiler.is_compiling():
            choices.note(choices.Choice("pyg", type(self).__name__, {"numba": reason}), False)
        return reason is not None

    def _refusal(self, x: Any, edge_index: Any, size: Size = None) -> str | None:
        """Why the kernels cannot stand in for PyG. Input that it refuses gets its own error."""
        return self._own_refusal() or self._input_refusal(x, edge_index, size)

    def _own_refusal(self) -> str | None:
        if not is_plain(self.aggr_module, SumAggregation):
            return f"it only sums, got aggr={self.aggr}"
        if self._explain:
            return "an explainer masks the edges"
        if any([getattr(self, hooks) for hooks in _HOOKS]):  # noqa: C419 (for torch.compile)
            return "there are hooks on the passing of messages"
        return _overridden(self)

    def _input_refusal(self, x: Any, edge_index: Any, size: Size) -> str | None:
        pair = (x, x) if isinstance(x, Tensor) else x
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            return f"x is a tensor or a pair, got {type(x).__name__}"
        heard, own = pair
        if not isinstance(heard, Tensor):
            return "the nodes that send have no features"
        for side in (heard, heard if own is None else own):
            if reason := numba.refusal_for(side):
                return reason
            batched = side.ndim > 2 and self.node_dim == -2
            if not (batched or (side.ndim == 2 and self.node_dim % 2 == 0)) or 0 in side.shape:
                return "x is empty, or is not (nodes, features)"
        sides = self._sides(x, size)
        if 0 in sides or not 0 <= getattr(self, "dropout", 0) < 1:
            return "there are no nodes, or all edges drop out"
        if self.flow != "source_to_target" and sides[0] != sides[1]:
            return "it takes two node sets of unequal size only from source to target"
        if not isinstance(edge_index, Tensor) or not edge_index.is_cpu or edge_index.ndim != 2:
            return "the edges are no matrix on the CPU"
        if edge_index.layout != torch.strided:
            if self.flow != "source_to_target" or torch.compiler.is_compiling():
                return "it takes a sparse matrix only eagerly, and from source to target"
            size = edge_index.size(1), edge_index.size(0)
        elif edge_index.dtype not in (torch.int64, torch.int32) or edge_index.size(0) != 2:
            return "edge_index is not (2, edges) integers"
        elif edge_index.size(1) == 0:
            return "there are no edges"
        elif isinstance(edge_index, EdgeIndex):
            size = edge_index.sparse_size()
        if size is not None and (
            size[0] not in (None, sides[0]) or size[1] not in (None, sides[1])
        ):
            return "the size of the graph is not that of x"
        return None


def plain(edge_index: Tensor) -> Tensor:
    return edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index


def may_have_loops(edge_index: Tensor) -> bool:
    """Looking is several times as fast as removing none."""
    if torch.compiler.is_compiling():
        return True
    return torch.eq(*plain(edge_index)).any().item() is True


def is_plain(module: nn.Module | None, kind: type = Linear) -> bool:
    """Whether nothing is missed if `module` is not called, and its work is done for it."""
    if module is None or type(module) is not kind:
        return False
    before = len(module._forward_pre_hooks) - ("_hook" in module.__dict__)  # that of a lazy size
    return not (
        before or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


@constant
def _overridden(layer: Any) -> str | None:
    """PyG writes `propagate` and `edge_updater` anew for each class, into modules named so."""
    for name in _METHODS:
        home = getattr(getattr(layer, name), "__globals__", {}).get("__name__", "")
        if not home.startswith("torch_geometric.") and not home.endswith(f"_{name}"):
            return f"{name} is overridden"
    return None
