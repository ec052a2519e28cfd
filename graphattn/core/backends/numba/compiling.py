"""Compiling kernels, with a cache on disk that may be missing, read-only or damaged."""

import ast
import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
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
    function.__qualname__ = f"{function.__name__}_{_version(function.__module__)}"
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
def _version(module: str) -> str:
    """Numba notices changes only in a kernel's own file, so its name carries all else that it
    bakes in: the modules of this package that it draws on, and the constants that those import.
    """
    digest = hashlib.sha256()
    for name in sorted(_drawn_on(module)):
        names = vars(sys.modules[name]).items()
        constants = [item for item in names if item[0].isupper() and _is_number(item[1])]
        digest.update(repr((_source(name), constants)).encode())
    return f"w{WIDTH}_{digest.hexdigest()[:12]}"


def _is_number(value: object) -> bool:
    return all(map(_is_number, value)) if type(value) is tuple else type(value) in (int, float)


@functools.cache
def _drawn_on(module: str) -> frozenset[str]:
    """`module` and those of this package that it imports, directly or not."""
    imports = [node for node in ast.parse(_source(module)).body if isinstance(node, ast.ImportFrom)]
    named = {str(node.module) for node in imports}
    named |= {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    own = [name for name in named if name in sys.modules and name.startswith(f"{__package__}.")]
    return frozenset([module]).union(*map(_drawn_on, own))


def _source(module: str) -> str:
    return inspect.getsource(sys.modules[module])
