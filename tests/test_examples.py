"""Runs the Python of the README, the pages and the docstrings, and checks the commands shown."""

import doctest
import importlib.util
import inspect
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
import graphattn.patterns
from graphattn.cli.app import build_app
from graphattn.core.graphs.builders import BUILDERS
from graphattn.core.operators import OPERATORS
from graphattn.patterns import octagon
from graphattn.patterns.loading import load_pattern

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\s*\n)?^(?P<indent> *)```(?P<language>\w*)"
    r'(?: title="(?P<title>[^"]+)")?[^\n]*\n(?P<code>(?s:.*?))^(?P=indent)```',
    re.MULTILINE,
)
COPYING = runpy.run_path(ROOT / "docs/hooks/copying.py")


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


def public_entries():
    """The functions, classes and methods of the API page."""
    for package in (ga, graphattn.patterns):
        for value in (getattr(package, name) for name in package.__all__):
            yield value
            if inspect.isclass(value):
                names = re.findall(r"^    def ([a-z]\w*)", inspect.getsource(value), re.MULTILINE)
                methods = [getattr(value, name) for name in names]
                yield from (method for method in methods if callable(method) and method.__doc__)


def skip_without_extras(code):
    extras = r"(?:import|from) (?:graphattn\.)?(timm|transformers|pyg|onnx\w*)"
    for extra in re.findall(extras, code):
        pytest.importorskip("torch_geometric" if extra == "pyg" else extra)
    if "from graphattn.flex" in code and torch.__version__ < "2.6":
        pytest.skip("needs torch 2.6")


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
    """Each block runs as the site copies it, given only what the site says that it needs."""
    above = {}
    for block in blocks(page, "python"):
        code = textwrap.dedent(block["code"])
        padding = "\n" * block.string.count("\n", 0, block.start("code"))  # for true line numbers
        compiled = compile(padding + code, str(page), "exec")
        if (block["title"] or "").endswith(".py"):
            Path(block["title"]).write_text(code, encoding="utf-8")
        if not block["skip"]:
            skip_without_extras(code)
            imports, needed = COPYING["lacks"](code, above)
            namespace = {"__name__": "__main__"} | {name: above[name] for name in needed}
            exec("\n".join(imports), namespace)
            exec(compiled, namespace)
            above |= namespace


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstrings(name):
    """The examples of public names see only the imports that the site adds to them."""
    skip_without_extras(Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8"))
    public = {entry.__qualname__ for entry in public_entries()}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    for test in doctest.DocTestFinder().find(importlib.import_module(name)):
        if test.name.removeprefix(f"{name}.") in public:
            test.globs = {"__name__": "__main__"}
        code = "".join(example.source for example in test.examples)
        exec("\n".join(COPYING["lacks"](code, ())[0]), test.globs)
        assert runner.run(test).failed == 0


@pytest.mark.parametrize(
    ("code", "imports", "needed"),
    [
        ("import torch\nx = torch.ones(1)\ny = x", [], []),
        ("x = layer(x)", [], ["layer", "x"]),
        ("def f(x):\n    return [k for k in ga.KNN(x)]", ["import graphattn as ga"], []),
        ("Kernel(cross, disc)", ["from graphattn.patterns import Kernel, disc"], ["cross"]),
    ],
)
def test_what_a_block_lacks(code, imports, needed):
    assert COPYING["lacks"](code, {"x", "k", "layer", "cross", "ga"}) == (imports, needed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_blocks_have_no_comments(page):
    """At a prompt, zsh takes a comment for arguments."""
    for block in blocks(page, "bash", "sh", "shell"):
        assert not re.search(r"(^|\s)# ", block["code"]), block["code"]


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
