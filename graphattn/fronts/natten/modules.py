"""The modules of NATTEN 0.21, with its parameters' names and shapes."""

from typing import Any

from torch import Tensor, nn

from graphattn.errors import InputError, check_count, check_probability
from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.window import Flags, Sizes, Window, make_window

CHANNELS_LAST = "batch, {}, channels"


class NeighborhoodAttention(nn.Module):
    """Neighbourhood attention between two projections, on `(batch, *grid, embed_dim)`.

    Examples:
        >>> import torch
        >>> from graphattn.natten import NeighborhoodAttention2D
        >>> layer = NeighborhoodAttention2D(32, num_heads=2, kernel_size=3)
        >>> layer(torch.randn(1, 5, 9, 32)).shape
        torch.Size([1, 5, 9, 32])
    """

    na_dim: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: Sizes,
        stride: Sizes | None = 1,
        dilation: Sizes | None = 1,
        is_causal: Flags = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        if check_count("the number of channels", embed_dim) % check_count("num_heads", num_heads):
            raise InputError(
                f"num_heads must divide the number of channels, got {num_heads} and {embed_dim}"
            )
        window = make_window(self.na_dim, kernel_size, stride, dilation, is_causal)
        self.kernel_size, self.stride, self.dilation, self.is_causal = window
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(check_probability("proj_drop", proj_drop))

    def forward(self, x: Tensor) -> Tensor:
        window = self._window()
        window.grid_of("x", x, CHANNELS_LAST)
        if x.shape[-1] != self.embed_dim:
            raise InputError(
                f"x must have its {self.embed_dim} channels last, got shape {tuple(x.shape)}"
            )
        out: Tensor = self.proj_drop(self.proj(self._mixed(window, x).flatten(-2)))
        return out

    def extra_repr(self) -> str:
        shown = ("head_dim", "num_heads", *Window._fields)
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)

    def _window(self) -> Window:
        return make_window(
            self.na_dim, self.kernel_size, self.stride, self.dilation, self.is_causal
        )

    def _mixed(self, window: Window, x: Tensor) -> Tensor:
        q, k, v = self._projected(window, x)
        return attend(window, q, k, v, self.scale)

    def _projected(self, window: Window, x: Tensor) -> tuple[Tensor, ...]:
        window.check_fits(CHANNELS_LAST, x=x)
        qkv: Tensor = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim))
        return qkv.unbind(-3)


class NeighborhoodAttention1D(NeighborhoodAttention):
    na_dim = 1


class NeighborhoodAttention2D(NeighborhoodAttention):
    na_dim = 2


class NeighborhoodAttention3D(NeighborhoodAttention):
    na_dim = 3


class NeighborhoodAttentionGeneric(NeighborhoodAttention):
    def __init__(self, na_dim: int, *args: Any, **named: Any) -> None:
        self.na_dim = na_dim
        super().__init__(*args, **named)
