"""The first-use check and `auto`. Without a GPU, the interpreter and fake tensors stand in."""

import contextlib
import random

import pytest
import torch
from cases import call_of
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import graphattn as ga
from graphattn.core.backends import fused, triton
from graphattn.core.backends.call import Additive, Dot
from graphattn.core.backends.paths import choose, refusal
from graphattn.core.forms.biases import checked_biases
from graphattn.core.graphs.graph import form_of

if reason := fused.torch_problem():
    pytest.skip(reason, allow_module_level=True)
pytest.importorskip("triton", minversion="3.6")

from graphattn.core.backends.triton import cases, check
from graphattn.core.backends.triton.cases import TileCase, TopKCase


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch, device):
    monkeypatch.setattr(check, "_outcomes", {})
    if device.type == "cpu":
        monkeypatch.setattr(cases, "BATCH", 1)
        monkeypatch.setattr(cases, "HEADS", 1)


@pytest.fixture
def paths(device):
    # Unlike `skip_unless_available`, this does not skip where the check fails.
    if reason := triton._device_problem(device):
        pytest.skip(reason)
    return check._UNCHECKED


def problem(call, dtype):
    kind = TopKCase if call.form.kind == "ranked" else TileCase
    return check.problem_of(kind, call.v.device, dtype, *kind.fields_like(call))


def spoil(monkeypatch, paths, call, change):
    path = paths[layout := call.form.layout]
    monkeypatch.setitem(paths, layout, path._replace(run=lambda call: change(path.run(call))))


def call_on(path, device):
    x = torch.zeros(1, 1, 6, 16, device=device)
    if path == "topk":
        graph = ga.TopK(2, calibrate=(6,)).to(device)(x, x)
        return call_of(graph, x, Additive(x[..., 0], x[..., 0]))
    graph = ga.Graph.from_pattern("octagon", (2, 3))
    biases = checked_biases(form_of(graph), x.new_zeros(1, 12, 24), heads=1)
    return call_of(graph.masked(x.new_ones(1, 6, dtype=torch.bool)), x, Dot(x, x, 0.25, biases))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "dtype"), [("pattern", torch.bfloat16), *(("topk", dtype) for dtype in fused.DTYPES)]
)
def test_the_kernels_pass(paths, device, path, dtype):
    assert problem(call_on(path, device), dtype) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        TileCase("pattern", "softmax_sum", "dot", 16, 16, global_tokens=1, dropout=True),
        TileCase(
            "chosen tiles", "softmax_sum", "dot", 16, 16, biased=True, masked=True, dropout=True
        ),
        TileCase("neighbours", "weighted_sum", "own", 0, 16),
        TileCase("edge list", "softmax_sum", "additive", 0, 16, on_edges=True, masked=True),
        TopKCase("dot", 16, 16, 16, wide_sum=False),
        TopKCase("own", 16, 16, 16, wide_sum=True),
        TopKCase("degrees", 16, 16, 0, wide_sum=True),
    ],
    ids=lambda case: case.title(),
)
def test_each_kind_of_case_passes(paths, device, case):
    assert check._outcome(case, device, torch.float16) is None


def test_it_runs_once_and_leaves_the_random_state_alone(paths, device, monkeypatch):
    runs = []
    spoil(monkeypatch, paths, call_on("topk", device), lambda out: runs.append(out) or out)

    def state():
        on_gpus = torch.cuda.get_rng_state_all() if device.type == "cuda" else []
        return random.getstate(), [x.tolist() for x in (torch.get_rng_state(), *on_gpus)]

    call, before = call_on("topk", device), state()
    assert [problem(call, torch.float32) for _ in range(2)] == [None, None]
    assert len(runs) == 1
    assert state() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_it_does_not_feel_the_callers_mode(paths, device, mode):
    call = call_on("topk", device)
    with mode():
        assert problem(call, torch.float32) is None


@pytest.mark.slow
def test_it_does_not_disturb_checkpointing_or_compiling(paths, device):
    call, x = call_on("topk", device), torch.ones(1, requires_grad=True)

    def block(x, dtype):
        assert problem(call, dtype) is None
        return x * x

    checkpoint(block, x, torch.float32, use_reentrant=False).backward()
    torch.compile(block, backend="eager", fullgraph=True)(x, torch.float16).backward()
    assert x.grad == 4
    assert len(check._outcomes) == 2


def wrong_output(out):
    return out.roll(1, 2)


def wrong_gradient(out):
    return 1.05 * out - 0.05 * out.detach()


def not_a_number(out):
    return out * torch.nan


def no_compiler(out):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (wrong_output, "differs from torch"),
        (wrong_gradient, "differs from torch"),
        (not_a_number, "differs .*error nan"),
        (no_compiler, "fails to run .*C compiler"),
    ],
)
def test_a_faulty_kernel_is_caught_and_reported_once(
    paths, device, monkeypatch, recwarn, fault, said
):
    call = call_on("topk", device)
    spoil(monkeypatch, paths, call, fault)
    with pytest.warns(RuntimeWarning, match=f"Top-k .* {said}.*uses torch instead"):
        reason = problem(call, torch.float32)
    assert problem(call, torch.float32) == reason is not None
    assert not [warning for warning in recwarn if "Triton" in str(warning.message)]


@contextlib.contextmanager
def pretend_gpu(monkeypatch, fault=None, capability=(9, 0), capturing=False):
    """Fake CUDA tensors, on a GPU whose check comes out as `fault`."""
    with FakeTensorMode():
        x = torch.empty(1, 1, 6, 16, device="cuda:0")
    with monkeypatch.context() as patch:
        patch.setattr(check, "_fault", lambda *args: fault)
        for name, value in {
            "is_available": True,
            "current_device": 0,
            "get_device_capability": capability,
            "get_device_name": "a test GPU",
            "is_current_stream_capturing": capturing,
        }.items():
            patch.setattr(torch.cuda, name, lambda *args, value=value: value)
        yield call_of(ga.Graph.from_pattern("octagon", (2, 3)), x)


def test_auto_takes_kernels_that_pass(monkeypatch):
    with pretend_gpu(monkeypatch) as call:
        assert choose(call, "auto") == "triton"
        assert choose(call._replace(form=form_of(ga.Graph.full(6))), "auto") == "torch"
        assert triton.status().startswith("works on a test GPU")
        with FlopCounterMode(display=False):
            assert choose(call, "auto") == "torch"


def test_auto_says_why_it_passes_over_kernels_that_fail(monkeypatch):
    with pretend_gpu(monkeypatch, fault="differs from torch") as call:
        with pytest.warns(RuntimeWarning, match="pattern . dot .* differs from torch"):
            assert choose(call, "auto") == "torch"
        with pytest.raises(ValueError, match="differs from torch"):
            choose(call, "triton")
        with pytest.warns(RuntimeWarning):
            status = triton.status()
    assert status.startswith("failed its check on a test GPU")
    assert "\n" not in status


@pytest.mark.parametrize(
    ("gpu", "said"),
    [({"capability": (7, 5)}, "8.0 or newer, got 7.5"), ({"capturing": True}, "warm up")],
)
def test_where_the_check_cannot_run(monkeypatch, gpu, said):
    with pretend_gpu(monkeypatch, **gpu) as call:
        assert choose(call, "auto") == "torch"
        with pytest.raises(ValueError, match=said):
            choose(call, "triton")
    assert not check._outcomes


def test_cpu_tensors_need_the_interpreter_and_auto_never_takes_it(monkeypatch):
    call = call_on("pattern", "cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert choose(call, "auto") != "triton"
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1, got tensors on cpu"):
        choose(call, "triton")


@pytest.mark.parametrize(
    ("version", "refused"), [("3.3.1", True), ("3.6.0+git9844da95", False), ("3.10.0", False)]
)
def test_an_old_triton_is_refused_by_its_version(monkeypatch, version, refused):
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(triton, "_version_problem", triton._version_problem.__wrapped__)
    with pretend_gpu(monkeypatch) as call:
        reason = refusal(call, "triton")
    assert reason == (f"it needs Triton 3.6 or newer, got {version}" if refused else None)


def test_the_status_of_this_machine(paths, device):
    if device.type == "cuda":
        assert triton.status().startswith("works on")
    else:
        assert "no CUDA GPU" in triton.status()
