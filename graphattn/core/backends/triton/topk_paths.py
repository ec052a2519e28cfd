"""The paths that the Top-k kernels serve."""

import torch
from torch import Tensor

from graphattn.core.backends import ranked
from graphattn.core.backends.call import Call, Dot, ungrouped
from graphattn.core.backends.inputs import call_fields
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.table import Path, Table
from graphattn.core.backends.triton import topk
from graphattn.core.backends.triton.launch import operand_dtype
from graphattn.core.forms.ranked import Ranked
from graphattn.core.tensors.heads import with_heads

_PARTS = ranked.Inputs, topk.forward, topk.backward, topk.new_results
SOFTMAX = Kernel("triton_topk", *_PARTS, keeps_output=True)
LINEAR = Kernel("triton_linear_topk", *_PARTS)


def dtypes(call: Call) -> tuple[torch.dtype, torch.dtype]:
    """That of the ranking's features and that of the sum's; float32 where they would differ."""
    form, score = call.form, call.score
    assert isinstance(form, Ranked)
    ranking = form.q.dtype if form.q.dtype == form.k.dtype else torch.float32
    summed = [call.v, score.q, score.k] if isinstance(score, Dot) else [call.v]
    return ranking, ranking if all([x.dtype == ranking for x in summed]) else torch.float32  # noqa: C419


def _run(call: Call) -> Tensor:
    call, batch = ungrouped(call), call.v.shape[0]
    ranking_dtype, dtype = (operand_dtype(own) for own in dtypes(call))

    def for_all(x: Tensor) -> Tensor:
        return x if x.shape[0] == batch else x.expand(batch, *x.shape[1:])

    q, k = (for_all(with_heads(x.to(ranking_dtype), call.heads)) for x in ranked.features(call))
    fields = call_fields(call, lambda x: x.to(dtype))
    for name in ("update_mask", "sensor_mask"):
        fields[name] = None if fields[name] is None else for_all(fields[name])
    kernel = SOFTMAX if call.primitive == "softmax_sum" else LINEAR
    return kernel(ranked.inputs_of(call, q, k, fields), call)


PATHS: Table = {"ranked": Path(_run, ranked.refusal)}
