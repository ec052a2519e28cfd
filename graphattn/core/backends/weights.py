"""The weights that a call puts on its edges, for looking at. Fused kernels never store them."""

import torch

from graphattn.core.backends import budgets, by_head, reference
from graphattn.core.backends.call import Call, prepared
from graphattn.core.backends.torch import edges
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.edges import listed
from graphattn.core.forms.heads import PerHead
from graphattn.core.forms.masks import Mask
from graphattn.core.forms.routed import Routes
from graphattn.core.tensors.precision import no_autocast


def weighted_form(call: Call) -> Form:
    """The call's graph, weighted for each sample and head by its coefficients before dropout."""
    call = budgets.checked(call)
    form, device, batch = call.form, call.v.device, call.v.shape[0]
    sides = form.sides(masks=False)
    if form.parts:
        return PerHead(**sides, forms=tuple([weighted_form(own) for own in by_head.split(call)]))
    call = prepared(call)
    with no_autocast(device):
        if form.shared:
            values = edges.coefficients(call).expand(batch, call.heads, -1)
            return listed(form, *form.edge_list(device), values)
        form.check_dense()
        if isinstance(form.source, Routes) and call.score.kind == "dot":
            matrix, exists = reference.routed_coefficients(call, form.source)
        else:
            matrices = form.matrices(device)
            matrix, exists = reference.coefficients(call, matrices), matrices.exists
        matrix = matrix.expand(batch, call.heads, -1, -1)
        return Blocks(**sides, source=Mask(torch.broadcast_to(exists, matrix.shape)), values=matrix)
