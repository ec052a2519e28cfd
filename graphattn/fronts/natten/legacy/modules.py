"""The modules of NATTEN 0.17, which may have a position bias and attention dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.errors import InputError, check_probability
from graphattn.fronts.natten import modules
from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.window import Flags, Sizes, Window


class NeighborhoodAttention(modules.NeighborhoodAttention):
    """Neighbourhood attention between two projections, on `(batch, *grid, dim)`.

    `bias` is the older name of `rel_pos_bias`, and `use_experimental_ops` has no effect. As in
    0.14, an input smaller than `kernel_size × dilation` is padded with zeros at its far sides.
    """

    rpb: nn.Parameter | None

    def __init__(
        self,
        dim: int,
        num_heads: int,
        kernel_size: Sizes,
        dilation: Sizes | None = 1,
        is_causal: Flags = False,
        rel_pos_bias: bool = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        use_experimental_ops: bool = False,
        *,
        bias: bool | None = None,
    ) -> None:
        super().__init__(
            dim, num_heads, kernel_size, 1, dilation, is_causal, qkv_bias, qk_scale, proj_drop
        )
        if rel_pos_bias and bias is not None:
            raise InputError("bias is the older name of rel_pos_bias; give one of them, got both")
        self.attn_drop_rate = check_probability("attn_drop", attn_drop)
        self.attn_drop = nn.Dropout(attn_drop)
        self.register_parameter("rpb", None)
        if rel_pos_bias or bias:
            window = Window(self.kernel_size, self.stride, self.dilation, self.is_causal)
            table = torch.empty(num_heads, *window.rpb_shape)
            self.rpb = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def _mixed(self, window: Window, x: Tensor) -> Tensor:
        grid = window.grid_of("x", x, modules.CHANNELS_LAST)
        lacking = [max(need - size, 0) for need, size in zip(window.extent, grid, strict=True)]
        if any(lacking):
            x = F.pad(x, [0, 0, *[side for cells in lacking[::-1] for side in (0, cells)]])
        q, k, v = self._projected(window, x)
        dropout = self.attn_drop.p if self.attn_drop.training else 0.0
        out = attend(window, q, k, v, self.scale, None, None, self.rpb, dropout)
        for axis, size in enumerate(grid, 1):
            out = torch.narrow(out, axis, 0, size) if any(lacking) else out
        return out


class NeighborhoodAttention1D(NeighborhoodAttention):
    na_dim = 1


class NeighborhoodAttention2D(NeighborhoodAttention):
    na_dim = 2


class NeighborhoodAttention3D(NeighborhoodAttention):
    na_dim = 3
