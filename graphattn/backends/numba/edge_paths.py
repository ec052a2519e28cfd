"""The paths that the kernels of edge lists serve."""

from typing import Any

from einops import rearrange
from torch import Tensor

from graphattn.backends.call import Call
from graphattn.backends.fused import new_features
from graphattn.backends.kernel import Kernel
from graphattn.backends.numba import edges
from graphattn.backends.numba.edge_kernels import ADDITIVE, DOT, NO_SCORE
from graphattn.backends.table import Path, Table, shared
from graphattn.forms.edges import Edges
from graphattn.tensors.softmax import log_weights


def _new_results(x: edges.Inputs) -> list[Tensor]:
    if x.v is None:
        assert x.q is not None
        return [x.q.new_empty(*x.q.shape[:2], x.sensors.shape[0])]
    shape = (x.v.shape[0], x.heads, x.starts.shape[0] - 1, x.v.shape[3])
    return [new_features(x.v.new_empty(()).expand(shape))]


KERNEL = Kernel("cpu_edges", edges.Inputs, edges.forward, edges.backward, _new_results)


def run(call: Call) -> Tensor:
    form, dropout = call.form, call.dropout
    assert isinstance(form, Edges)
    q, k, score, scale = _of_nodes(call.score)
    values = _on_edges(call, form)
    if q is None and _alike_for_all_heads(call, form, values):
        joined = call._replace(v=rearrange(call.v, "b h n d -> b 1 n (h d)"), heads=1)
        return rearrange(run(joined), "b 1 n (h d) -> b h n d", h=call.heads)
    starts, sensors = form.edges.by_update(form.updates, call.v.device)
    inputs = edges.Inputs(
        q=q,
        k=k,
        v=None if call.primitive == "scores" else call.v.float(),
        values=values,
        starts=starts,
        sensors=sensors,
        kept=form.kept,
        update_mask=form.update_mask,
        sensor_mask=form.sensor_mask,
        update_keys=None if dropout is None else dropout.update_keys,
        sensor_keys=None if dropout is None else dropout.sensor_keys,
        threshold=0 if dropout is None else dropout.threshold,
        gain=1.0 if dropout is None else 1 / (1 - dropout.rate),
        heads=call.heads,
        score=score,
        scale=scale,
        softmax=call.primitive == "softmax_sum",
        self_loops=call.self_loops,
    )
    return KERNEL(inputs, call)


def _of_nodes(score: Any) -> tuple[Tensor | None, Tensor | None, int, float]:
    if score.kind == "dot":
        return score.q.float(), score.k.float(), DOT, score.scale
    if score.kind == "additive":
        return score.update.float()[..., None], score.sensor.float()[..., None], ADDITIVE, 1.0
    return None, None, NO_SCORE, 1.0


def _on_edges(call: Call, form: Edges) -> Tensor | None:
    """`(batch or 1, heads or 1, edges)`: the weights of a sum, or what is added to the scores."""
    values, own = call.score.on_edges, None
    if call.score.kind in ("own", "additive"):
        own = form.edge_weights(call.v.device)
    if own is not None:
        if call.score.kind == "additive":
            own = log_weights(own) if form.kept is None else own.log()
        own = own if own.ndim == 3 else own[None, None]
        values = own if values is None else own + values
    return None if values is None else values.float()


def _alike_for_all_heads(call: Call, form: Edges, values: Tensor | None) -> bool:
    """Whether several heads can go as one wide head, which walks the edges once."""
    alike = form.kept is None and (values is None or values.shape[1] == 1)
    return alike and call.dropout is None and call.v.shape[1] == call.heads > 1


PATHS: Table = shared("edges", Path(run))
