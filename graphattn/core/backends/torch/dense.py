"""Graphs that are dense anyway, for which the equations are the fast way."""

import math

import torch
from torch import Tensor

from graphattn.core.backends import reference
from graphattn.core.backends.call import Call, prepared


def run(call: Call) -> Tensor:
    call = prepared(call)
    matrices = call.form.matrices(call.v.device)
    alpha = reference.dropped(call, reference.coefficients(call, matrices))
    # `reference.mix` without its second product: a node that hears a value that is not finite gets
    # NaN in every column where some value is not.
    wrong = ~call.v.isfinite()
    hears_one = (reference.counted(call, matrices) & wrong.any(-1)[..., None, :]).any(-1)
    spoiled = hears_one[..., None] & wrong.any(-2, keepdim=True)
    out = torch.where(spoiled, math.nan, alpha @ call.v.masked_fill(wrong, 0))
    return reference.with_lse(call, matrices, out)
