"""The functions of NATTEN 0.14 to 0.17.

The fused one takes `(batch, *grid, heads, head_dim)`, and the split ones
`(batch, heads, *grid, head_dim)`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.legacy import split
from graphattn.fronts.natten.window import Flags, Sizes, make_window


@dataclass(frozen=True)
class Functions:
    """The functions for a grid of `ndim` axes. Later versions only added arguments at the end."""

    ndim: int

    def na(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: Sizes,
        dilation: Sizes | None = 1,
        is_causal: Flags = False,
        rpb: Tensor | None = None,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        xformers_kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        """`graphattn.natten.na2d` with no `stride`, and with `rpb` as in `na2d_qk`.

        `xformers_kwargs` has no effect.
        """
        window = make_window(self.ndim, kernel_size, 1, dilation, is_causal)
        return attend(window, query, key, value, scale, additional_keys, additional_values, rpb)

    def qk(
        self,
        query: Tensor,
        key: Tensor,
        kernel_size: Sizes,
        dilation: Sizes | None = 1,
        additional_keys: Tensor | None = None,
        is_causal: Flags = False,
        rpb: Tensor | None = None,
    ) -> Tensor:
        """Each cell's `q·k` with its neighbours, unscaled, as `(batch, heads, *grid, cells)`.

        Neighbours come in row-major order of the window, then any additional keys. Where a causal
        window is cut short, the rest of its places hold −∞.

        Args:
            query: `(batch, heads, *grid, head_dim)`.
            key: As `query`.
            kernel_size: As in `graphattn.natten.na2d`, and so are `dilation` and `is_causal`.
            additional_keys: `(batch, heads, tokens, head_dim)`.
            rpb: `(heads, then 2·kernel_size − 1 for each axis)`: a bias for each offset of the key
                from the query, in steps of the dilation, with no offset in the middle.

        Examples:
            >>> import torch
            >>> from graphattn.natten.legacy import na2d_av, na2d_qk
            >>> q, k, v = torch.randn(3, 1, 2, 5, 9, 16)
            >>> scores = na2d_qk(q, k, 3, rpb=torch.zeros(2, 5, 5))
            >>> scores.shape, na2d_av(scores.softmax(-1), v, 3).shape
            (torch.Size([1, 2, 5, 9, 9]), torch.Size([1, 2, 5, 9, 16]))
        """
        window = make_window(self.ndim, kernel_size, 1, dilation, is_causal)
        return split.scores(window, query, key, additional_keys, rpb)

    def av(
        self,
        attn: Tensor,
        value: Tensor,
        kernel_size: Sizes,
        dilation: Sizes | None = 1,
        additional_values: Tensor | None = None,
        is_causal: Flags = False,
    ) -> Tensor:
        """The sum of each cell's neighbours in `value`, weighted by `attn` in `na2d_qk`'s order."""
        window = make_window(self.ndim, kernel_size, 1, dilation, is_causal)
        return split.mix(window, attn, value, additional_values)

    def qkrpb(
        self, query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Sizes, dilation: Sizes
    ) -> Tensor:
        """`na2d_qk` as 0.14 spells it."""
        return self.qk(query, key, kernel_size, dilation, rpb=rpb)

    def qk_with_bias(
        self,
        query: Tensor,
        key: Tensor,
        bias: Tensor | None,
        kernel_size: Sizes,
        dilation: Sizes,
        additional_keys: Tensor | None = None,
    ) -> Tensor:
        """`na2d_qk` as 0.15 spells it."""
        return self.qk(query, key, kernel_size, dilation, additional_keys, rpb=bias)


AXES = {ndim: Functions(ndim) for ndim in (1, 2, 3)}


def natten3dqk(
    query: Tensor,
    key: Tensor,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
    additional_keys: Tensor | None = None,
) -> Tensor:
    """Before 0.17, a volume's window has one size for its depth and one for the other two axes."""
    sizes = kernel_size_d, kernel_size, dilation_d, dilation
    return na3d_qk_with_bias(query, key, None, *sizes, additional_keys)


def natten3dqkrpb(
    query: Tensor,
    key: Tensor,
    rpb: Tensor | None,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
) -> Tensor:
    return na3d_qk_with_bias(query, key, rpb, kernel_size_d, kernel_size, dilation_d, dilation)


def na3d_qk_with_bias(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
    additional_keys: Tensor | None = None,
) -> Tensor:
    sizes, steps = (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation)
    return AXES[3].qk(query, key, sizes, steps, additional_keys, rpb=bias)


def natten3dav(
    attn: Tensor,
    value: Tensor,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
    additional_values: Tensor | None = None,
) -> Tensor:
    sizes, steps = (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation)
    return AXES[3].av(attn, value, sizes, steps, additional_values)
