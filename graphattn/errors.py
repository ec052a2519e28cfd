"""The error for a user's mistake, and the checks that every layer of the package shares."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral, Real


class InputError(ValueError):
    """A mistake in what the user gave. The command line prints it without a traceback."""


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a name that is not among `choices`, listing them and the nearest one."""
    names = list(choices)
    if isinstance(value, str) and value in names:
        return
    near = difflib.get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise InputError(f"unknown {what} {value!r}; choose from {', '.join(names)}.{hint}")


def check_count(what: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, refusing anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def check_probability(what: str, value: object) -> float:
    """Return `value` as a float, refusing anything outside [0, 1)."""
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise InputError(f"{what} must be at least 0 and below 1, got {value!r}")
    return float(value)


def by(sizes: Sequence[int]) -> str:
    """Sizes as messages write them: `56×56`."""
    return "×".join(str(size) for size in sizes)


def counted(number: int, noun: str) -> str:
    """A count as messages write it: `1 seed`, `3 seeds`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
