"""The paths that the kernels of edge lists serve."""

from typing import Any

from torch import Tensor

from graphattn.core.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, Leaky
from graphattn.core.backends.inputs import call_fields, edge_values
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import edges, fixed_sum
from graphattn.core.backends.numba.edge_kernels import DOT, LEAKY, NO_SCORE, TERMS
from graphattn.core.forms.edges import Edges

KERNEL = Kernel("cpu_edges", edges.Inputs, edges.forward, edges.backward, edges.new_results)


def run(call: Call) -> Tensor:
    form, score = call.form, call.score
    assert isinstance(form, Edges)
    if fixed_sum.suits(call):
        return fixed_sum.run(call)
    if isinstance(score, Additive):
        ends = score.update[..., None], score.sensor[..., None]
        call = call._replace(score=Leaky(*ends, None, NEGATIVE_SLOPE, score.on_edges))
    starts, sensor = form.edges.by_update(form.updates, call.v.device)
    fields = call_fields(call) | _of_score(call)
    if call.features is not None:
        fields.update(_of_features(call, fields["score"]))
    inputs = edges.Inputs(
        starts=starts,
        sensor=sensor,
        values=edge_values(call),
        exists=form.kept,
        **fields,
    )
    return KERNEL(inputs, call)


def _of_score(call: Call) -> dict[str, Any]:
    score = call.score
    if not isinstance(score, Dot | Leaky):
        return {"score": NO_SCORE}
    keys = {"k": None} if score.k is call.v and call.primitive != "scores" else {}
    if isinstance(score, Dot):
        return {"score": DOT, **keys}
    if score.vector is None:
        return {"score": TERMS, "slope": score.slope}
    vector = score.vector.float()[None, :, None]
    return {"score": LEAKY, "vector": vector, "slope": score.slope, **keys}


def _of_features(call: Call, score: int) -> dict[str, Any]:
    assert call.features is not None
    features, to_keys, to_values = call.features
    fields: dict[str, Any] = {"features": features.float()[:, None]}
    if to_keys is not None:
        fields["vector" if score == TERMS else "to_keys"] = to_keys.float()[None]
    if to_values is to_keys and score != TERMS:
        fields["one_matrix"] = True
    elif to_values is not None:
        fields["to_values"] = to_values.float()[None]
    return fields
