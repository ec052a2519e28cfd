"""Everything that we use of Numba's internals, each part probed. Importing this never raises."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

_problems: list[str] = []


def _probed(module: str, *names: str) -> Any:
    """The module if it has all of `names`; or else `None`, and a note of the problem."""
    name = ""
    try:
        found = importlib.import_module(module)
        for name in names:
            operator.attrgetter(name)(found)
    except Exception as error:  # Numba raises several kinds beside the wrong NumPy or llvmlite
        lacks = f"this version of Numba lacks {module}.{name}"
        _problems.append(lacks if name else f"{module} does not import: {error}")
        return None
    return found


_numba = _probed("numba")
_caching = _probed(
    "numba.core.caching",
    "CompileResultCacheImpl.reduce",
    "CompileResultCacheImpl.rebuild",
    "FunctionCache._impl_class",
    "FunctionCache._load_overload",
    "FunctionCache.save_overload",
    "FunctionCache.flush",
    "NullCache",
)
_callbacks = _probed("numba.core.ccallback", "CFunc.compile", "CFunc.address")
_runtime = _probed("numba.core.runtime", "rtsys.initialize")
_serialize = _probed("numba.core.serialize", "dumps")
_templates = _probed("numba.core.typing.templates", "infer_global", "make_concrete_template")
_probed(
    "numba.core.cpu",
    "CPUTargetOptions._nrt",
    "CPUTargetOptions.no_cpython_wrapper",
    "CPUTargetOptions.no_cfunc_wrapper",
)
cgutils = _probed(
    "numba.core.cgutils",
    "alloca_once_value",
    "for_range",
    "for_range_slice",
    "get_or_insert_function",
    "is_not_null",
    "voidptr_t",
)


@functools.cache
def problem() -> str | None:
    """Why the kernels cannot be compiled with the Numba that is installed, or `None`."""
    if _problems:
        return _problems[0]
    if not hasattr(c_function(lambda: None), "_cache"):
        return "this version of Numba lacks numba.core.ccallback.CFunc._cache"
    return None


def inner_function(function: Callable[..., Any]) -> Any:
    """A function that allocates nothing and that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return _numba.njit(function, error_model="numpy", **options)


def c_function(function: Callable[..., None], *arguments: Any) -> Any:
    """A function with a C interface that allocates nothing, yet to be compiled."""
    options = {"error_model": "numpy", "_nrt": False}
    return _callbacks.CFunc(function, (arguments, _numba.types.void), {}, options)


def declare(function: Callable[..., Any], name: str, signature: Any) -> None:
    """Give `function` one signature in compiled code, to which its arguments are cast."""
    template = _templates.make_concrete_template(name, function, [signature])
    _templates.infer_global(function, _numba.types.Function(template))


def cache_on_disk(
    compiled: Any,
    function: Callable[..., Any],
    seal: Callable[[bytes], Any],
    unseal: Callable[[Any], Any],
    on_miss: Callable[[], None],
) -> None:
    """Give `compiled` a cache that stores `seal(pickled code)`, and for which no fault is fatal."""

    class Sealed(_caching.CompileResultCacheImpl):  # type: ignore[misc, name-defined]
        def reduce(self, result: Any) -> Any:
            return seal(_serialize.dumps(super().reduce(result)))

        def rebuild(self, context: Any, payload: Any) -> Any:
            return super().rebuild(context, unseal(payload))

    class Cache(_caching.FunctionCache):  # type: ignore[misc, name-defined]
        _impl_class = Sealed

        def load_overload(self, signature: Any, context: Any) -> Any:
            try:
                # Numba would first import its whole library, which finished code never uses.
                _runtime.rtsys.initialize(context)
                result = self._load_overload(signature, context)
            except Exception:
                result = None
                with contextlib.suppress(OSError):
                    self.flush()
            if result is None:
                on_miss()
            return result

        def save_overload(self, signature: Any, result: Any) -> None:
            with contextlib.suppress(OSError):
                super().save_overload(signature, result)

    try:
        compiled._cache = Cache(function)
    except RuntimeError:  # there is no folder to write to
        on_miss()
        compiled._cache = _caching.NullCache()
