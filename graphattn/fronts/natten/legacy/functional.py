"""The functions of NATTEN 0.14 to 0.17.

The fused ones take `(batch, *grid, heads, head_dim)`, and the split ones
`(batch, heads, *grid, head_dim)`.
"""

from collections.abc import Mapping

from torch import Tensor

from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.legacy import dinat, split
from graphattn.fronts.natten.window import Flags, Sizes, make_window


def na1d_qk(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """`na2d_qk` on one axis."""
    window = make_window(1, kernel_size, 1, dilation, is_causal)
    return split.scores(window, query, key, additional_keys, rpb)


def na2d_qk(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """Each cell's `q·k` with its neighbours, unscaled, as `(batch, heads, height, width, cells)`.

    Neighbours come in row-major order of the window, then any additional keys. Where a causal
    window is cut short, the rest of its places hold −∞.

    Args:
        query: `(batch, heads, height, width, head_dim)`.
        key: As `query`.
        kernel_size: As in `graphattn.natten.na2d`, and so are `dilation` and `is_causal`.
        additional_keys: `(batch, heads, tokens, head_dim)`.
        rpb: `(heads, 2·kernel height − 1, 2·kernel width − 1)`: a bias for each offset of the key
            from the query, in steps of the dilation, with no offset in the middle.

    Examples:
        >>> import torch
        >>> from graphattn.natten.legacy import na2d_av, na2d_qk
        >>> q, k, v = torch.randn(3, 1, 2, 5, 9, 16)
        >>> scores = na2d_qk(q, k, 3, rpb=torch.zeros(2, 5, 5))
        >>> scores.shape, na2d_av(scores.softmax(-1), v, 3).shape
        (torch.Size([1, 2, 5, 9, 9]), torch.Size([1, 2, 5, 9, 16]))
    """
    window = make_window(2, kernel_size, 1, dilation, is_causal)
    return split.scores(window, query, key, additional_keys, rpb)


def na3d_qk(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """`na2d_qk` on three axes."""
    window = make_window(3, kernel_size, 1, dilation, is_causal)
    return split.scores(window, query, key, additional_keys, rpb)


def na1d_av(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags = False,
) -> Tensor:
    """`na2d_av` on one axis."""
    window = make_window(1, kernel_size, 1, dilation, is_causal)
    return split.mix(window, attn, value, additional_values)


def na2d_av(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags = False,
) -> Tensor:
    """The sum of each cell's neighbours in `value`, weighted by `attn` in `na2d_qk`'s order."""
    window = make_window(2, kernel_size, 1, dilation, is_causal)
    return split.mix(window, attn, value, additional_values)


def na3d_av(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags = False,
) -> Tensor:
    """`na2d_av` on three axes."""
    window = make_window(3, kernel_size, 1, dilation, is_causal)
    return split.mix(window, attn, value, additional_values)


def na1d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    xformers_kwargs: Mapping[str, object] | None = None,
) -> Tensor:
    """`na2d` on one axis."""
    window = make_window(1, kernel_size, 1, dilation, is_causal)
    return attend(window, query, key, value, scale, additional_keys, additional_values, rpb)


def na2d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    xformers_kwargs: Mapping[str, object] | None = None,
) -> Tensor:
    """`graphattn.natten.na2d` with the older arguments: no `stride`, and `rpb` as in `na2d_qk`.

    `xformers_kwargs` has no effect.
    """
    window = make_window(2, kernel_size, 1, dilation, is_causal)
    return attend(window, query, key, value, scale, additional_keys, additional_values, rpb)


def na3d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    xformers_kwargs: Mapping[str, object] | None = None,
) -> Tensor:
    """`na2d` on three axes."""
    window = make_window(3, kernel_size, 1, dilation, is_causal)
    return attend(window, query, key, value, scale, additional_keys, additional_values, rpb)


def natten1dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Sizes, dilation: Sizes
) -> Tensor:
    """The older name of `na1d_qk`."""
    return na1d_qk(query, key, kernel_size, dilation, rpb=rpb)


def natten1dqk(query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """The older name of `na1d_qk` without `rpb`."""
    return na1d_qk(query, key, kernel_size, dilation)


def natten1dav(attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """The older name of `na1d_av`."""
    return na1d_av(attn, value, kernel_size, dilation)


def natten2dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Sizes, dilation: Sizes
) -> Tensor:
    """The older name of `na2d_qk`. It also takes the layout of transformers' DiNAT."""
    if dinat.is_transposed(key, rpb, heads_axis=0):
        query, key = query.transpose(1, 3), key.transpose(1, 3)
    return na2d_qk(query, key, kernel_size, dilation, rpb=rpb)


def natten2dqk(query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """The older name of `na2d_qk` without `rpb`."""
    return na2d_qk(query, key, kernel_size, dilation)


def natten2dav(attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """The older name of `na2d_av`. It also takes the layout of transformers' DiNAT."""
    if dinat.is_transposed(value, attn, heads_axis=1):
        value = value.transpose(1, 3)
    return na2d_av(attn, value, kernel_size, dilation)
