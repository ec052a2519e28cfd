"""Changing a method of one module, in a way that copies, pickles, replicas and wrappers keep."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

Methods = Callable[[Any], dict[str, Callable[..., Any]]]
"""A top-level function from a class to the methods that replace its own."""


def extend(module: nn.Module, root: type, methods: Methods) -> None:
    """Give `module` a subclass of the same name, in which `methods` replace those of `root`.

    Hooks would not do: peft calls `forward` itself, and timm's users call `forward_features`.
    """
    module.__class__ = _subclass(original_class(module), root, methods)
    for attribute, value in list(vars(module).items()):
        # accelerate keeps the method that it has wrapped.
        if inspect.ismethod(value) and value.__func__ is getattr(root, value.__name__, None):
            own = getattr(type(module), value.__name__)
            setattr(module, attribute, MethodType(own, module))


def original_class(module: nn.Module) -> type:
    """The class that `module` had before any conversion."""
    original: type = vars(type(module)).get("_unconverted", type(module))
    return original


@functools.cache
def _subclass(original: type, root: type, methods: Methods) -> type:
    def __reduce_ex__(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, root, methods), module.__getstate__()

    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    # A user's own subclass stays on top, and reaches the new methods through `super()`.
    changed = type(root.__name__, (root,), names | methods(root))
    bases = (changed,) if original is root else (original, changed)
    members = {"_unconverted": original, "__reduce_ex__": __reduce_ex__}
    return type(original.__name__, bases, names | members)


def _blank(original: type, root: type, methods: Methods) -> object:
    return object.__new__(_subclass(original, root, methods))
