"""The paths that the kernels of edge lists serve."""

from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, Leaky
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import edges
from graphattn.core.backends.numba.edge_kernels import DOT, LEAKY, NO_SCORE, TERMS
from graphattn.core.backends.sorting import sorted_edges
from graphattn.core.forms.edges import Edges
from graphattn.core.tensors.softmax import log_weights
from graphattn.core.tensors.tracing import is_eager

KERNEL = Kernel("cpu_edges", edges.Inputs, edges.forward, edges.backward, edges.new_results)

_UNSET: dict[str, Any] = {
    **dict.fromkeys(("q", "k", "vector", "features", "to_keys", "to_values")),
    **dict.fromkeys(("update_keys", "sensor_keys")),
    "one_matrix": False,
    "score": NO_SCORE,
    "scale": 1.0,
    "slope": NEGATIVE_SLOPE,
    "threshold": 0,
    "rate": 0.0,
}


def run(call: Call) -> Tensor:
    form, dropout = call.form, call.dropout
    assert isinstance(form, Edges)
    starts, sensors = form.edges.by_update(form.updates, call.v.device)
    fields = {**_UNSET, **_of_score(call)}
    if call.features is not None:
        fields.update(_of_features(call, fields["score"]))
    if dropout is not None:
        fields.update(update_keys=dropout.update_keys, sensor_keys=dropout.sensor_keys)
        fields.update(threshold=dropout.threshold, rate=float(dropout.rate))
    inputs = edges.Inputs(
        v=None if call.primitive == "scores" else call.v.float(),
        values=_on_edges(call, form),
        exists=form.kept,
        update_mask=form.update_mask,
        sensor_mask=form.sensor_mask,
        starts=starts,
        sensors=sensors,
        transposed=_transposed(form) if form.lasting and call.v.requires_grad else [],
        batch=call.v.shape[0],
        heads=call.heads,
        softmax=call.primitive == "softmax_sum",
        self_loops=call.self_loops,
        **fields,
    )
    return KERNEL(inputs, call)


def _transposed(form: Edges) -> list[Tensor]:
    def plan() -> list[Tensor]:
        sensor, update = form.edge_list(torch.device("cpu"))
        turned = sorted_edges(torch.stack([update, sensor]), form.updates, form.sensors)
        assert form.values is not None
        assert turned.place is not None
        values = form.values.index_select(0, turned.place)[None, None]
        return [*turned.by_update(form.sensors, sensor.device), values]

    return form.edges.plans.get("transposed", plan) if is_eager() else []


def _of_score(call: Call) -> dict[str, Any]:
    score = call.score
    if isinstance(score, Additive):
        score = Leaky(score.update[..., None], score.sensor[..., None], None, NEGATIVE_SLOPE)
    if not isinstance(score, Dot | Leaky):
        return {}
    q, k = score.q.float(), score.k.float()
    if isinstance(score, Leaky) and score.vector is None:
        return {"score": TERMS, "q": q, "k": k, "slope": score.slope}
    ends = {"q": q, "k": None if score.k is call.v and call.primitive != "scores" else k}
    if isinstance(score, Dot):
        return {"score": DOT, "scale": score.scale, **ends}
    assert score.vector is not None
    vector = score.vector.float()[None, :, None]
    return {"score": LEAKY, "vector": vector, "slope": score.slope, **ends}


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


def _on_edges(call: Call, form: Edges) -> Tensor | None:
    """`(batch or 1, heads or 1, edges)`: the weights of a sum, or what is added to the scores."""
    values = call.score.on_edges
    if call.weighted and (own := form.edge_weights(call.v.device)) is not None:
        if call.primitive == "softmax_sum":
            own = log_weights(own) if form.kept is None else own.log()
        own = own if own.ndim == 3 else own[None, None]
        values = own if values is None else own + values
    return None if values is None else values.float()
