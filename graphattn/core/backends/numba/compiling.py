"""Compiling kernels, with a cache on disk that may be missing, read-only or damaged."""

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from graphattn.core.backends.numba import private
from graphattn.core.backends.numba.simd import WIDTH


def c_function(function: Callable[..., None], *arguments: Any) -> Any:
    """`function` as machine code with a C interface."""
    compiled = private.c_function(function, *arguments)
    _cache(compiled, function)
    compiled.compile()
    return compiled


def parallel_function(function: Callable[..., None], *arguments: Any) -> Any:
    """`function` with its `prange` loops on threads. It runs without the interpreter's lock."""
    compiled = numba.njit(function, parallel=True, nogil=True)
    _cache(compiled, function)
    compiled.compile(arguments)
    return compiled


def _cache(compiled: Any, function: Callable[..., Any]) -> None:
    function.__qualname__ = f"{function.__name__}_{_version()}"
    private.cache_on_disk(compiled, function, _with_checksum, _checked, _announce)


def _with_checksum(code: bytes) -> tuple[bytes, bytes]:
    """Numba would run machine code from a damaged file."""
    return hashlib.sha256(code).digest(), code


def _checked(stored: tuple[bytes, bytes]) -> Any:
    if _with_checksum(stored[1]) != stored:
        raise ValueError("the cached kernel is damaged")
    return pickle.loads(stored[1])


@functools.cache
def _announce() -> None:
    print("graphattn: compiling the CPU kernels, once; this takes some seconds", file=sys.stderr)


@functools.cache
def _version() -> str:
    """Numba notices changes only in a kernel's own file, so the name carries all the others."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"w{WIDTH}_{digest[:12]}"
