"""The modules of NATTEN 0.14 and 0.15: a position bias by default, and sizes that are numbers."""

from typing import Any

from graphattn.fronts.natten.legacy import modules
from graphattn.fronts.natten.window import Window, make_window


class NeighborhoodAttention(modules.NeighborhoodAttention):
    """Subclasses of these read `kernel_size`, `dilation` and `window_size`."""

    kernel_size: Any
    dilation: Any

    def __init__(
        self,
        dim: int,
        num_heads: int,
        kernel_size: int,
        dilation: int | None = 1,
        bias: bool = True,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        rest = qkv_bias, qk_scale, attn_drop, proj_drop
        super().__init__(dim, num_heads, kernel_size, dilation, False, bias, *rest)
        self.kernel_size, self.dilation = kernel_size, dilation or 1
        self.window_size = self.kernel_size * self.dilation


class NeighborhoodAttention1D(NeighborhoodAttention):
    na_dim = 1


class NeighborhoodAttention2D(NeighborhoodAttention):
    na_dim = 2


class NeighborhoodAttention3D(modules.NeighborhoodAttention):
    """The arguments that end in `_d` are for the depth, and by default as the other two axes'."""

    na_dim = 3
    kernel_size: Any
    dilation: Any

    def __init__(
        self,
        dim: int,
        num_heads: int,
        kernel_size: int,
        kernel_size_d: int | None = None,
        dilation: int | None = 1,
        dilation_d: int | None = None,
        bias: bool = True,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        dilation = dilation or 1
        sizes = kernel_size_d or kernel_size, kernel_size, kernel_size
        steps = dilation_d or dilation, dilation, dilation
        rest = qkv_bias, qk_scale, attn_drop, proj_drop
        super().__init__(dim, num_heads, sizes, steps, False, bias, *rest)
        self.kernel_size_d, self.kernel_size = sizes[:2]
        self.dilation_d, self.dilation = steps[:2]
        self.window_size_d, self.window_size = self._window().extent[:2]

    def _window(self) -> Window:
        sizes = self.kernel_size_d, self.kernel_size, self.kernel_size
        return make_window(3, sizes, 1, (self.dilation_d, self.dilation, self.dilation), False)
