"""The maximum over a node's sensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.maxima import winners
from graphattn.core.forms.base import Form
from graphattn.core.forms.lists import lists_of
from graphattn.core.graphs.graph import Graph, form_of, scope_of
from graphattn.core.operators.arguments import check_fits, check_nodes
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.padding import zeroed
from graphattn.core.tensors.private import uncompiled_on_old_torch
from graphattn.core.tensors.tracing import pinned


@uncompiled_on_old_torch
def max_pool(graph: Graph, v: Tensor) -> Tensor:
    """`maxⱼ vⱼ` for each feature, over the edges into each node `i`, whatever their weights.

    A node that hears nobody receives zero. On a tie the gradient goes to the lowest sensor.

    Args:
        graph: Who hears whom.
        v: `(batch, heads, graph.sensors, head_dim)`. The result has `graph.updates` tokens.

    Examples:
        >>> import torch, graphattn as ga
        >>> v = torch.tensor([1.0, 6.0, 2.0, 3.0]).view(1, 1, 4, 1)
        >>> ga.max_pool(ga.Graph.from_pattern("causal(2)", 4), v).flatten()
        tensor([1., 6., 6., 3.])
    """
    asked = scope_of(graph)
    form = asked.applied_to(form_of(graph))
    check_nodes(form, "sensor", "v", v)
    (heads,) = pinned([len(form.parts) or max(form.planes()[1], v.shape[1])])
    check_fits(form, v, heads)
    v = with_heads(v, heads)
    if not form.parts:
        return _pooled(form, v, asked.backend)
    each = zip(form.parts, v.split(1, dim=1), strict=True)
    return torch.cat([_pooled(part, own, asked.backend) for part, own in each], dim=1)


def _pooled(form: Form, v: Tensor, backend: str) -> Tensor:
    lists = lists_of(form, v.device)
    largest = F.pad(v, (0, 0, 1, 0)).gather(2, winners(lists, v, backend))
    return zeroed(lists.by_node(largest), form.update_mask)
