import dataclasses
import os

import pytest

from graphattn.core.backends import triton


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
