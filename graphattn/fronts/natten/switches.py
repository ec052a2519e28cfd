"""NATTEN's `context`. Its switches choose among NATTEN's kernels, so here they only remember."""

import enum
from collections.abc import Callable
from typing import Any

import torch

from graphattn.errors import check_choice


class MemoryUsagePreference(enum.Enum):
    Default = 0
    Strict = 1
    Unrestricted = 2


_state: dict[str, Any] = {"memory": MemoryUsagePreference.Default}
_state |= dict.fromkeys(("tf32", "tiled", "gemm"), True)


def has_fused_na(device_index: object = None) -> bool:
    """True: `na1d`, `na2d` and `na3d` run on every device."""
    return True


def use_fused_na(
    mode: bool = True,
    kv_parallel: bool = True,
    use_flex_attention: bool = False,
    force_flex_attention: bool = False,
) -> None:
    """Has no effect but on `is_fused_na_enabled()`: the modules always take the fused call."""
    _state.update(fused=mode, kv_parallel=mode and kv_parallel)


def use_autotuner(
    forward_pass: bool | None = None,
    backward_pass: bool | None = None,
    thorough_mode_forward: bool | None = None,
    thorough_mode_backward: bool | None = None,
    warmup_steps_forward: int | None = None,
    warmup_steps_backward: int | None = None,
    steps_forward: int | None = None,
    steps_backward: int | None = None,
) -> None:
    modes = forward_pass, backward_pass, thorough_mode_forward, thorough_mode_backward
    names = "forward", "backward", "thorough_forward", "thorough_backward"
    _state.update((name, mode) for name, mode in zip(names, modes, strict=True) if mode is not None)


def allow_flex_compile(mode: bool = True, backprop: bool = False) -> None:
    _state.update(flex=mode, flex_backprop=mode and backprop)


def set_memory_usage_preference(pref: str = "default") -> None:
    check_choice("memory usage preference", pref, ("default", "strict", "unrestricted"))
    _state["memory"] = MemoryUsagePreference[pref.title()]


def _setter(name: str) -> Callable[..., None]:
    return lambda mode=True: _state.update({name: mode})


def _turning(name: str, mode: bool) -> Callable[[], None]:
    return lambda: _state.update({name: mode})


def _getter(*names: str) -> Callable[[], bool]:
    return lambda: any(_state.get(name) for name in names)


def _prefers(choice: MemoryUsagePreference) -> Callable[[], bool]:
    return lambda: _state["memory"] is choice


OF_0_15: dict[str, object] = {
    "has_cuda": torch.cuda.is_available,
    **dict.fromkeys(("has_half", "has_bfloat"), has_fused_na),
    **dict.fromkeys(
        ("has_gemm", "has_tf32_gemm", "has_fp32_gemm", "has_fp64_gemm"),
        lambda device_index=None: False,
    ),
    **{
        f"{verb}_{name}": _turning(name.removesuffix("_na"), verb == "enable")
        for verb in ("enable", "disable")
        for name in ("tf32", "tiled_na", "gemm_na")
    },
}
_SINCE_0_17: dict[str, object] = {
    "MemoryUsagePreference": MemoryUsagePreference,
    "set_memory_usage_preference": set_memory_usage_preference,
    "get_memory_usage_preference": lambda: _state["memory"],
    **{f"is_memory_usage_{each.name.lower()}": _prefers(each) for each in MemoryUsagePreference},
    "use_deterministic_algorithms": _setter("deterministic"),
    "are_deterministic_algorithms_enabled": _getter("deterministic"),
    "use_kv_parallelism_in_fused_na": _setter("kv_parallel"),
    "is_kv_parallelism_in_fused_na_enabled": _getter("kv_parallel"),
}
OF_0_17: dict[str, object] = {
    **OF_0_15,
    **_SINCE_0_17,
    **dict.fromkeys(("has_fna", "has_fused_na"), has_fused_na),
    **dict.fromkeys(("use_fna", "use_fused_na"), use_fused_na),
    **dict.fromkeys(("is_fna_enabled", "is_fused_na_enabled"), _getter("fused")),
    **dict.fromkeys(("use_flex_attention", "force_flex_attention"), _turning("fused", True)),
    **dict.fromkeys(("should_use_flex_attention", "should_force_flex_attention"), lambda: False),
    "use_autotuner": use_autotuner,
    "disable_autotuner": lambda: use_autotuner(False, False, False, False),
    "is_autotuner_enabled": _getter("forward", "backward"),
    "is_autotuner_enabled_for_forward": _getter("forward"),
    "is_autotuner_enabled_for_backward": _getter("backward"),
    "is_autotuner_thorough_for_forward": _getter("thorough_forward"),
    "is_autotuner_thorough_for_backward": _getter("thorough_backward"),
    "use_tf32_in_gemm_na": _setter("tf32"),
    "is_tf32_in_gemm_na_enabled": _getter("tf32"),
    "use_tiled_na": _setter("tiled"),
    "is_tiled_na_enabled": _getter("tiled"),
    "use_gemm_na": _setter("gemm"),
    "is_gemm_na_enabled": _getter("gemm"),
}
OF_0_21: dict[str, object] = {
    **_SINCE_0_17,
    "allow_flex_compile": allow_flex_compile,
    "allow_flex_compile_backprop": _setter("flex_backprop"),
    "disable_flex_compile": lambda: allow_flex_compile(False),
    "disable_flex_compile_backprop": _turning("flex_backprop", False),
    "is_flex_compile_allowed": _getter("flex"),
    "is_flex_compile_backprop_allowed": _getter("flex_backprop"),
}
