"""Taking the tensors out of nested tuples, lists and forms, and putting others in their places."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from graphattn.forms.base import Form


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
    if type(tree) in (int, float, bool, str, type(None)):
        return tree
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [_mapped(item, kind, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Form):
        fields = {name: _mapped(value, kind, change) for name, value in vars(tree).items()}
        changed = {name: value for name, value in fields.items() if value is not vars(tree)[name]}
        return dataclasses.replace(tree, **changed) if changed else tree
    return tree
