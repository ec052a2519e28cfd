"""Names for builders and operators, so that settings and checkpoints hold no code."""

from collections.abc import Callable, Collection, Mapping
from inspect import signature
from typing import Any, Generic, TypeVar

from torch import nn

from graphattn.errors import InputError, check_choice

Made = TypeVar("Made")
Named = str | Mapping[str, Any]
"""A registered name, or `{"name": …}` with the arguments beside it."""


class Registry(Generic[Made]):
    def __init__(self, kind: str, built_in: Mapping[str, Callable[..., Made]]) -> None:
        self.kind = kind
        self.built_in = frozenset(built_in)
        self.makers = dict(built_in)

    def add(self, name: str, maker: Callable[..., Made]) -> None:
        if not isinstance(name, str) or not callable(maker):
            raise InputError(f'write @register_{self.kind}("name") above a class, got {name!r}')
        if name in self.built_in:
            raise InputError(f"{name!r} is a built-in {self.kind}; choose another name")
        self.makers[name] = maker

    def stored(self, named: object) -> Named:
        """`named`, if a file can hold it."""
        if isinstance(named, str | Mapping):
            return named
        given = f"a {type(named).__name__} module" if isinstance(named, nn.Module) else repr(named)
        raise InputError(
            f"a model takes its {self.kind} by name, so that it can be stored: use "
            f"graphattn.register_{self.kind} and give the name, got {given}"
        )

    def create(self, named: Named, *args: object, other_names: Collection[str] = ()) -> Made:
        keywords: dict[str, Any] = dict(named) if isinstance(named, Mapping) else {"name": named}
        name = str(keywords.pop("name", None))
        try:
            check_choice(
                self.kind,
                name,
                [*self.makers, *other_names] if name not in other_names else self.makers,
            )
        except InputError as error:
            raise InputError(
                f"{error} If it is your own, register it first with "
                f"graphattn.register_{self.kind}({name!r})."
            ) from None
        try:
            signature(self.makers[name]).bind(*args, **keywords)
        except TypeError as error:
            raise InputError(f"wrong arguments for the {self.kind} {name!r}: {error}") from None
        return self.makers[name](*args, **keywords)
