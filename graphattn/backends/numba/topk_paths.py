"""The paths that the Top-k kernels serve."""

from torch import Tensor

from graphattn.backends.call import Call, Dot
from graphattn.backends.fused import DTYPES
from graphattn.backends.kernel import Kernel
from graphattn.backends.numba import topk
from graphattn.backends.numba.job import whole_vectors
from graphattn.backends.numba.operands import common_inputs, new_output
from graphattn.backends.table import Path, Table, per_sample
from graphattn.forms.ranked import Ranked


def _new_results(inputs: topk.Inputs) -> list[Tensor]:
    q, planes = inputs.ranking_q, (inputs.batch, inputs.heads)
    found = q.new_empty(*planes, 4, whole_vectors(q.shape[2]))
    if inputs.v is None:
        return [q.new_empty(*planes, q.shape[2] + inputs.ranking_k.shape[2]), found]
    return [new_output(inputs, q.shape[2]), found]


KERNEL = Kernel("cpu_topk", topk.Inputs, topk.forward, topk.backward, _new_results)


def _run(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Ranked)
    weighted = not isinstance(call.score, Dot)
    binary = form.binary or not weighted
    q, k = ((x.detach() if binary else x).float() for x in (form.q, form.k))
    inputs = topk.Inputs(
        **common_inputs(call),
        ranking_q=q,
        ranking_k=k,
        amount=float(form.amount),
        is_share=isinstance(form.amount, float),
        global_tokens=form.global_tokens,
        adds_loops=form.self_loops,
        symmetrize=form.symmetrize,
        binary=binary,
        calibration=[table.float() for table in form.calibration or () if weighted],
    )
    return KERNEL(inputs, call)


def refusal(call: Call) -> str | None:
    assert isinstance(call.form, Ranked)
    if call.form.q.dtype not in DTYPES:
        return f"its Top-k ranks in float32, got a q in {call.form.q.dtype}"
    return None


_PATH = Path(_run, refusal)
PATHS: Table = per_sample("ranked", _PATH) | {("ranked", "degrees", "own"): _PATH}
