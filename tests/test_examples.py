"""Runs the Python of the README, the pages and the docstrings, and checks the commands shown."""

import doctest
import importlib.util
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import typer.main
from samples import write_npz

import graphattn as ga
from graphattn.cli.app import build_app
from graphattn.graphs.builders import BUILDERS
from graphattn.operators import OPERATORS
from graphattn.patterns import octagon
from graphattn.patterns.loading import load_pattern

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\s*\n)?^(?P<indent> *)```(?P<language>\w*)"
    r'(?: title="(?P<title>[^"]+)")?[^\n]*\n(?P<code>(?s:.*?))^(?P=indent)```',
    re.MULTILINE,
)


def blocks(page, *languages):
    text = page.read_text(encoding="utf-8")
    return [block for block in BLOCK.finditer(text) if block["language"] in languages]


def modules_with_examples():
    files = {
        path for top in ("graphattn", "patterns", "cli") for path in ROOT.glob(f"{top}/**/*.py")
    }
    names = {
        ".".join(path.resolve().relative_to(ROOT.resolve()).with_suffix("").parts)
        for path in files
        if ">>> " in path.read_text(encoding="utf-8")
    }
    return sorted(
        f"graphattn.{n.removeprefix('graphattn.')}".removesuffix(".__init__") for n in names
    )


def skip_without_extras(code):
    for extra in re.findall(r"(?:import|from) (?:graphattn\.)?(timm|transformers|onnx\w*)", code):
        pytest.importorskip(extra)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """An empty folder and a fixed seed; names that an example registers are forgotten after it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for registry in (BUILDERS, OPERATORS):
        for name, value in vars(registry).items():
            if isinstance(value, dict):
                monkeypatch.setattr(registry, name, dict(value))
    torch.manual_seed(0)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_in_pages(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        code = textwrap.dedent(block["code"])
        padding = "\n" * block.string.count("\n", 0, block.start("code"))  # for true line numbers
        compiled = compile(padding + code, str(page), "exec")
        if (block["title"] or "").endswith(".py"):
            Path(block["title"]).write_text(code, encoding="utf-8")
        if not block["skip"]:
            skip_without_extras(code)
            exec(compiled, namespace)


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstrings(name):
    skip_without_extras(Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8"))
    module = importlib.import_module(name)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.testmod(module, extraglobs={"torch": torch}, optionflags=flags, verbose=False)
    assert results.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_in_pages_exist(page):
    commands = typer.main.get_command(build_app()).commands
    for block in blocks(page, "bash", "sh", "shell", "console"):
        script = block["code"].replace("\\\n", " ")
        for line in re.findall(r"(?:^[ $]*|-m )graphattn ([a-z].*)", script, re.MULTILINE):
            name, *words = shlex.split(re.split(r" [|;&>]", line)[0], comments=True)
            known = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
            used = {word.partition("=")[0] for word in words if word.startswith("--")}
            assert used <= known | {"--help"}, line


def test_pattern_files_in_pages_load():
    files = [block for block in blocks(ROOT / "docs/kernels.md", "text") if block["title"]]
    for block in files:
        Path(block["title"]).write_text(block["code"], encoding="utf-8")
    assert {load_pattern(block["title"]).ndim for block in files} == {1, 2, 3}


def test_the_readme_picture_is_current():
    committed = (ROOT / "docs/octagon.svg").read_text(encoding="utf-8")
    assert committed == octagon()._repr_svg_(), (
        "redraw it: graphattn pattern octagon --grid 18 --output docs/octagon.svg"
    )


def test_the_script_that_registers_an_operator_trains_and_loads_it():
    parts = blocks(ROOT / "docs/architecture.md", "python")
    source = "\n\n".join(b["code"] for b in parts if (b["title"] or "").startswith("mine.py"))
    Path("mine.py").write_text(source, encoding="utf-8")
    flags = ["--data", write_npz(Path("set.npz")), "--epochs", "1", "--set", "model.op=mean"]
    subprocess.run([sys.executable, "mine.py", "train", *flags, "--output", "run"], check=True)
    with pytest.raises(ValueError, match=r"register_operator\('mean'\)"):
        ga.load("run")
    runpy.run_path("mine.py")
    assert ga.load("run")(torch.zeros(2, 3, 12, 16)).shape == (2, 3)
