"""What transformers' DiNAT needs beyond NATTEN's names."""

import sys
from types import ModuleType

from torch import Tensor


def is_transposed(x: object, other: object, heads_axis: int) -> bool:
    """Whether `x` is `(batch, width, height, heads, head_dim)`, with the heads of `other`.

    transformers 5.27 passes that where NATTEN takes `(batch, heads, height, width, head_dim)`: it
    swaps axes 1 and 2 of the projection, as if it had one axis of tokens. The sizes cannot tell
    the two apart when the width equals the heads, but the order in memory can.
    """
    if not (isinstance(x, Tensor) and isinstance(other, Tensor)) or x.is_nested:
        return False
    if x.ndim != 5 or other.ndim <= heads_axis or x.shape[3] != other.shape[heads_axis]:
        return False
    return x.transpose(1, 2).is_contiguous() and not x.is_contiguous()


def update_transformers(functional: ModuleType) -> None:
    """Correct what transformers has already concluded from looking for NATTEN."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        check = getattr(checks, "is_natten_available", None)
        if check is not None and hasattr(check, "cache_clear"):
            check.cache_clear()
        else:  # transformers 4 looks once, on import
            vars(checks)["_natten_available"] = True
    if (model := sys.modules.get("transformers.models.dinat.modeling_dinat")) is not None:
        vars(model).update(natten2dqkrpb=functional.natten2dqkrpb, natten2dav=functional.natten2dav)
