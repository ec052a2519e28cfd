"""A back end is a table of paths, keyed by the form, the primitive and the kind of score.

Its module has `refusal(call)`, which says why it runs nothing on these tensors, and `paths()`,
which returns the table and may import what the kernels need.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from graphattn.core.backends.call import Call

Key = tuple[str, str, str]

SUMS = (
    ("softmax_sum", "dot"),
    ("softmax_sum", "additive"),
    ("weighted_sum", "own"),
)
"""The primitives and scores that every form has."""
ON_EDGES = (("scores", "dot"), ("softmax_sum", "given"), ("weighted_sum", "given"))
"""Those that a form also has if the batch shares its edges."""


def no_refusal(call: Call) -> str | None:
    return None


def always(call: Call) -> bool:
    return True


def never(call: Call) -> bool:
    return False


class Path(NamedTuple):
    run: Callable[[Call], Tensor]
    """The result, in any floating-point dtype. Autocast is off; sums are float32 or better."""
    refusal: Callable[[Call], str | None] = no_refusal
    """Why it cannot run the call, or None."""
    pays_off: Callable[[Call], bool] = always
    """Whether `auto` should prefer it to plain torch."""


Table = dict[Key, Path]


def shared(kind: str, path: Path) -> Table:
    """`path` for every call on a form whose edges the batch shares."""
    return {(kind, *rest): path for rest in (*SUMS, *ON_EDGES)}


def edge_lists(path: Path) -> Table:
    """`path` for every call on an edge list."""
    leaky = {("edges", primitive, "leaky"): path for primitive in ("softmax_sum", "scores")}
    return shared("edges", path) | leaky


def per_sample(kind: str, path: Path) -> Table:
    """`path` for every call on a form whose edges differ from sample to sample."""
    return {(kind, *rest): path for rest in SUMS}


def custom(path: Path, *kinds: str) -> Table:
    """`path` for `dot` with a `score_mod` or sinks."""
    return {(kind, "softmax_sum", "custom"): path for kind in kinds}
