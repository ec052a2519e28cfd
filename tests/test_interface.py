"""Holds the public interface to what was released.

`fixtures/interface.txt` is the release, and `fixtures/interface-added.txt` is what has come since.
A released signature may gain optional arguments at its end, and an argument may gain a default;
any other change breaks users' programs. To make something public, add its line to the second file.
"""

import ast
import inspect
from pathlib import Path

import pytest
import typer.main

import graphattn
import graphattn.natten.legacy
import graphattn.patterns
from graphattn.cli.app import build_app
from graphattn.data.augment import Augment
from graphattn.models import PRESETS
from graphattn.training.config import Config, Distill

RELEASED = Path(__file__).parent / "fixtures" / "interface.txt"
ADDED = RELEASED.with_name("interface-added.txt")


def call(path, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return path + str(inspect.Signature([p for p in bare if p.name != "self"]))


def python_names():
    for package in (graphattn, graphattn.patterns, graphattn.natten, graphattn.natten.legacy):
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            yield path if value is graphattn.Graph else call(path, value)
            if inspect.isclass(value):
                yield from members(path, value)


def members(path, cls):
    source = inspect.getsource(cls)
    for name in vars(cls):
        if name[0] != "_" and name not in ("extra_repr", "unweighted") and f"def {name}(" in source:
            member = getattr(cls, name)
            yield call(f"{path}.{name}", member) if callable(member) else f"{path}.{name}"


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for parameter in command.params:
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield f"graphattn {name} {spelling}"


def settings():
    for prefix, table in (("", Config), ("augment.", Augment), ("distill.", Distill)):
        yield from (f"setting {prefix}{name}" for name in table.model_fields)
    for name, preset in PRESETS.items():
        yield f"model {name}"
        yield from (f"{name[:3]} option {option}" for option in vars(preset))


def arguments(line):
    """A line's name, and each of its arguments' name, kind and default."""
    name, bracket, rest = line.partition("(")
    if not bracket:
        return name, []
    parsed = ast.parse(f"def f({rest}: pass").body[0].args
    defaults = [None] * (len(parsed.args) - len(parsed.defaults)) + parsed.defaults
    kinds = {
        "positional": zip(parsed.args, defaults, strict=True),
        "*": [(parsed.vararg, None)] if parsed.vararg else [],
        "keyword": zip(parsed.kwonlyargs, parsed.kw_defaults, strict=True),
        "**": [(parsed.kwarg, None)] if parsed.kwarg else [],
    }
    return name, [
        (argument.arg, kind, default and ast.unparse(default))
        for kind, pairs in kinds.items()
        for argument, default in pairs
    ]


def still_works(released, now):
    kept = now[: len(released)]
    return (
        [argument[:2] for argument in kept] == [argument[:2] for argument in released]
        and all(old[2] in (None, new[2]) for old, new in zip(released, kept, strict=True))
        and all(default is not None for _, _, default in now[len(released) :])
    )


def public_lines():
    return {*python_names(), *flags(), *settings()}


def test_the_released_interface_still_works():
    now = dict(map(arguments, public_lines()))
    for line in RELEASED.read_text(encoding="utf-8").splitlines():
        name, released = arguments(line)
        assert name in now
        assert still_works(released, now[name]), line


@pytest.mark.parametrize(
    "now", ["f(b, a=1)", "f(a, b=2)", "f(a, *, b=1)", "f(a)", "f(a, b=1, *, c)"]
)
def test_a_breaking_change_is_noticed(now):
    assert not still_works(arguments("f(a, b=1)")[1], arguments(now)[1])


def test_nothing_becomes_public_by_accident():
    released, added = (set(path.read_text("utf-8").splitlines()) for path in (RELEASED, ADDED))
    assert public_lines() - released == added
