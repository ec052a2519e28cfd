import importlib.util
import os

import pytest
import torch

from graphattn.core.backends.fused import torch_problem

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if torch.__version__ < "2.11":  # attention runs outside the graph there, and must still be right
    _compile = torch.compile
    torch.compile = lambda *args, fullgraph=False, **options: _compile(*args, **options)
if not importlib.util.find_spec("transformers"):  # it needs a newer torch than the lowest
    collect_ignore = [
        "bench/test_pretrained.py",
        *(f"interop/test_{name}.py" for name in ("convert", "export", "transformers")),
    ]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the back-end suite runs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a torch that is too old for fused kernels, a test that names one is skipped."""
    try:
        return (yield)
    except ValueError as error:
        if (problem := torch_problem()) and problem in str(error):
            pytest.skip(problem)
        raise


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def recent_compiler():
    if torch.__version__ < "2.11":
        pytest.skip("an older torch.compile fails on this code")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
