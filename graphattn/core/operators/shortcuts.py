"""Calling a kernel straight away, where a like call on the same graph has been through before.

A small call would spend most of its time on checks and on the choice of a path. Those depend only
on the graph, the options and the kind of the tensors, so their outcome is kept with the graph.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphattn.core.backends import choices, leaves
from graphattn.core.backends.kernel import Launched
from graphattn.core.forms.base import Form
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.precision import autocasting
from graphattn.core.tensors.tracing import is_eager

_PLAIN = (Tensor, torch.nn.Parameter)


def run(
    kept: Plans,
    form: Form,
    options: Hashable,
    given: Sequence[Any],
    long_way: Callable[[list[Launched] | None], Tensor],
) -> Tensor:
    """`long_way(log)`, or its one kernel if that takes only `given` and the form's own tensors."""
    kinds = [type(x) in _PLAIN and (x.shape, x.dtype, x.device, x.requires_grad) for x in given]
    if not (is_eager() and all(kinds)) or autocasting(given[0].device) or choices.recording():
        return long_way(None)
    ids = list(map(id, given))
    key = options, torch.is_grad_enabled(), *kinds, *map(ids.index, ids)
    found: list[Any] = kept.get(key, list)
    if not found:
        log: list[Launched] = []
        out = long_way(log)
        found.append(_shortcut(log, out, form, given))
        return out
    if found[0] is None:
        return long_way(None)
    recipe, own, places = found[0]
    tensors = (*given, *own)
    result: Tensor = recipe([tensors[place] for place in places])
    return result


def _shortcut(log: list[Launched], out: Tensor, form: Form, given: Sequence[Tensor]) -> Any:
    """The recipe, the form's tensors, and where the recipe's are in `given` and those; or None."""
    own: list[Tensor] = []
    leaves.take(form, own)
    changes = form.values is not None or any(x.requires_grad for x in own)
    if len(log) != 1 or log[0].out is not out or changes or {*map(id, own)} & {*map(id, given)}:
        return None
    ids, used = [*map(id, given), *map(id, own)], [*map(id, log[0].tensors)]
    return (log[0].recipe, own, [*map(ids.index, used)]) if {*used} <= {*ids} else None
