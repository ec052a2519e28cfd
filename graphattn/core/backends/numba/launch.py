"""Running a kernel on torch's number of threads.

A kernel is `kernel(jobs, task)`: it does one of `job.tasks` fixed shares of the work, so that its
result does not depend on how threads are scheduled. One `prange` loop serves all kernels. It uses
the OpenMP threads that torch uses, which a thread pool of our own would have to fight for cores.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from graphattn.core.backends.numba import compiling, forks
from graphattn.core.backends.numba.job import numba_type, packed
from graphattn.core.backends.numba.simd import instruction

Kernel = Callable[[Any, int], None]

_SERIAL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_locks = functools.cache(lambda process, purpose: threading.Lock())  # a child gets fresh ones
_compiled: dict[Callable[..., None], Any] = {}


def task_count(shares: int) -> int:
    return max(min(torch.get_num_threads(), shares), 1)


def launch(kernel: Kernel, job: Any) -> None:
    kind: Any = type(job)
    fields, code = packed(job), address_of(kernel, *_kernel_arguments(kind))
    address = ctypes.c_void_p.from_buffer(ctypes.c_char_p(fields)).value
    if job.tasks == 1 or forks.forked:
        for task in range(job.tasks):
            _SERIAL(code)(address, task)
        return
    with _locks(os.getpid(), "compile"):
        on_threads, exclusive = _thread_loop()
    with _locks(os.getpid(), "run") if exclusive else contextlib.nullcontext():
        before, threads = numba.get_num_threads(), min(job.tasks, numba.config.NUMBA_NUM_THREADS)
        if threads == before:
            on_threads(code, address, job.tasks)
            return
        numba.set_num_threads(threads)
        try:
            on_threads(code, address, job.tasks)
        finally:
            numba.set_num_threads(before)


def address_of(function: Callable[..., None], *arguments: Any) -> int:
    """Where the machine code of `function` starts. It is compiled on first use."""
    with _locks(os.getpid(), "compile"):
        if function not in _compiled:
            _compiled[function] = compiling.c_function(function, *arguments)
        return int(_compiled[function].address)


@functools.cache
def _kernel_arguments(job: Any) -> tuple[Any, ...]:
    return types.CPointer(numba_type(job)), types.int64


@functools.cache
def _thread_loop() -> tuple[Any, bool]:
    """The loop, and whether it aborts if two threads use it at once, as without OpenMP."""
    threads = torch.get_num_threads()
    try:
        numba.get_num_threads()  # starts Numba's threading layer, which resets OpenMP's count
        loop = compiling.parallel_function(_each_task, *[types.int64] * 3)
        return loop, numba.threading_layer() == "workqueue"
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def caller(*arguments: Any) -> Any:
    """The instruction `call(address, *values)`, for the functions that take `arguments`."""

    @instruction(types.none, types.int64, *arguments)
    def call(b: Any, code: Any, *values: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.call(b.inttoptr(code, signature.as_pointer()), values)

    return call


_call = caller(types.int64, types.int64)


def _each_task(code: int, job: int, tasks: int) -> None:
    for task in numba.prange(tasks):
        _call(code, job, numba.int64(task))
