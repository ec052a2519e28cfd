"""The modules of each version of NATTEN, and the names in them."""

import logging
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from torch import Tensor

from graphattn.errors import InputError
from graphattn.fronts.natten import flops, functional, modules, switches
from graphattn.fronts.natten.legacy import early_modules
from graphattn.fronts.natten.legacy import functional as old
from graphattn.fronts.natten.legacy import modules as old_modules
from graphattn.fronts.natten.legacy.functional import AXES
from graphattn.fronts.natten.window import Flags, Sizes, make_window

Names = dict[str, Any]
Package = dict[str, Names]
"""By the submodule's name, which is empty for the package itself."""


def of_0_14() -> Package:
    functions = _oldest_names()
    for n in (1, 2):
        functions[f"NATTEN{n}DQKRPBFunction"] = _applying(AXES[n].qkrpb)
        functions[f"NATTEN{n}DAVFunction"] = _applying(AXES[n].av)
    return {
        "": _layers(early_modules, 1, 2),
        "functional": functions,
        "flops": _flops("qk_rpb_flop", "av_flop", "qk_1d_rpb_flop", "av_1d_flop"),
        **{f"natten{n}d": _layers(early_modules, n) for n in (1, 2)},
    }


def of_0_15() -> Package:
    functions = _oldest_names() | _OF_VOLUMES | switches.OF_0_15
    for n in AXES:
        qk, av = functions[f"natten{n}dqk"], functions[f"natten{n}dav"]
        biased = AXES[n].qk_with_bias if n < 3 else old.na3d_qk_with_bias
        functions |= {f"na{n}d_qk": qk, f"na{n}d_av": av, f"na{n}d_qk_with_bias": biased}
        functions |= _autograd_functions(
            n,
            lambda q, k, bias, extra, *sizes, qk=biased: qk(q, k, bias, *sizes, extra),
            lambda attn, v, extra, *sizes, av=av: av(attn, v, *sizes, extra),
        )
    return {
        "": _layers(early_modules, *AXES) | switches.OF_0_15,
        "functional": functions,
        "flops": _flops(*_HANDLERS),
        **{f"natten{n}d": _layers(early_modules, n) for n in AXES},
    }


def of_0_17() -> Package:
    """With the oldest names, which 0.17.5 dropped and transformers' DiNAT still imports."""
    calls = _oldest_names() | _OF_VOLUMES
    classes: Names = {}
    for n, on in AXES.items():
        calls |= {f"na{n}d": on.na, f"na{n}d_qk": on.qk, f"na{n}d_av": on.av}
        classes |= _autograd_functions(
            n,
            lambda q, k, bias, extra, size, step, causal, qk=on.qk: qk(
                q, k, size, step, extra, causal, bias
            ),
            lambda attn, v, extra, size, step, causal, av=on.av: av(
                attn, v, size, step, extra, causal
            ),
        )
        fused = f"FusedNeighborhoodAttention{n}D"
        classes[fused] = _applying(_lacking(fused, f"call na{n}d"))
    counts = flops.fna_flop_count, flops.na_qk_flop_count, flops.na_av_flop_count
    return {
        "": _layers(old_modules, *AXES) | switches.OF_0_17 | calls,
        "functional": calls | classes,
        "experimental": {f"na{n}d": on.na for n, on in AXES.items()},
        "context": switches.OF_0_17,
        "flops": _flops(*_HANDLERS, "fna_generic_flops") | {f.__name__: f for f in counts},
        "types": _TYPES,
        "utils": {"check_all_args": _check_all_args, "log": _LOG},
        **{f"{stem}{n}d": _layers(old_modules, n) for stem in ("na", "natten") for n in AXES},
    }


def of_0_21() -> Package:
    calls = {
        **{f"na{n}d": functional.Functions(n).na for n in AXES},
        "attention": _lacking("attention", "call torch's scaled_dot_product_attention"),
        "merge_attentions": _lacking("merge_attentions", "pass additional_keys to na2d"),
    }
    no_configs: Names = {
        f"get_{passes}configs_for_{backend}_{kind}": lambda *args, **named: []
        for passes in ("", "bwd_")
        for backend in ("cutlass", "cutlass_hopper", "cutlass_blackwell", "flex")
        for kind in ("fmha", "fna")
    }
    layers = _layers(modules, *AXES)
    return {
        "": layers | calls | switches.OF_0_21 | no_configs | {"HAS_LIBNATTEN": False},
        "functional": calls
        | {"neighborhood_attention_generic": functional.neighborhood_attention_generic},
        "modules": layers | {"NeighborhoodAttentionGeneric": modules.NeighborhoodAttentionGeneric},
        "context": switches.OF_0_21,
        "types": _TYPES,
    }


VERSIONS: dict[str, Callable[[], Package]] = {
    "0.14.6": of_0_14,
    "0.15.1": of_0_15,
    **dict.fromkeys(("0.17.0", "0.17.1", "0.17.3", "0.17.4", "0.17.5"), of_0_17),
    "0.21.7": of_0_21,
}
"""In rising order."""

_OF_VOLUMES: Names = {f.__name__: f for f in (old.natten3dqkrpb, old.natten3dqk, old.natten3dav)}
_HANDLERS = [name for n in AXES for name in (f"qk_{n}d_rpb_flop", f"av_{n}d_flop")]
_LOG = SimpleNamespace(get_logger=logging.getLogger)
_TYPES: Names = {
    f"{stem}{axes}Type{ending}": alias
    for stem, alias in (("Dimension", Sizes), ("CausalArg", Flags))
    for axes in ("", "1D", "2D", "3D")
    for ending in ("", "OrDed")
}


def _oldest_names() -> Names:
    parts = "qkrpb", "qk", "av"
    return {f"natten{n}d{part}": getattr(AXES[n], part) for n in (1, 2) for part in parts}


def _layers(source: ModuleType, *axes: int) -> Names:
    names = [f"NeighborhoodAttention{n}D" for n in axes]
    return {name: getattr(source, name) for name in names}


def _flops(*handlers: str) -> Names:
    counting = {"add_natten_handle": flops.add_natten_handle, "get_flops": flops.get_flops}
    return dict.fromkeys(handlers, flops.handler) | counting


def _applying(function: Callable[..., Tensor]) -> type:
    """Stands for an autograd function, of which programs call only `apply`."""
    return type("Function", (), {"apply": staticmethod(function)})


def _autograd_functions(n: int, qk: Callable[..., Tensor], av: Callable[..., Tensor]) -> Names:
    return {
        f"NeighborhoodAttention{n}DQKAutogradFunction": _applying(qk),
        f"NeighborhoodAttention{n}DAVAutogradFunction": _applying(av),
    }


def _lacking(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **named: object) -> NoReturn:
        raise InputError(f"graphattn has no {name} to stand in for NATTEN's; {remedy}")

    return refuse


def _check_all_args(na_dim: int, kernel_size: Sizes, dilation: Sizes, is_causal: Flags) -> object:
    window = make_window(na_dim, kernel_size, 1, dilation, is_causal)
    return window.kernel_size, window.dilation, window.is_causal
