"""The paths that the kernels of edge lists serve."""

from einops import rearrange
from torch import Tensor

from graphattn.core.backends.call import Call
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import edges
from graphattn.core.backends.numba.operands import common_inputs, new_output
from graphattn.core.backends.table import Path, Table, shared
from graphattn.core.forms.edges import Edges
from graphattn.core.tensors.softmax import log_weights


def _new_results(inputs: edges.Inputs) -> list[Tensor]:
    if inputs.v is not None:
        return [new_output(inputs, inputs.starts.size(0) - 1)]
    assert inputs.q is not None
    return [inputs.q.new_empty(inputs.batch, inputs.heads, inputs.sensors.size(0))]


KERNEL = Kernel("cpu_edges", edges.Inputs, edges.forward, edges.backward, _new_results)


def run(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Edges)
    values = _on_edges(call, form)
    if _alike_for_all_heads(call, form, values):
        joined = call._replace(v=rearrange(call.v, "b h n d -> b 1 n (h d)"), heads=1)
        return rearrange(run(joined), "b 1 n (h d) -> b h n d", h=call.heads)
    starts, sensors = form.edges.by_update(form.updates, call.v.device)
    inputs = edges.Inputs(
        **common_inputs(call), starts=starts, sensors=sensors, values=values, exists=form.kept
    )
    return KERNEL(inputs, call)


def _on_edges(call: Call, form: Edges) -> Tensor | None:
    """`(batch or 1, heads or 1, edges)`: the weights of a sum, or what is added to the scores."""
    values, own = call.score.on_edges, None
    if call.weighted:
        own = form.edge_weights(call.v.device)
    if own is not None:
        if call.primitive == "softmax_sum":
            own = log_weights(own) if form.kept is None else own.log()
        own = own if own.ndim == 3 else own[None, None]
        values = own if values is None else own + values
    return None if values is None else values.float()


def _alike_for_all_heads(call: Call, form: Edges, values: Tensor | None) -> bool:
    """Whether several heads can go as one wide head, which walks the edges once."""
    alike = call.score.kind in ("own", "given") and form.kept is None
    alike = alike and (values is None or values.shape[1] == 1)
    return alike and call.dropout is None and call.v.shape[1] == call.heads > 1


PATHS: Table = shared("edges", Path(run))
