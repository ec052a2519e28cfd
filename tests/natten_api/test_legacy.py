import pytest
import torch
import torch.nn.functional as F
from natten_api import oracle

from graphattn.natten import legacy
from graphattn.natten.legacy import NeighborhoodAttention2D

WINDOW = {"kernel_size": (3, 3), "dilation": (2, 2), "is_causal": (False, False)}


def heads_first(x):
    return None if x is None else x.movedim(-2, 1)


@pytest.mark.parametrize("seed", range(12))
def test_the_fused_calls_match_brute_force(seed):
    ndim, tensors, options = oracle.case(seed, legacy=True)
    oracle.assert_agrees(getattr(legacy, f"na{ndim}d"), tensors, options)


@pytest.mark.parametrize("seed", range(30, 48))
def test_the_split_calls_match_brute_force_in_nattens_order(seed):
    ndim, tensors, options = oracle.case(seed, legacy=True)
    qk, av = (getattr(legacy, f"na{ndim}d_{half}") for half in ("qk", "av"))

    def pair(query, key, value, scale, rpb=None, additional_keys=None, additional_values=None, **w):
        q, k, v = map(heads_first, (query * (scale or 0.25), key, value))
        scores = qk(q, k, rpb=rpb, additional_keys=heads_first(additional_keys), **w)
        torch.testing.assert_close(scores, oracle.attend(**tensors, **options)[1])
        out = av(scores.softmax(-1), v, additional_values=heads_first(additional_values), **w)
        assert scores.is_contiguous()
        assert out.is_contiguous()
        return out.movedim(1, -2)

    oracle.assert_agrees(pair, tensors, options)


def test_rpb_is_indexed_by_the_offset_in_steps_of_the_dilation():
    q = torch.zeros(1, 1, 7, 16)
    scores = legacy.natten1dqkrpb(q, q, torch.arange(5.0)[None], 3, 2)
    assert scores[0, 0, :, 0].tolist() == [2, 2, 1, 1, 1, 0, 0]
    assert scores[0, 0, 0].tolist() == [2, 3, 4]


def test_axes_are_not_read_from_strides():
    """The width equals the heads, and memory is in the order that transformers' DiNAT leaves."""
    (q, k, v), rpb = torch.randn(3, 1, 7, 6, 6, 16).transpose(2, 3), torch.randn(6, 5, 5)
    scores = legacy.natten2dqkrpb(q, k, rpb, 3, 2)
    packed = [x.contiguous() for x in (q, k, v)]
    assert torch.equal(scores, legacy.natten2dqkrpb(*packed[:2], rpb, 3, 2))
    assert torch.equal(*(legacy.natten2dav(scores, x, 3, 2) for x in (v, packed[2])))


def test_the_fifth_argument_is_the_dilation():
    q, k, v = torch.randn(3, 1, 6, 7, 2, 16)
    torch.testing.assert_close(legacy.na2d(q, k, v, 3, 2), oracle.attend(q, k, v, **WINDOW)[0])


@pytest.mark.slow
def test_the_split_calls_compile_whole_and_keep_half_precision(recent_compiler):
    def pair(q, k, v, rpb):
        scores = legacy.natten2dqkrpb(q, k, rpb, 3, 2)
        return legacy.natten2dav(scores.softmax(-1), v, 3, 2)

    tensors, rpb = torch.randn(3, 1, 2, 6, 7, 16), torch.randn(2, 5, 5)
    compiled = torch.compile(pair, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors, rpb), pair(*tensors, rpb))
    assert pair(*tensors.bfloat16(), rpb).dtype == torch.bfloat16


@pytest.mark.parametrize("flag", ["bias", "rel_pos_bias"])
def test_a_module_adds_its_rpb(flag):
    layer = NeighborhoodAttention2D(dim=32, num_heads=2, kernel_size=3, dilation=2, **{flag: True})
    assert layer.state_dict()["rpb"].shape == (2, 5, 5)
    torch.nn.init.normal_(layer.rpb)
    x = torch.randn(2, 6, 7, 32)
    mixed = oracle.attend(*layer.qkv(x).view(2, 6, 7, 3, 2, 16).unbind(3), rpb=layer.rpb, **WINDOW)
    torch.testing.assert_close(layer(x), layer.proj(mixed[0].flatten(3)))


def test_a_module_pads_a_small_input():
    layer, x = NeighborhoodAttention2D(32, 2, 3, 2, bias=True), torch.randn(1, 4, 9, 32)
    torch.testing.assert_close(layer(x), layer(F.pad(x, (0, 0, 0, 0, 0, 2)))[:, :4])


def test_attention_is_dropped_in_training_only():
    layer, x = NeighborhoodAttention2D(32, 2, 3, attn_drop=0.5), torch.randn(1, 4, 9, 32)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_loading_adds_no_rpb():
    layer = NeighborhoodAttention2D(32, 2, 3)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*rpb"):
        layer.load_state_dict(NeighborhoodAttention2D(32, 2, 3, bias=True).state_dict())
    assert layer.rpb is None


X = torch.zeros(1, 2, 5, 9, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: legacy.na2d_qk(X, X, 7), r"got 7 on axis 0 .* \(batch, heads, height, width,"),
        (lambda: legacy.na2d_qk(X, X, 3, 2), "kernel_size × dilation .* got 3 × 2 on axis 0"),
        (lambda: legacy.na2d_qk(X, X, 3, rpb=torch.zeros(2, 3, 3)), r"\(2, 5, 5\), got \(2, 3, 3"),
        (lambda: legacy.na1d_qk(X, X, 3), r"\(batch, heads, length, head_dim\), got \(1, 2, 5"),
        (lambda: legacy.na2d_av(X, X, 3), r"\(1, 2, 5, 9, 9\), got \(1, 2, 5, 9, 16\)"),
        (lambda: legacy.natten2dav(None, X, 3, 1), "attn must have shape .* got NoneType"),
        (lambda: NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True, bias=False), "got both"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
