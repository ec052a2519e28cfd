"""The modules of NATTEN 0.14 to 0.17, which may have a position bias and attention dropout."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.errors import InputError, check_probability
from graphattn.fronts.natten import modules
from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.window import Flags, Sizes, Window


class NeighborhoodAttention(modules.NeighborhoodAttention):
    rpb: nn.Parameter | None

    def __init__(
        self,
        dim: int,
        num_heads: int,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        is_causal: Flags = False,
        rel_pos_bias: bool | None = None,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        *,
        bias: bool | None = None,
    ) -> None:
        super().__init__(
            dim, num_heads, kernel_size, 1, dilation, is_causal, qkv_bias, qk_scale, proj_drop
        )
        if bias is not None and rel_pos_bias is not None:
            raise InputError("bias is the older name of rel_pos_bias; give one of them, got both")
        self.attn_drop = nn.Dropout(check_probability("attn_drop", attn_drop))
        self._rpb_follows_checkpoint = bias is None and rel_pos_bias is None
        self.register_parameter("rpb", self._new_rpb() if bias or rel_pos_bias else None)

    def _new_rpb(self) -> nn.Parameter:
        window = Window(self.kernel_size, self.stride, self.dilation, self.is_causal)
        table = self.proj.weight.new_empty(self.num_heads, *window.rpb_shape)
        return nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **named: Any) -> None:
        if self.rpb is None and self._rpb_follows_checkpoint and f"{prefix}rpb" in state_dict:
            warnings.warn(
                "the checkpoint has an rpb, which NATTEN made by default before 0.17, so the layer "
                "gains one; to train it, make the optimiser afterwards or pass rel_pos_bias=True",
                stacklevel=1,
            )
            self.rpb = self._new_rpb()
        super()._load_from_state_dict(state_dict, prefix, *args, **named)

    def _mixed(self, window: Window, x: Tensor) -> Tensor:
        grid = window.grid_of("x", x, modules.CHANNELS_LAST)
        lacking = [max(need - size, 0) for need, size in zip(window.extent, grid, strict=True)]
        if any(lacking):
            x = F.pad(x, [0, 0, *[side for cells in lacking[::-1] for side in (0, cells)]])
        q, k, v = self._projected(window, x)
        dropout = self.attn_drop.p if self.attn_drop.training else 0.0
        out = attend(window, q, k, v, self.scale, rpb=self.rpb, dropout=dropout)
        for axis, size in enumerate(grid, 1):
            out = torch.narrow(out, axis, 0, size) if any(lacking) else out
        return out


class NeighborhoodAttention1D(NeighborhoodAttention):
    """`NeighborhoodAttention2D` on `(batch, length, dim)`."""

    na_dim = 1


class NeighborhoodAttention2D(NeighborhoodAttention):
    """`na2d` between two projections, on `(batch, height, width, dim)`.

    The arguments are those of 0.17, and `bias` is the older name of `rel_pos_bias`. With neither,
    the layer has no `rpb` until it loads a checkpoint that has one. As in 0.14, an input smaller
    than `kernel_size × dilation` is padded with zeros at its far sides.
    """

    na_dim = 2


class NeighborhoodAttention3D(NeighborhoodAttention):
    """`NeighborhoodAttention2D` on `(batch, depth, height, width, dim)`."""

    na_dim = 3
