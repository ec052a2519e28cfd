"""Standing in for the package `natten`."""

import sys
import warnings

from graphattn.fronts.natten.legacy import dinat, functional


def install() -> None:
    """Make `import natten` and `natten.functional` give this package, in this process.

    Call it before importing the code that needs NATTEN; transformers may be imported already. It
    warns if a real NATTEN has been imported, since names taken from that one stay as they are.
    """
    legacy = sys.modules["graphattn.natten.legacy"]
    if (real := sys.modules.get("natten")) not in (None, legacy):
        warnings.warn(
            f"NATTEN {getattr(real, '__version__', '(of no known version)')} is already imported. "
            "Later imports get graphattn.natten.legacy, but code that has imported it keeps the "
            "real one; call install() earlier",
            stacklevel=2,
        )
    sys.modules.update({"natten": legacy, "natten.functional": functional})
    dinat.update_transformers(functional)


def has_fused_na(device_index: object = None) -> bool:
    """True: `na1d`, `na2d` and `na3d` run on every device."""
    return True


def use_fused_na(
    mode: bool = True, kv_parallel: bool = True, use_flex_attention: bool = False
) -> None:
    """Has no effect: the modules always take the fused call."""
