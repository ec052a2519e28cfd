"""The paths that the tile kernels serve."""

from torch import Tensor

from graphattn.backends.call import Call, Dot
from graphattn.backends.kernel import Kernel
from graphattn.backends.numba import tiles
from graphattn.backends.numba.operands import common_inputs, new_output
from graphattn.backends.table import Path, Table, per_sample, shared
from graphattn.forms import tables
from graphattn.forms.chosen import Chosen
from graphattn.forms.tiles import Tiles

_MOST_NODES_OF_FULL_ATTENTION = 1024
_NO_LAYOUT = "", (0,), (0,), 0  # torch takes an empty list for one of tensors


def _new_results(inputs: tiles.Inputs) -> list[Tensor]:
    if inputs.v is not None:
        return [new_output(inputs, inputs.updates)]
    assert inputs.q is not None
    return [inputs.q.new_empty(inputs.batch, inputs.heads, tables.edge_count(inputs.layout))]


KERNEL = Kernel("cpu_tiles", tiles.Inputs, tiles.forward, tiles.backward, _new_results)


def _run(call: Call) -> Tensor:
    form, score = call.form, call.score
    layout = form.layout if isinstance(form, Tiles) else _NO_LAYOUT
    chosen, biases, sensor_bias = [], [], None
    if isinstance(form, Chosen):
        chosen = [table for group in form.tables for table in group]
        sensor_bias = form.sensor_bias if isinstance(score, Dot) else None
    if isinstance(score, Dot):
        biases = [bias.float() for bias in score.tables or () if bias is not None]
    inputs = tiles.Inputs(
        **common_inputs(call),
        updates=form.updates,
        sensors=form.sensors,
        chosen=chosen,
        pattern=layout[0],
        grid=list(layout[1]),
        sensor_grid=list(layout[2]),
        global_tokens=layout[3],
        biases=biases,
        on_edges=None if score.on_edges is None else score.on_edges.float(),
        sensor_bias=None if sensor_bias is None else sensor_bias.detach().float(),
    )
    return KERNEL(inputs, call)


def _pays_off(call: Call) -> bool:
    """False for ordinary attention so large that torch's cache-blocked kernel wins."""
    assert isinstance(call.form, Tiles)
    ordinary = not call.form.pattern and isinstance(call.score, Dot)
    return not ordinary or call.form.sensors <= _MOST_NODES_OF_FULL_ATTENTION


PATHS: Table = shared("tiles", Path(_run, pays_off=_pays_off)) | per_sample("chosen", Path(_run))
