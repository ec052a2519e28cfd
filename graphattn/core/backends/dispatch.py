"""Running a call: lower it, choose its path, and take that."""

import torch
from torch import Tensor

from graphattn.core.backends import by_head, numba, paths, routed, triton
from graphattn.core.backends.call import Call, Given
from graphattn.core.backends.lowering import lowered
from graphattn.core.backends.torch import routing
from graphattn.core.forms.base import Form
from graphattn.core.forms.ranked import Ranked
from graphattn.core.tensors.precision import no_autocast
from graphattn.core.tensors.private import watched


def run(call: Call, backend: str) -> Tensor:
    call = lowered(call._replace(forced=backend != "auto"), backend)
    if call.form.parts:
        return by_head.joined(call, [run(part, backend) for part in by_head.split(call)])
    name = paths.choose(call, backend)
    if call.v.shape[0] == 0:  # no kernel has anything to do; torch links the empty gradients
        name = "torch"
    with no_autocast(call.v.device):
        return paths.path_of(call, name).run(call).to(call.v.dtype)


def degrees(
    form: Form, backend: str, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`form.degrees`, by a fused path where the back end has one."""
    if form.parts:
        return by_head.degrees([degrees(part, backend, device, dtype) for part in form.parts])
    if not isinstance(form, Ranked):
        return form.degrees(device, dtype)
    batch, heads = form.planes()
    nothing = torch.empty(batch, heads, form.sensors, 0, device=device, dtype=dtype)
    call = Call(form, "degrees", Given(), nothing, heads, forced=backend != "auto")
    call = lowered(call, backend)
    if not isinstance(call.form, Ranked):
        return call.form.degrees(device, dtype)
    both = paths.path_of(call, paths.fused(call, backend) or "torch").run(call).to(dtype)
    return both[..., : form.updates], both[..., form.updates :]


def route(asked: routed.Question) -> tuple[Tensor, Tensor]:
    """A routed graph's members and ranking: one choice, whichever back end then runs on it."""
    with no_autocast(asked.q.device):
        if asked.q.shape[0] != 0 and not watched():
            if not numba.refusal_for(asked.q):
                return numba.route(asked)
            if triton.routes(asked):
                return triton.route(asked)
        return routing.choose(asked)
