"""Running a kernel on torch's number of threads.

A kernel is `kernel(jobs, task)`: it does one of `job.tasks` fixed shares of the work, so that its
result does not depend on how threads are scheduled. One `prange` loop serves all kernels. It uses
the OpenMP threads that torch uses, which a thread pool of our own would have to fight for cores.
"""

import array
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
from torch import Tensor

from graphattn.core.backends.numba import compiling, forks
from graphattn.core.backends.numba.job import numba_type, packed, places_in, scratches_in
from graphattn.core.backends.numba.simd import instruction

Kernel = Callable[[Any, int], None]

_serial = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64))
_compiling = functools.cache(lambda process: threading.Lock())  # a child gets a fresh one
_running = threading.Lock()
_compiled: dict[Callable[..., None], Any] = {}


def task_count(shares: int) -> int:
    return max(min(torch.get_num_threads(), shares), 1)


class Launch:
    """A job that is packed once and run many times, each with its own tensors and scratch memory.

    Args:
        kernel: What to run.
        job: Its job for some tensors of the right shapes and strides.
        scratch: The memory that the job's scratch matrices lie in.
        fields: For each name that a call gives a tensor under, the dotted name of its address.
    """

    def __init__(self, kernel: Kernel, job: Any, scratch: Tensor, fields: dict[str, str]) -> None:
        kind: Any = type(job)
        self.code, self.tasks = address_of(kernel, *_kernel_arguments(kind)), job.tasks
        self.words, places = array.array("q", packed(job)), places_in(kind)
        self.places = [(name, places[field]) for name, field in fields.items()]
        self.floats, start = scratch.numel(), scratch.data_ptr()
        self.offsets = [(place, self.words[place] - start) for place in scratches_in(kind)]

    def __call__(self, tensors: dict[str, Any]) -> None:
        words = self.words[:]
        for name, place in self.places:
            words[place] = tensors[name].data_ptr()
        scratch = torch.empty(self.floats, dtype=torch.float32, device="cpu")
        start = scratch.data_ptr()
        for place, offset in self.offsets:
            words[place] = start + offset
        _run(self.code, words.buffer_info()[0], self.tasks)


def launch(kernel: Kernel, job: Any) -> None:
    kind: Any = type(job)
    words = array.array("q", packed(job))
    _run(address_of(kernel, *_kernel_arguments(kind)), words.buffer_info()[0], job.tasks)


def _run(code: int, address: int, tasks: int) -> None:
    if tasks == 1 or forks.forked:
        for task in range(tasks):
            _serial(code)(address, task)
        return
    on_threads, turn = _thread_loop()
    with turn:
        before, threads = numba.get_num_threads(), min(tasks, numba.config.NUMBA_NUM_THREADS)
        if threads == before:
            on_threads(code, address, tasks)
            return
        numba.set_num_threads(threads)
        try:
            on_threads(code, address, tasks)
        finally:
            numba.set_num_threads(before)


def address_of(function: Callable[..., None], *arguments: Any) -> int:
    """Where the machine code of `function` starts. It is compiled on first use."""
    with _compiling(os.getpid()):
        if function not in _compiled:
            _compiled[function] = compiling.c_function(function, *arguments)
        return int(_compiled[function].address)


@functools.cache
def _kernel_arguments(job: Any) -> tuple[Any, ...]:
    return types.CPointer(numba_type(job)), types.int64


@functools.cache
def _thread_loop() -> tuple[Any, contextlib.AbstractContextManager[object]]:
    """The loop, and a lock if it aborts when two threads use it at once, as without OpenMP."""
    with _compiling(os.getpid()):
        threads = torch.get_num_threads()
        try:
            numba.get_num_threads()  # starts Numba's threading layer, which resets OpenMP's count
            loop = compiling.parallel_function(_each_task, *[types.int64] * 3)
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
    return loop, _running if numba.threading_layer() == "workqueue" else contextlib.nullcontext()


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
