"""Taking the tensors out of nested tuples, lists and forms, and putting others in their places."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.tensors.caching import Plans

_PLAIN = frozenset([int, float, bool, str, type(None), Plans])


class _Slot(int):
    """Stands for the tensor of this number."""


def take(tree: Any, leaves: list[Tensor], *, learning_only: bool = False) -> Any:
    """`tree` without its tensors. Each goes to `leaves`, unless it is there already."""
    numbers = {id(leaf): number for number, leaf in enumerate(leaves)}

    def slot(tensor: Tensor) -> Any:
        if learning_only and not tensor.requires_grad:
            return tensor
        if id(tensor) not in numbers:
            numbers[id(tensor)] = len(leaves)
            leaves.append(tensor)
        return _Slot(numbers[id(tensor)])

    return _mapped(tree, Tensor, slot)


def fill(skeleton: Any, leaves: Sequence[Tensor]) -> Any:
    """The reverse of `take`."""
    return _mapped(skeleton, _Slot, leaves.__getitem__)


def _mapped(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, (tuple, list)):
        items = [x if type(x) in _PLAIN else _mapped(x, kind, change) for x in tree]
        if all(map(operator.is_, items, tree)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, Form):
        changed = {
            name: new
            for name, old in vars(tree).items()
            if type(old) not in _PLAIN and (new := _mapped(old, kind, change)) is not old
        }
        return dataclasses.replace(tree, **changed) if changed else tree
    return tree
