import pytest
import torch
from cases import skip_unless_available
from natten_api import oracle

import graphattn as ga
from graphattn import natten
from graphattn.natten import NeighborhoodAttention2D, na1d, na2d


@pytest.mark.parametrize("seed", range(30))
def test_outputs_and_gradients_match_brute_force(seed):
    ndim, tensors, options = oracle.case(seed)
    oracle.assert_agrees(getattr(natten, f"na{ndim}d"), tensors, options)


@pytest.mark.parametrize(
    ("arguments", "first_and_last"),
    [
        ((4, 1, 1, False), "03 03 03 14 25 36 47 58 69 69"),
        ((4, 3, 1, False), "03 03 03 25 25 25 58 58 58 69"),
        ((5, 2, 1, False), "04 04 15 15 37 37 59 59 59 59"),
        ((4, 3, 1, True), "00 01 02 23 24 25 56 57 58 69"),
        ((4, 4, 1, True), "00 01 02 03 44 45 46 47 68 69"),
    ],
)
def test_windows_seen_in_natten(arguments, first_and_last):
    q = torch.zeros(1, 10, 1, 16)
    weights = na1d(q, q, torch.eye(16)[None, :10, None], *arguments)[0, :, 0]
    seen = [f"{int(row.nonzero().min())}{int(row.nonzero().max())}" for row in weights]
    assert " ".join(seen) == first_and_last


@pytest.mark.parametrize("extra", [0, 2])
@pytest.mark.parametrize("kernel_size", [(3, 5), (1, 3)])
def test_a_kernel_of_the_whole_grid_or_of_one_row(kernel_size, extra):
    tensors = {name: torch.randn(2, 3, 5, 2, 16) for name in ("query", "key", "value")}
    tensors |= {f"additional_{x}": torch.randn(2, extra, 2, 16) for x in ("keys", "values")}
    window = {"kernel_size": kernel_size, "dilation": (1, 1), "is_causal": (False, False)}
    oracle.assert_agrees(na2d, tensors, window)


def test_the_call_is_fused_and_tuning_has_no_effect():
    skip_unless_available("numba")
    q, k, v = torch.randn(3, 2, 5, 9, 2, 16)
    tuning = {"backend": "flex-fna", "q_tile_shape": (8, 8), "return_lse": False}
    with ga.record_paths() as taken:
        out = na2d(q, k, v, 3, **tuning, attention_kwargs={"kv_tile_size": 64})
    assert [choice.backend for choice in taken] == ["numba"]
    assert out.is_contiguous()
    assert torch.equal(out, na2d(q, k, v, [3, 3]))
    assert na2d(q[:0], k[:0], v[:0], 3).shape == (0, 5, 9, 2, 16)


def test_none_is_the_default_stride_and_dilation():
    q, k, v = torch.randn(3, 1, 5, 9, 2, 16)
    assert torch.equal(na2d(q, k, v, 3, None, None, None), na2d(q, k, v, 3))
    assert NeighborhoodAttention2D(32, 2, 3, None, None).dilation == (1, 1)


def test_a_module_is_the_function_between_projections():
    layer = NeighborhoodAttention2D(32, 2, (3, 4), (1, 2), (2, 1), (True, False), qk_scale=0.1)
    assert list(layer.state_dict()) == ["qkv.weight", "qkv.bias", "proj.weight", "proj.bias"]
    x = torch.randn(2, 7, 9, 32)
    q, k, v = layer.qkv(x).view(2, 7, 9, 3, 2, 16).unbind(3)
    mixed = na2d(q, k, v, (3, 4), (1, 2), (2, 1), (True, False), 0.1)
    torch.testing.assert_close(layer(x), layer.proj(mixed.flatten(3)))


@pytest.mark.slow
def test_a_module_compiles_whole(recent_compiler):
    layer = NeighborhoodAttention2D(32, 2, (3, 4), stride=(1, 2), is_causal=(True, False))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for x in (torch.randn(2, 5, 9, 32), torch.randn(3, 6, 7, 32)):
        torch.testing.assert_close(compiled(x), layer(x))


X = torch.zeros(1, 5, 9, 2, 16)
EXTRA = torch.zeros(1, 3, 2, 16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel_size": 7}, "kernel_size must be at most the input's size.* 7 on axis 0 .* 5×9"),
        ({"dilation": (1, 4)}, "kernel_size × dilation must be at most .* got 3 × 4 on axis 1"),
        ({"dilation": 0}, "dilation must be a whole number of at least 1, got 0"),
        ({"kernel_size": 3.0}, "kernel_size must be a whole number of at least 1, got 3.0"),
        ({"kernel_size": (3, 3, 3)}, r"one for each axis of 2, got \(3, 3, 3\)"),
        ({"stride": 4}, r"stride must be at most kernel_size on each axis, got \(4, 4\)"),
        ({"is_causal": 2}, "is_causal must be True or False on each axis, got 2"),
        ({"query": X[0]}, r"query must .*\(batch, height, width, heads, head_dim\), got \(5, 9,"),
        ({"value": None}, "value must have shape .* got NoneType"),
        ({"key": X.transpose(1, 2)}, "key and query must have one grid, got 9×5 and 5×9"),
        (dict.fromkeys(("query", "key", "value"), X.movedim(3, 1)), r"2×5 .* read as \(batch, h"),
        ({"query": X[..., :1, :]}, "heads of k must divide that of q, got 2 and 1"),
        ({"additional_keys": EXTRA}, "come together, got no additional_values"),
        ({"additional_keys": EXTRA, "additional_values": EXTRA[:, :2]}, "got 3 and 2"),
        ({"additional_keys": EXTRA.transpose(1, 2)}, r"\(1, any, 2, 16\), got \(1, 2, 3, 16\)"),
        ({"return_lse": True}, "return_lse=True is not supported"),
        ({"attention_kwargs": {"is_causal": True}}, "attention_kwargs 'is_causal'"),
        ({"dilations": 2}, "'dilations'"),
        ({"rpb": torch.zeros(2, 5, 5)}, "rpb .* graphattn.natten.legacy"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        na2d(**{"query": X, "key": X, "value": X, "kernel_size": 3} | changes)


def test_a_modules_mistakes_are_named():
    with pytest.raises(ValueError, match=r"num_heads must divide .* got 3 and 32"):
        NeighborhoodAttention2D(32, 3, 3)
    with pytest.raises(ValueError, match=r"32 channels last, got shape \(1, 32, 5, 9\)"):
        NeighborhoodAttention2D(32, 2, 3)(torch.zeros(1, 32, 5, 9))
    with pytest.raises(ValueError, match="got 7 on axis 0 of the 5×9 grid of x"):
        NeighborhoodAttention2D(32, 2, 7)(torch.zeros(1, 5, 9, 32))
