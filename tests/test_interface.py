"""Holds the public interface to what was released.

To make something public, add its line to `fixtures/interface.txt`. A line there may gain an
optional argument at its end; any other change breaks users' programs.
"""

import inspect
from pathlib import Path

import typer.main

import graphattn
import graphattn.patterns
from graphattn.cli.app import build_app
from graphattn.data.augment import Augment
from graphattn.models import PRESETS
from graphattn.training.config import Config, Distill

RELEASED = Path(__file__).parent / "fixtures" / "interface.txt"


def call(path, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return path + str(inspect.Signature([p for p in bare if p.name != "self"]))


def python_names():
    for package in (graphattn, graphattn.patterns):
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            yield path if value is graphattn.Graph else call(path, value)
            if inspect.isclass(value):
                yield from members(path, value)


def members(path, cls):
    source = inspect.getsource(cls).partition("# What follows is for back ends")[0]
    for name in vars(cls):
        if name[0] != "_" and name != "extra_repr" and f"def {name}(" in source:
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


def test_the_public_interface_is_the_released_one():
    released = RELEASED.read_text(encoding="utf-8").splitlines()
    assert {*python_names(), *flags(), *settings()} == set(released)
