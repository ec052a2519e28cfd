import dataclasses
import functools
import os

import pytest

from graphattn.core.backends import fused, triton

SHARED_MEMORY = 99 * 1024  # the least that a block gets on any GPU from sm_80 on


@pytest.fixture(autouse=True, scope="session")
def _brisk_interpreter():
    """Triton's interpreter patches its language for each kernel, and again for each step of it.

    It also tests each integer for overflow, and never reads the result. That is most of its time.
    """
    if not triton._INSTALLED or "TRITON_INTERPRET" not in os.environ or triton._version_problem():
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction as Step
    from triton.runtime.interpreter import interpreter_builder as builder

    patching, patched = Step.__call__, set()

    def call(self, *args, **named):
        if self.fn.__module__ in patched or self.fn.__module__.startswith("graphattn"):
            return self.rewrite()(*args, **named)
        patched.add(self.fn.__module__)
        return patching(self, *args, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Step, "__call__", call)
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patch.setattr(builder, "options", options)
        yield


@pytest.fixture
def compiled(request, monkeypatch):
    """From `(capability, arguments of triton_resources.layer_step)` to each layer's kernels.

    In place of the arguments, a preset's name stands for its step in bfloat16.
    """
    pytest.importorskip("triton", minversion="3.6")
    if reason := fused.torch_problem():
        pytest.skip(reason)
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks import triton_resources as resources

    def step(asked):
        if isinstance(asked, str):
            return functools.partial(resources.preset_step, asked, "bfloat16")
        return functools.partial(resources.layer_step, **asked)

    def compile_all(requests):
        found = list(resources.compiled([(gpu, step(asked)) for gpu, asked in requests]))
        for (capability, _), kernels in zip(requests, found, strict=True):
            assert kernels
            for kernel in kernels:
                assert kernel.target == capability
                assert kernel.shared <= SHARED_MEMORY, kernel
                assert kernel.grid[0] < 2**31
                assert all(size < 2**16 for size in kernel.grid[1:])
        return found

    return compile_all
