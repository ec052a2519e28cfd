"""`make gpu-check` can fail. `make gpu-rehearsal` shows that it can pass."""

import importlib
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def row(name, ms, **changes):
    timing = ms and {"median_ms": ms}
    usual = {"same_result": True, "differs": False, "notes": [], "paths": []}
    return {"name": name, "forward": timing, "backward": timing, **usual, **changes}


OURS, PLAIN = row("graphattn", 1), row("plain", 9)


@pytest.mark.parametrize(
    ("rows", "verdict", "goal"),
    [
        ([OURS, row("Flex, compiled", 2.5)], "ok", "met: 2× Flex here: 2.50× forward"),
        ([OURS, row("Flex", 3, backward={"median_ms": 1.5})], "ok", "MISSED"),
        (
            [OURS, PLAIN, row("Flex", None, notes=["absent"])],
            "ok",
            "not measured: 2× Flex here: ab",
        ),
        ([OURS, row("Flex", 3), row("plain", None, differs=True)], "FAILED", "not measured"),
        ([OURS, row("for scale", 3, same_result=False), row("Flex", None)], "FAILED", "not"),
        ([row("graphattn", None), PLAIN], "FAILED", "not measured"),
    ],
)
def test_a_timing_counts_only_if_a_peer_agrees(script, rows, verdict, goal):
    steps = script("gpu_steps")
    result = steps.judge({"title": "", "results": rows}, steps.Goal("Flex", 2, "here"))
    assert result.verdict == verdict
    assert result.goals[0].startswith(f"goal {goal}")


def test_a_step_that_lacks_a_package_does_not_pass(script, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    steps, report = script("gpu_steps"), script("gpu_check").Report(tmp_path)
    report.add("train", steps.train("gha_nano", "float16", None, tmp_path), 0, "")
    assert json.loads((tmp_path / "results.jsonl").read_text())["verdict"] == "NOT RUN"
    assert report.close() == 1
    assert "NOT RUN  train: it needs pydantic" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "minutes", "said"),
    [
        ("import os; os._exit(7)", 5, "ended with code 7"),
        ("print('so far'); 1 / 0", 5, "ZeroDivisionError"),
        ("import time; time.sleep(600)", 0.01, "out of time"),
    ],
)
def test_a_step_that_crashes_or_hangs_fails(script, tmp_path, code, minutes, said):
    steps, check = script("gpu_steps"), script("gpu_check")
    (tmp_path / "faulty.py").write_text("def step(code, *unused): exec(code)")
    sys.path.insert(0, str(tmp_path))
    step = steps.Step("faulty", partial(script("faulty").step, code))
    assert check.check([step], steps.Machine("", "torch", 1), minutes, check.Report(tmp_path)) == 1
    assert said in (tmp_path / "report.txt").read_text()
    assert ("so far" in (tmp_path / "log.txt").read_text()) == ("so far" in code)


SUITE = """
import pytest, warnings

@pytest.mark.parametrize("backend", ["numba", "torch", "triton"])
def test_chosen(backend, device):
    assert backend != "numba"

def test_only_for_the_cpu():
    assert False

def test_skips(device):
    pytest.skip("no kernel")

def test_falls_back(device):
    module = "graphattn.core.backends.triton.check"
    warnings.warn_explicit("it differs", RuntimeWarning, "", 0, module)
"""


@pytest.mark.slow
def test_the_suite_fails_on_a_skip_or_a_failed_first_use(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "conftest.py").write_bytes((ROOT / "tests/conftest.py").read_bytes())
    code = (
        "import gpu_suite as s; r = s.run(s.Machine('', 'triton', 1, True), '.');"
        "print(r.verdict, r.reason, *r.notes, sep='|')"
    )
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'scripts'}"}
    command = [sys.executable, "-c", code]
    out = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert out.splitlines()[-1].split("|") == [
        "FAILED",
        "2 tests passed, 2 failed or were skipped",
        "skipped test_it.py::test_skips",
        "failed test_it.py::test_falls_back",
    ]
