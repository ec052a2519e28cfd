"""Choosing the path for a call, and running it."""

from types import ModuleType

import torch
from torch import Tensor

from graphattn.core.backends import (
    budgets,
    by_head,
    choices,
    dgl,
    numba,
    ranked,
    reference,
    routed,
    triton,
)
from graphattn.core.backends import torch as plain_torch
from graphattn.core.backends.call import Call, Given
from graphattn.core.backends.lowering import lowered
from graphattn.core.backends.table import Path
from graphattn.core.backends.torch import routing
from graphattn.core.forms.base import Form
from graphattn.core.forms.ranked import Ranked
from graphattn.core.forms.within import Within
from graphattn.core.tensors.precision import no_autocast
from graphattn.core.tensors.private import watched
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError, check_choice

BACKENDS: dict[str, ModuleType] = {
    "reference": reference,
    "torch": plain_torch,
    "dgl": dgl,
    "numba": numba,
    "triton": triton,
}
FUSED = {"cpu": "numba", "cuda": "triton"}
"""The back end that `auto` tries first on each kind of device. Then come DGL and torch."""

LARGE = 2**20
"""From so many values on, `auto` says once that a call is not fused."""


def check_backend(name: str) -> None:
    check_choice("back end", name, ("auto", *BACKENDS))


def run(call: Call, backend: str) -> Tensor:
    call = budgets.checked(call)
    if call.form.parts:
        return by_head.joined(call, [run(part, backend) for part in by_head.split(call)])
    call = call._replace(form=call.form.evaluated(), forced=backend != "auto")
    call = lowered(_picked(call, backend), backend)
    name = choose(call, backend)
    if call.v.shape[0] == 0:  # no kernel has anything to do; torch links the empty gradients
        name = "torch"
    with no_autocast(call.v.device):
        return _path(call, name).run(call).to(call.v.dtype)


def degrees(
    form: Form, backend: str, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`form.degrees`, by a fused path where the back end has one."""
    if form.parts:
        return by_head.degrees([degrees(part, backend, device, dtype) for part in form.parts])
    if isinstance(form, Ranked):
        batch, heads = form.planes()
        nothing = torch.empty(batch, heads, form.sensors, 0, device=device, dtype=dtype)
        call = Call(form, "degrees", Given(), nothing, heads, forced=backend != "auto")
        call = _picked(call, backend)
        if isinstance(form := call.form, Ranked) and (name := _fused(call, backend)):
            both = _path(call, name).run(call).to(dtype)
            return both[..., : form.updates], both[..., form.updates :]
    return form.evaluated().degrees(device, dtype)


def _picked(call: Call, backend: str) -> Call:
    """Top-k within a pattern as an edge list, if a fused kernel can score its candidates."""
    form = call.form
    if not isinstance(form, Within) or ranked.refusal_to_rank(form):
        return call
    scoring = ranked.candidate_scores(call)
    if not (name := _fused(scoring, backend)):
        return call
    with no_autocast(call.v.device):
        scores, weighted = _path(scoring, name).run(scoring), ranked.is_weighted(call)
        if name == "numba":
            picking = scoring._replace(form=form, primitive="picks", score=Given(scores))
            weights = numba.pick(picking, weighted)
        else:
            weights = form.in_blocks(Within.weights_from, [scores], scores.shape[2])
        return call._replace(form=form.picked(weights, weighted))


def _fused(call: Call, backend: str) -> str | None:
    """The fused back end that `backend` stands for, if it can run `call`."""
    name = FUSED.get(call.v.device.type, "") if backend == "auto" else backend
    idle = name not in FUSED.values() or call.v.shape[0] == 0 or (watched() and not call.forced)
    return None if idle or refusal(call, name) else name


def route(asked: routed.Question) -> tuple[Tensor, Tensor]:
    """A routed graph's members and ranking: one choice, whichever back end then runs on it."""
    with no_autocast(asked.q.device):
        if len(asked.q) and not watched():
            if not numba.refusal_for(asked.q):
                return numba.route(asked)
            if triton.routes(asked):
                return triton.route(asked)
        return routing.choose(asked)


def choose(call: Call, backend: str) -> str:
    """`backend` if it can run the call; for `auto`, the fastest that can."""
    check_backend(backend)
    passed_over: dict[str, str] = {}
    if backend == "auto":
        backend = _fastest(call, passed_over)
    elif reason := refusal(call, backend):
        raise InputError(f"the {backend!r} back end cannot run this call: {reason}")
    if not torch.compiler.is_compiling():
        slow = bool(passed_over) and is_eager(call.v) and call.v.numel() >= LARGE
        slow = slow and not plain_torch.is_ordinary(call)
        choices.note(choices.Choice(backend, "/".join(call.key), passed_over), slow)
    return backend


def refusal(call: Call, backend: str) -> str | None:
    """Why `backend` cannot run `call`, or None."""
    reason: str | None = BACKENDS[backend].refusal(call)
    return reason or _path(call, backend).refusal(call)


def _fastest(call: Call, passed_over: dict[str, str]) -> str:
    if call.v.device.type not in FUSED or watched():  # a FLOP counter cannot see into a kernel
        return "torch"
    for name in (FUSED[call.v.device.type], "dgl"):
        reason = BACKENDS[name].refusal(call)
        if not reason and not _path(call, name).pays_off(call):
            continue
        if not (reason := reason or _path(call, name).refusal(call)):
            return name
        passed_over[name] = reason
    return "torch"


def _path(call: Call, backend: str) -> Path:
    path: Path = BACKENDS[backend].paths()[call.form.runs_as]
    return path
