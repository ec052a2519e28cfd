"""What the fused kernels take from a call. Each family adds fields of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphattn.core.backends.call import Additive, Call, Dot, Leaky
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.tables import Laid
from graphattn.core.forms.tiles import Tiles
from graphattn.core.tensors.softmax import log_weights


@dataclass
class CallInputs:
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    """None for the scores themselves, and for the degrees."""
    terms: Sequence[Tensor]
    """An additive score's, for the update nodes and the sensors."""
    scale: float
    softmax: bool
    self_loops: bool
    keys: Sequence[Tensor]
    """Dropout's, for the update nodes and the sensors."""
    threshold: int
    rate: float
    update_mask: Tensor | None
    sensor_mask: Tensor | None
    batch: int
    heads: int
    updates: int
    sensors: int


@dataclass
class BlockInputs(CallInputs):
    kind: str
    """That of the form."""
    graph: Sequence[Tensor] = ()
    """Its tensors: for chosen tiles, the queries and the keys of each group. A pattern has none."""
    key_bias: Tensor | None = None
    pattern: str = ""
    grid: Sequence[int] = (0,)  # torch takes an empty list for one of tensors
    sensor_grid: Sequence[int] = (0,)
    global_tokens: int = 0

    @property
    def laid(self) -> Laid:
        return self.pattern, tuple(self.grid), tuple(self.sensor_grid), self.global_tokens


def call_fields(call: Call, convert: Callable[[Tensor], Tensor] = Tensor.float) -> dict[str, Any]:
    """Those of `CallInputs`, with `q`, `k` and `v` converted."""
    form, score, dropout = call.form, call.score, call.dropout
    return {
        "q": convert(score.q) if isinstance(score, Dot | Leaky) else None,
        "k": convert(score.k) if isinstance(score, Dot | Leaky) else None,
        "v": None if call.primitive in ("scores", "degrees") else convert(call.v),
        "terms": [x.float() for x in score[:2]] if isinstance(score, Additive) else [],
        "scale": float(score.scale) if isinstance(score, Dot) else 1.0,
        "softmax": call.primitive == "softmax_sum",
        "self_loops": call.self_loops,
        "keys": [] if dropout is None else [dropout.update_keys, dropout.sensor_keys[None, None]],
        "threshold": 0 if dropout is None else dropout.threshold,
        "rate": 0.0 if dropout is None else float(dropout.rate),
        "update_mask": form.update_mask,
        "sensor_mask": form.sensor_mask,
        "batch": call.v.shape[0],
        "heads": call.heads,
        "updates": form.updates,
        "sensors": form.sensors,
    }


def block_fields(call: Call) -> dict[str, Any]:
    """Those that `BlockInputs` adds. Each back end gives the `graph` of a mask or an edge list."""
    form, source = call.form, call.form.source
    fields: dict[str, Any] = {"kind": form.kind}
    if form.pattern is not None:
        pattern, grid, sensor_grid, count = form.laid
        fields.update(pattern=pattern, grid=grid, sensor_grid=sensor_grid, global_tokens=count)
    elif isinstance(source, Tiles):
        fields["graph"] = [table for own in source.groups for table in (own.update, own.sensor)]
        fields["key_bias"] = None if source.key_bias is None else source.key_bias.float()
    return fields


def edge_values(call: Call) -> Tensor | None:
    """`(batch or 1, heads or 1, edges)`: the weights of a sum, or what is added to the scores."""
    form, values = call.form, call.score.on_edges
    assert isinstance(form, Edges)
    if call.weighted and (own := form.edge_weights(call.v.device)) is not None:
        own = (own if own.ndim == 3 else own[None, None]).float()
        if call.primitive == "softmax_sum":
            own = log_weights(own) if form.kept is None else own.log()
        values = own if values is None else own + values
    return None if values is None else values.float()
