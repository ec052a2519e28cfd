"""The functions of NATTEN 0.21."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphattn.errors import InputError, check_choice
from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.window import Flags, Sizes, make_window

TUNING = (
    *("backend", "q_tile_shape", "kv_tile_shape", "backward_q_tile_shape"),
    *("backward_kv_tile_shape", "backward_kv_splits", "backward_use_pt_reduction"),
    *("run_persistent_kernel", "kernel_schedule", "torch_compile"),
)
"""The arguments that choose and tune NATTEN's kernels."""

_ATTENTION_TUNING = tuple(name.replace("_shape", "_size") for name in TUNING)


@dataclass(frozen=True)
class Functions:
    """The functions for a grid of `ndim` axes."""

    ndim: int

    def na(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = 1,
        dilation: Sizes | None = 1,
        is_causal: Flags = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        **tuning: Any,
    ) -> Tensor:
        """Each cell attends to the nearest window of cells that lies wholly on the grid.

        `kernel_size`, `stride`, `dilation` and `is_causal` take one value, or one for each axis.

        Args:
            query: `(batch, *grid, heads, head_dim)`.
            key: As `query`. With fewer heads, each serves a group of consecutive ones.
            value: As `key`; its `head_dim` may differ, and is the result's.
            kernel_size: The window's side. An even one reaches one cell further back than forward.
            stride: How many cells in a row share a window; at most `kernel_size`.
            dilation: The spacing of the window's cells. `kernel_size × dilation` must fit the grid.
            is_causal: Whether the window ends at the cell, so that it hears no later one.
            scale: What to multiply `q·k` by, in place of `1/√head_dim`.
            additional_keys: `(batch, tokens, key heads, head_dim)`, which every cell also hears.
            additional_values: Their values.
            **tuning: NATTEN's `backend`, tile shapes, `attention_kwargs` and the like, which have
                no effect. `return_lse=True` and unknown names are refused.

        Examples:
            >>> import torch
            >>> from graphattn.natten import na2d
            >>> q, k, v = torch.randn(3, 1, 5, 9, 2, 16)
            >>> na2d(q, k, v, kernel_size=(3, 4), dilation=(1, 2)).shape
            torch.Size([1, 5, 9, 2, 16])
        """
        _check_tuning(tuning)
        window = make_window(self.ndim, kernel_size, stride, dilation, is_causal)
        return attend(window, query, key, value, scale, additional_keys, additional_values)


na1d, na2d, na3d = (Functions(ndim).na for ndim in (1, 2, 3))


def neighborhood_attention_generic(query: Tensor, *args: Any, **named: Any) -> Tensor:
    """`na1d`, `na2d` or `na3d`, by the number of axes of `query`."""
    return Functions(min(max(query.ndim - 3, 1), 3)).na(query, *args, **named)


def _check_tuning(tuning: Mapping[str, Any]) -> None:
    if tuning.get("return_lse"):
        raise InputError(
            "return_lse=True is not supported; to attend to more tokens in the same softmax, "
            "pass them as additional_keys and additional_values"
        )
    if "rpb" in tuning:
        raise InputError(
            "rpb left NATTEN in 0.20; import the function from graphattn.natten.legacy"
        )
    for name in tuning:
        check_choice("tuning argument", name, (*TUNING, "attention_kwargs", "return_lse"))
    for name in tuning.get("attention_kwargs") or ():
        check_choice("entry of attention_kwargs", name, _ATTENTION_TUNING)
