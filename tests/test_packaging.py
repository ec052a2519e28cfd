"""The wheel is whole, works away from the checkout, and starts without its heavy dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
LINKED = ("patterns", "cli")
HEAVY = {"torch", "dgl", "numba", "triton", "matplotlib", "timm", "transformers", "torch_geometric"}


def python(*arguments, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def clone(source, real_links):
    """Without real links it is what git makes of the source on Windows."""
    if real_links and not (ROOT / "graphattn/cli").is_symlink():
        pytest.skip("this clone has no symbolic links")
    junk = shutil.ignore_patterns("__pycache__")
    for name in ("graphattn", *LINKED):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in () if real_links else LINKED:
        (source / "graphattn" / name).unlink()
        (source / "graphattn" / name).write_text(f"../{name}")
    return source


def build_wheel(folder, real_links):
    if int(pytest.importorskip("setuptools").__version__.split(".")[0]) < 77:
        pytest.skip("building needs setuptools 77")
    source = clone(folder / "source", real_links)
    python("-c", "import setuptools.build_meta as b; b.build_wheel('..')", cwd=source)
    return zipfile.ZipFile(next(folder.glob("*-py3-none-any.whl")))


@pytest.mark.slow
@pytest.mark.parametrize("real_links", [True, False])
def test_the_wheel_holds_every_file_under_one_name(tmp_path, real_links):
    expected = {
        "graphattn/" + Path(folder, name).relative_to(ROOT).as_posix().removeprefix("graphattn/")
        for top in ("graphattn", *LINKED)
        for folder, _, names in os.walk(ROOT / top)
        for name in names
        if "__pycache__" not in folder and name not in LINKED
    }
    assert {"graphattn/py.typed", "graphattn/patterns/shape.py"} < expected
    names = build_wheel(tmp_path, real_links).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected


def test_a_clone_without_links_runs_where_it_lies(tmp_path):
    source = clone(tmp_path / "source", real_links=False)
    # -S and the path keep an installed graphattn from standing in for what the clone lacks.
    path = os.pathsep.join([str(source), sysconfig.get_path("purelib")])
    command = "-S -m graphattn pattern octagon --grid 18"
    assert "s U U U U s" in python(*command.split(), cwd=tmp_path, PYTHONPATH=path)


@pytest.mark.slow
def test_the_wheel_trains_beside_a_users_own_patterns_and_cli(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    build_wheel(tmp_path, real_links=False).extractall(site)
    work.mkdir()
    (work / "cli.py").write_text("raise SystemExit('this is not the command line')")
    (work / "patterns.py").write_text("from graphattn.patterns import cross\nmine = cross(1)")
    images, labels = np.random.default_rng(0).integers(256, size=(8, 8, 8)), np.arange(8) % 2
    np.savez(work / "d.npz", x_train=images, y_train=labels, x_val=255 - images, y_val=labels)
    where = python(
        "-c", "import graphattn.cli as c; print(c.__file__)", cwd=work, PYTHONPATH=str(site)
    )
    assert Path(where.strip()).is_relative_to(site)
    train = "-m graphattn train --data d.npz --epochs 1 --backend torch --pattern patterns.py:mine"
    assert "top-1" in python(*train.split(), cwd=work, PYTHONPATH=str(site))


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("import graphattn, graphattn.patterns", set()),
        ("from graphattn.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass", set()),
        ("from graphattn import *", {"torch"}),
    ],
)
def test_what_starting_loads(code, allowed):
    loaded = python("-c", f"{code}\nimport sys; print(*sys.modules)").splitlines()[-1].split()
    assert HEAVY & set(loaded) == allowed
