"""The table of the Triton kernels' paths. Each is tried on a GPU before its first use there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphattn.backends import pairs
from graphattn.backends.call import Call, Dot
from graphattn.backends.fused import new_features
from graphattn.backends.kernel import Kernel
from graphattn.backends.table import Path, Table, always
from graphattn.backends.triton import check, tiles
from graphattn.backends.triton.cases import Case
from graphattn.backends.triton.launch import INTERPRETED
from graphattn.backends.triton.tile_cases import TileCase
from graphattn.forms.tiles import Tiles

_MOST_NODES_OF_FULL_ATTENTION = 1024

TILES = Kernel(
    "triton_tiles",
    pairs.TileInputs,
    forward=lambda i: tiles.forward(*i[:5], pairs.groups(i)),
    backward=lambda i, d_out, kept, wanted: pairs.named(
        tiles.backward(d_out, kept[0], kept[1], *i[:5], pairs.groups(i)), "q", "k", "v", "biases"
    ),
    new_results=lambda i: [new_features(i.v), *tiles.new_notes(i.v)],
    keeps_output=True,
)


def _checked(
    kernel: Kernel[Any],
    inputs: Callable[[Call, torch.dtype], Any],
    refusal: Callable[[Call], str | None],
    cases: type[Case],
    pays_off: Callable[[Call], bool] = always,
) -> Path:
    def run(call: Call) -> Tensor:
        dtype = _common_dtype(call)
        if INTERPRETED and dtype == torch.bfloat16:  # the interpreter multiplies its bits as ints
            dtype = torch.float32
        return kernel(inputs(call, dtype), call)

    def problem(call: Call) -> str | None:
        if (reason := refusal(call)) or not call.v.is_cuda:
            return reason
        return check.problem(call, cases, _common_dtype(call))

    return Path(run, problem, pays_off)


def _common_dtype(call: Call) -> torch.dtype:
    """That of `q`, `k` and `v`; float32 where autocast let them differ."""
    source: Any = call.score if call.score.kind == "dot" else call.form
    return call.v.dtype if source.q.dtype == source.k.dtype == call.v.dtype else torch.float32


def _beats_sdpa(call: Call) -> bool:
    """False for ordinary attention, which is SDPA's own case, unless it is small and biased."""
    assert isinstance(call.form, Tiles)
    assert isinstance(call.score, Dot)
    if call.form.pattern or call.form.masked:
        return True
    return call.score.tables is not None and call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION


PATHS: Table = {
    ("tiles", "softmax_sum", "dot"): _checked(
        TILES, pairs.tile_inputs, pairs.tile_refusal, TileCase, _beats_sdpa
    ),
}
