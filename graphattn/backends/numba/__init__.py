"""Fused SIMD kernels for the CPU. Numba itself loads when the first call could use them."""

from graphattn.backends import fused
from graphattn.backends.call import Call
from graphattn.backends.numba import forks  # noqa: F401 (it must watch from the start)
from graphattn.backends.table import Table
from graphattn.tensors.private import constant


def refusal(call: Call) -> str | None:
    if call.v.device.type != "cpu":
        return f"it runs on the CPU, got tensors on {call.v.device}"
    return fused.refusal(call) or _problem()


def paths() -> Table:
    from graphattn.backends.numba.table import PATHS

    return PATHS


@constant
def _problem() -> str | None:
    from graphattn.backends.numba.private import problem

    return problem()
