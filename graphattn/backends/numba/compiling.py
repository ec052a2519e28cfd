"""Compiling kernels, with a cache on disk that may be missing, read-only or damaged."""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback, serialize
from numba.core.runtime import rtsys

from graphattn.backends.numba.simd import WIDTH


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Numba would run machine code from a damaged file."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(result))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, context: Any, payload: tuple[bytes, bytes]) -> Any:
        digest, data = payload
        if hashlib.sha256(data).digest() != digest:
            raise ValueError("the cached kernel is damaged")
        return super().rebuild(context, pickle.loads(data))


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba would first import its whole library, which finished machine code never uses.
            rtsys.initialize(context)
            result = self._load_overload(signature, context)
        except Exception:
            result = None
            with contextlib.suppress(OSError):
                self.flush()
        if result is None:
            _announce()
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


@functools.cache
def _announce() -> None:
    print("graphattn: compiling the CPU kernels, once; this takes some seconds", file=sys.stderr)


@functools.cache
def _version() -> str:
    """Numba notices changes only in a kernel's own file, so the name carries all the others."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"w{WIDTH}_{digest[:12]}"


def _cache_for(function: Callable[..., Any]) -> Any:
    function.__qualname__ = f"{function.__name__}_{_version()}"
    try:
        return _Cache(function)
    except RuntimeError:  # there is no folder to write to
        _announce()
        return caching.NullCache()


def c_function(function: Callable[..., None], *arguments: Any) -> Any:
    """`function` as machine code with a C interface."""
    options = {"error_model": "numpy", "_nrt": False}
    compiled: Any = ccallback.CFunc(function, (arguments, numba.types.void), {}, options)
    compiled._cache = _cache_for(function)
    compiled.compile()
    return compiled


def parallel_function(function: Callable[..., None], *arguments: Any) -> Any:
    """`function` with its `prange` loops on threads. It runs without the interpreter's lock."""
    compiled = numba.njit(function, parallel=True, nogil=True)
    compiled._cache = _cache_for(function)
    compiled.compile(arguments)
    return compiled
