"""A back end is a table of paths, with one for each layout: `blocks`, `edges` and `ranked`.

Its module has `refusal(call)`, which says why it runs nothing on these tensors, and `paths()`,
which returns the table and may import what the kernels need.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from graphattn.core.backends.call import Call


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


Table = dict[str, Path]
