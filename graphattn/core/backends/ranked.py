"""How every fused back end reads a call on a Top-k graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.fused import DTYPES
from graphattn.core.backends.inputs import CallInputs
from graphattn.core.forms.ranked import Ranked


@dataclass
class Inputs(CallInputs):
    ranking_q: Tensor
    ranking_k: Tensor
    amount: float
    is_share: bool
    global_tokens: int
    adds_loops: bool
    symmetrize: str
    binary: bool
    calibration: Sequence[Tensor]


def refusal(call: Call) -> str | None:
    assert isinstance(call.form, Ranked)
    unscored = "it cannot score the edges of within=" if call.form.within else None
    return refusal_to_rank(call.form) or unscored


def refusal_to_rank(form: Ranked) -> str | None:
    if form.q.dtype not in DTYPES:
        return f"its Top-k ranks in float32, got a q in {form.q.dtype}"
    return None


def is_weighted(call: Call) -> bool:
    """Whether the result depends on the ranking's scores, and not only on its choice."""
    assert isinstance(call.form, Ranked)
    return not call.form.binary and call.score.kind != "dot"


def features(call: Call) -> list[Tensor]:
    """The `q` and `k` to rank by, detached unless a gradient can reach them."""
    assert isinstance(call.form, Ranked)
    return [x if is_weighted(call) else x.detach() for x in (call.form.q, call.form.k)]


def inputs_of(call: Call, q: Tensor, k: Tensor, fields: dict[str, Any]) -> Inputs:
    """From the `features` to rank by and the `call_fields`, as the kernels take them."""
    form = call.form
    assert isinstance(form, Ranked)
    calibration = None if call.score.kind == "dot" else form.calibration
    return Inputs(
        **fields,
        ranking_q=q,
        ranking_k=k,
        amount=float(form.amount),
        is_share=isinstance(form.amount, float),
        global_tokens=form.global_tokens,
        adds_loops=form.self_loops,
        symmetrize=form.symmetrize,
        binary=not is_weighted(call),
        calibration=[table.float() for table in calibration or ()],
    )


def candidate_scores(call: Call) -> Call:
    """The call that scores the edges of `within`, in float32 so that rounding makes no ties."""
    form = call.form
    assert isinstance(form, Ranked)
    q, k = (x.float().expand(form.planes()[0], -1, -1, -1) for x in features(call))
    score = Dot(q, k, q.shape[3] ** -0.5)
    return Call(form.among(), "scores", score, k, q.shape[1], forced=call.forced)
