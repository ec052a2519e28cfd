"""Fused SIMD kernels for the CPU. Numba itself loads when the first call could use them."""

from typing import TYPE_CHECKING

from torch import Tensor

from graphattn.core.backends import fused
from graphattn.core.backends.call import Call
from graphattn.core.backends.numba import forks  # noqa: F401 (it must watch from the start)
from graphattn.core.backends.table import Table
from graphattn.core.tensors.private import constant

if TYPE_CHECKING:
    from graphattn.core.backends.routed import Question


def refusal(call: Call) -> str | None:
    return refusal_for(call.v)


def refusal_for(v: Tensor) -> str | None:
    if v.device.type != "cpu":
        return f"it runs on the CPU, got tensors on {v.device}"
    return fused.refusal(v) or _problem()


def route(asked: "Question") -> tuple[Tensor, Tensor]:
    from graphattn.core.backends.numba.routing import KERNEL

    members, ranking = KERNEL.results(asked, asked.q)
    return members, ranking


def pick(call: Call, weighted: bool) -> Tensor:
    from graphattn.core.backends.numba import within

    return within.pick(call, weighted)


def paths() -> Table:
    from graphattn.core.backends.numba.table import PATHS

    return PATHS


@constant
def _problem() -> str | None:
    from graphattn.core.backends.numba.private import problem

    return problem()
