"""Fills in each `<!-- generated: WHAT -->` line of a page from the code itself."""

import ast
import contextlib
import functools
import html
import importlib
import inspect
import io
import os
import re
import shlex
import typing
from pathlib import Path
from unittest import mock

import typer.main
from markdown.extensions.toc import slugify

import graphattn
import graphattn.patterns
from graphattn.cli.app import build_app
from graphattn.cli.pattern import DEFAULT_GRIDS
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.report import Report

MARKER = re.compile(r"^<!-- generated: (\w+) ?(.*) -->$", re.MULTILINE)
HEADING_OR_BLOCK = re.compile(r"^#+ (.+)$|^```(\w*).*\n((?s:.*?))^```", re.MULTILINE)
DOCS = Path(__file__).parents[1]


def on_page_markdown(markdown, **_):
    makers = {"api": api, "command": command_reference, "gallery": gallery, "graphattn": transcript}
    makers["signatures"] = signatures
    return MARKER.sub(lambda match: makers[match[1]](*shlex.split(match[2])), markdown)


def api(package):
    """The public names of a package: classes first."""
    module = importlib.import_module(package)
    named = {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    if module is graphattn.patterns:
        named["graphattn.patterns.report.Report"] = Report
    blocks = []
    for path, value in sorted(named.items(), key=lambda item: not inspect.isclass(item[1])):
        blocks.append(f"::: {path}")
        if inspect.isclass(value):
            members = re.findall(r"^    def ([a-z]\w*)", inspect.getsource(value), re.MULTILINE)
            members = [name for name in members if getattr(value, name).__doc__]
            made_by_user = value not in (graphattn.Graph, Report)
            blocks[-1] += (
                f"\n    options:\n      members: [{', '.join(members)}]"
                f"\n      members_order: source\n      merge_init_into_class: {made_by_user}"
            )
    return "\n\n".join(blocks)


def signatures(package):
    """The public names of a package whose interface is another library's, by their arguments."""
    module, alike = importlib.import_module(package), {}
    for name in module.__all__:
        own = inspect.signature(getattr(module, name)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in own])
        alike.setdefault(str(bare), []).append(f"`{name}`")
    rows = [f"| {', '.join(names)} | `{arguments}` |" for arguments, names in alike.items()]
    return "\n".join(["| Names | Arguments |", "|---|---|", *rows])


def command_reference(name):
    """A command's usage, and a table of its arguments."""
    command = typer.main.get_command(build_app()).commands[name]
    shown = [parameter for parameter in command.params if not parameter.hidden]
    arguments = [p for p in shown if p.param_type_name == "argument"]
    usage = [_spelling(p) if p.required else f"[{_spelling(p)}]" for p in arguments]
    usage += ["[OPTIONS]"] * (len(arguments) < len(shown))
    sections = [f"`{' '.join(['graphattn', name, *usage])}`: {_as_markdown(command.help)}"]
    if shown:
        hints = typing.get_type_hints(command.callback)
        rows = [
            f"| {_entry(name, p, hints[p.name])} | {_meaning(p)}{_example(name, p)} |"
            for p in shown
        ]
        sections.append("\n".join(["| Argument or option | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(sections)


def _example(command, parameter):
    """The shortest use of an option on the other pages, with a link to where it is explained."""
    uses = [
        (line, link)
        for line, link in _command_lines()
        if line.split()[1] == command and set(parameter.opts) & set(line.split()[2:])
    ]
    if not uses or parameter.param_type_name != "option":
        return ""
    line, link = min(uses, key=lambda use: len(use[0]))
    return f"<br>`{line}` in {link}"


@functools.cache
def _command_lines():
    found = []
    for page in sorted(set(DOCS.glob("*.md")) - {DOCS / "commands.md"}):
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for heading, language, code in HEADING_OR_BLOCK.findall(text):
            if heading:
                link = f"[{heading}]({page.name}#{slugify(heading, '-')})"
            elif language == "bash":
                found += [(line, link) for line in re.findall(r"(?m)^graphattn \w[^|\n]*$", code)]
    return found


def _spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs != 1)
    return ", ".join([*parameter.opts, *parameter.secondary_opts])


def _entry(command, parameter, hint):
    """A parameter with its type. An option gets an anchor, and so an entry in the search."""
    anchor = f"{{#{command}{parameter.opts[0]}}}" * (parameter.param_type_name == "option")
    return f"`{_spelling(parameter)}`{anchor}<br><small>{_kind(hint)}</small>"


def _kind(hint):
    if inside := [each for each in typing.get_args(hint) if each is not type(None)]:
        return _kind(inside[0]) + ", repeatable" * (typing.get_origin(hint) is list)
    return {bool: "switch", int: "integer", float: "number", str: "text", Path: "path"}[hint]


def _meaning(parameter):
    text = _as_markdown(parameter.help or "").replace("|", r"\|")
    plain = parameter.default is None or parameter.default is False
    return text if plain else f"{text} Default: `{parameter.default}`."


def _as_markdown(text):
    """Help text with flags as code, and nothing else taken for markup."""
    parts = re.split(r"(`[^`]*`|(?<![\w-])--[a-z][\w-]*)", text)
    return "".join(
        f"`{part.strip('`')}`" if index % 2 else re.sub(r"([*\[$])", r"\\\1", html.escape(part))
        for index, part in enumerate(parts)
    )


def gallery():
    sections = []
    for name, make in GALLERY.items():
        pattern = make()
        grid = DEFAULT_GRIDS[pattern.ndim]
        sections += [
            f"## {name}",
            inspect.getdoc(make).partition("\n\n")[0],
            f"![The kernel and the tiling of {name}](pictures/{name}.svg)",
            f'```python title="{name}.py"\n{source_to_copy(make)}```',
            '??? note "Report"\n\n    ```text\n    '
            + str(pattern.report(grid)).replace("\n", "\n    ")
            + "\n    ```",
        ]
    return "\n\n".join(sections)


def source_to_copy(make):
    """A gallery function with no docstring and no internal names, checked to be still the same."""
    source = re.sub(r'    """.*?"""\n+', "", inspect.getsource(make), count=1, flags=re.DOTALL)
    source = re.sub(r'check_count\("\w+", (\w+)(, \d+)?\)', r"\1", source)
    source = re.sub(r": (int \| None|int|Border) = ", "=", source).replace(" -> Pattern", "")
    source = source.replace("InputError", "ValueError")
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    used = [name for name in graphattn.patterns.__all__ if name in names]
    source = f"from graphattn.patterns import {', '.join(used)}\n\n\n{source}"
    exec(source, defined := {})
    assert defined[make.__name__]() == make(), source
    return source


def transcript(*args):
    """A command with what it prints on a narrow terminal without colour."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), mock.patch.dict(os.environ, COLUMNS="60"):
        os.environ.pop("FORCE_COLOR", None)
        build_app()(args, standalone_mode=False)
    return f"```console\n$ graphattn {shlex.join(args)}\n{printed.getvalue()}```"
