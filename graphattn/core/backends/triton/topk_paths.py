"""The paths that the Top-k kernels serve."""

import torch
from torch import Tensor

from graphattn.core.backends import ranked
from graphattn.core.backends.call import Additive, Call, Dot
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.table import Path, Table
from graphattn.core.backends.triton import topk
from graphattn.core.backends.triton.launch import operand_dtype
from graphattn.core.forms.ranked import Ranked
from graphattn.core.tensors.heads import with_heads

_PARTS = topk.Inputs, topk.forward, topk.backward, topk.new_results
SOFTMAX = Kernel("triton_topk", *_PARTS, keeps_output=True)
LINEAR = Kernel("triton_linear_topk", *_PARTS)


def score_of(call: Call) -> str:
    return "degrees" if call.primitive == "degrees" else call.score.kind


def dtypes(call: Call) -> tuple[torch.dtype, torch.dtype]:
    """That of the ranking's features and that of the sum's; float32 where they would differ."""
    form, score = call.form, call.score
    assert isinstance(form, Ranked)
    ranking = form.q.dtype if form.q.dtype == form.k.dtype else torch.float32
    summed = [call.v, score.q, score.k] if isinstance(score, Dot) else [call.v]
    return ranking, ranking if all([x.dtype == ranking for x in summed]) else torch.float32  # noqa: C419


def _run(call: Call) -> Tensor:
    form, score, dropout, batch = call.form, call.score, call.dropout, call.v.shape[0]
    ranking_dtype, dtype = dtypes(call)

    def whole(x: Tensor, dtype: torch.dtype) -> Tensor:
        return for_all(with_heads(x.to(operand_dtype(dtype)), call.heads))

    def for_all(x: Tensor) -> Tensor:
        return x if x.shape[0] == batch else x.expand(batch, *x.shape[1:])

    dot = score if isinstance(score, Dot) else None
    terms = [score.update, score.sensor] if isinstance(score, Additive) else []
    q, k = (whole(x, ranking_dtype) for x in ranked.features(call))
    inputs = topk.Inputs(
        score=score_of(call),
        q=None if dot is None else whole(dot.q, dtype),
        k=None if dot is None else whole(dot.k, dtype),
        v=None if call.primitive == "degrees" else whole(call.v, dtype),
        terms=[whole(term, torch.float32) for term in terms],
        scale=1.0 if dot is None else float(dot.scale),
        self_loops=call.self_loops,
        keys=[] if dropout is None else [dropout.update_keys, dropout.sensor_keys],
        threshold=0 if dropout is None else dropout.threshold,
        rate=0.0 if dropout is None else float(dropout.rate),
        update_mask=None if form.update_mask is None else for_all(form.update_mask),
        sensor_mask=None if form.sensor_mask is None else for_all(form.sensor_mask),
        ranking_q=q,
        ranking_k=k,
        **ranked.graph_inputs(call),
    )
    return (SOFTMAX if call.primitive == "softmax_sum" else LINEAR)(inputs, call)


PATHS: Table = {"ranked": Path(_run, ranked.refusal)}
