"""The back-end suite as `gpu_check.py` runs it. This module is also its pytest plug-in."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from gpu_report import Machine, Result

import graphattn as ga
from graphattn.core.backends.paths import BACKENDS

TESTS = Path(__file__).resolve().parent.parent / "tests/backends"
FORMS = ("tiles", "chosen", "edges", "ranked")
SUMS = ("softmax_sum/dot", "softmax_sum/additive", "weighted_sum/own")
REHEARSED = 6


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", help="keep the tests of this back end and of torch")
    parser.addoption("--first", type=int, help="keep only so many")


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    """Keep what runs on the device, with a case of every test before the second of any."""
    chosen, seen, places = config.getoption("backend"), Counter[Any](), {}
    for item in items:
        if "device" in item.fixturenames and (backend := _backend(item)) in (chosen, "torch"):
            seen[item.function, backend] += 1
            places[item] = seen[item.function, backend], backend != chosen
    items[:] = sorted(places, key=places.__getitem__)[: config.getoption("first")]


def _backend(item: Any) -> str:
    """The one among its parameters. A test on the device that names none is about Triton."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((each for each in values if isinstance(each, str) and each in BACKENDS), "triton")


@pytest.fixture(autouse=True)
def _paths(request: pytest.FixtureRequest) -> Iterator[None]:
    with ga.record_paths() as taken:
        yield
    own = {f"{c.path} on {c.backend}" for c in taken if c.backend == _backend(request.node)}
    request.node.user_properties += [("path", path) for path in own]


class Tally:
    def __init__(self) -> None:
        self.passed, self.troubles, self.paths = 0, list[str](), set[str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.paths |= {str(value) for key, value in report.user_properties if key == "path"}
        self.passed += report.when == "call" and report.passed
        if not report.passed:
            self.troubles.append(f"{report.outcome} {report.nodeid}")
            print(f"\n{self.troubles[-1]}\n{report.longreprtext}")  # now, in case time runs out


def run(machine: Machine, tests: Path = TESTS) -> Result:
    """It passes if every test ran and passed. A kernel's failed first-use check fails its test."""
    flags = ["-q", "--tb=short", "--no-summary", "-p", "no:cacheprovider", "-p", __name__]
    flags += ["-o", "filterwarnings=error::RuntimeWarning:graphattn"]
    flags += [f"--device={machine.device}", f"--backend={machine.backend}"]
    flags += [f"--first={REHEARSED}"] * machine.rehearsal
    flags += [f"--numprocesses={machine.jobs}", "--maxschedchunk=1"] * (machine.jobs > 1)
    code = pytest.main([str(tests), *flags], [tally := Tally()])
    reason = f"{tally.passed} tests passed, {len(tally.troubles)} failed or were skipped"
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        reason += f"; pytest ended with {pytest.ExitCode(code).name}"
    verdict = "FAILED" if code or tally.troubles else "ok"
    result = Result(verdict, reason, sorted(tally.paths), tally.troubles[:10])
    for form, use in (
        itertools.product(FORMS, SUMS) if tally.passed and not machine.rehearsal else ()
    ):
        if (path := f"{form}/{use} on {machine.backend}") not in tally.paths:
            result.notes.append(f"no test ran {path}")
    return result
