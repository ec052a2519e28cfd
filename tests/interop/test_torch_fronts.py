"""`graphattn.flex` and `ga.scaled_dot_product_attention`, against torch's own functions."""

import importlib
import inspect
import math
import random

import pytest
import torch
import torch.nn.functional as F

import graphattn as ga

pytest.importorskip("torch", minversion="2.6")
flex, torchs = map(importlib.import_module, ("graphattn.flex", "torch.nn.attention.flex_attention"))

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")

BATCH, HEADS, QUERIES, KEYS = 2, 4, 200, 330
document = torch.stack([torch.arange(KEYS) // 90, torch.arange(KEYS) // 140])
slopes = torch.tensor([0.5, 0.1, 0.02, 0.0])


def causal(b, h, i, j):
    return j <= i


MASKS = {
    "none": None,
    "causal": causal,
    "documents": torchs.and_masks(causal, lambda b, h, i, j: document[b][i] == document[b][j]),
    "prefix": torchs.or_masks(lambda b, h, i, j: j < 150, lambda b, h, i, j: (i - j).abs() < 9 * h),
    "empty rows": lambda b, h, i, j: (i % 50 > 3) & ((i + j) % 3 == 0),
    "all": torchs.noop_mask,
}


def alibi(s, b, h, i, j):
    return torch.tanh(s) - slopes[h] * (i - j).abs()


def features(kv_heads=HEADS, dtype=torch.float32):
    sizes = (HEADS, QUERIES, 16), (kv_heads, KEYS, 16), (kv_heads, KEYS, 32)
    return [torch.randn(BATCH, *size, dtype=dtype, requires_grad=True) for size in sizes]


def with_gradients(outs, leaves):
    outs = outs if isinstance(outs, tuple) else (outs,)
    torch.manual_seed(1)
    loss = sum((out.nan_to_num(neginf=0) * torch.randn(out.shape)).sum() for out in outs)
    return [*outs, *torch.autograd.grad(loss, leaves)]


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_arguments_are_torchs(name):
    ours, theirs = (
        list(inspect.signature(getattr(own, name)).parameters) for own in (flex, torchs)
    )
    assert all(a in (b, "options") for a, b in zip(ours, theirs, strict=False))


@pytest.mark.parametrize("name", [name for name in MASKS if name != "none"])
@pytest.mark.parametrize("size", [128, (32, 64)])
def test_a_block_mask_is_the_one_that_torch_makes(name, size):
    given = MASKS[name], BATCH, HEADS, QUERIES, KEYS, "cpu", size
    ours, theirs = flex.create_block_mask(*given), torchs.create_block_mask(*given)
    assert ours.shape == theirs.shape
    for field in (
        "kv_num_blocks",
        "kv_indices",
        "full_kv_num_blocks",
        "full_kv_indices",
        "q_indices",
    ):
        assert torch.equal(getattr(ours, field), getattr(theirs, field))


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("maker", [flex, torchs])
def test_flex_attention_agrees_with_torch_and_trains(name, maker):
    mask_mod, qkv = MASKS[name], features(kv_heads=2)
    blocks = mask_mod and maker.create_block_mask(mask_mod, BATCH, HEADS, QUERIES, KEYS, "cpu")
    options = {"block_mask": blocks, "scale": 0.3, "enable_gqa": True, "return_lse": True}
    with ga.record_paths() as taken:
        ours = flex.flex_attention(*qkv, alibi, **options)
    assert taken[0].backend == "numba"
    theirs = torchs.flex_attention(*(x.detach() for x in qkv), alibi, **options)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert ours[0].stride() == theirs[0].stride()

    q, k, v = qkv[0], *(x.repeat_interleave(2, dim=1) for x in qkv[1:])
    indices = torch.meshgrid(
        [torch.arange(n) for n in (BATCH, HEADS, QUERIES, KEYS)], indexing="ij"
    )
    kept = torchs.create_mask(mask_mod or torchs.noop_mask, BATCH, HEADS, QUERIES, KEYS, "cpu")
    scores, some = alibi(q @ k.mT * 0.3, *indices), kept.any(3)
    scores = scores.masked_fill(~kept & some[..., None], -math.inf)
    plain = (
        scores.softmax(3) @ v * some[..., None],
        torch.where(some, scores.logsumexp(3), -math.inf),
    )
    gradients = (with_gradients(outs, qkv) for outs in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_flex_attention_keeps_torchs_dtypes(dtype):
    qkv = [x.detach() for x in features(dtype=dtype)]
    blocks = flex.create_block_mask(causal, None, None, QUERIES, KEYS, "cpu")
    ours, theirs = (
        own.flex_attention(*qkv, alibi, blocks, return_lse=True) for own in (flex, torchs)
    )
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.05)


def test_a_block_mask_follows_what_its_function_reads_within_its_blocks():
    reach, (q, k, v) = torch.tensor(20), features()
    blocks = flex.create_block_mask(
        lambda b, h, i, j: (i - j).abs() <= reach, 1, 1, QUERIES, KEYS, "cpu"
    )
    distance = (torch.arange(QUERIES)[:, None] - torch.arange(KEYS)).abs()
    for value in (20, 7, 7, 3):
        reach.numpy()[...] = value
        expected = F.scaled_dot_product_attention(q, k, v, distance <= value)
        torch.testing.assert_close(flex.flex_attention(q, k, v, block_mask=blocks), expected)


def test_blocks_that_are_not_listed_are_left_out():
    q, k, v = features()
    counts, columns = torch.tensor([[[1, 2]]]), torch.tensor([[[[2, 0, 0], [1, 0, 0]]]])
    blocks = torchs.BlockMask.from_kv_blocks(
        counts.int(), columns.int(), seq_lengths=(QUERIES, KEYS)
    )
    kept = (torch.arange(QUERIES)[:, None] < 128) == (torch.arange(KEYS) >= 256)
    expected = F.scaled_dot_product_attention(q, k, v, kept)
    torch.testing.assert_close(flex.flex_attention(q, k, v, block_mask=blocks), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_fronts_compile_as_one_graph(backend):
    qkv = features()
    blocks = flex.create_block_mask(MASKS["documents"], BATCH, None, QUERIES, KEYS, "cpu")
    additive = torch.full((QUERIES, KEYS), -math.inf).triu(1)

    def both(q, k, v):
        out, lse = flex.flex_attention(q, k, v, alibi, blocks, return_lse=True)
        return out, lse, ga.scaled_dot_product_attention(q, k, v, additive)

    compiled = torch.compile(both, fullgraph=True, backend=backend)
    outcomes = (with_gradients(function(*qkv), qkv) for function in (compiled, both))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_sdpa_agrees_with_torch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lead = rng.choice([(), (HEADS,), (BATCH, HEADS), (BATCH, HEADS), (3, BATCH, HEADS)])
    grouped = bool(lead) and rng.random() < 0.3
    kv_lead = (*lead[:-1], 2) if grouped else lead
    q = torch.randn(*lead, QUERIES, 8, requires_grad=True)
    k, v = (torch.randn(*kv_lead, KEYS, dim, requires_grad=True) for dim in (8, 20))
    shape = [rng.choice([1, size]) for size in lead][rng.randint(0, len(lead)) :]
    stop = torch.randint(1, 120, (*shape, rng.choice([1, QUERIES, QUERIES]), 1))
    mask, leaves = torch.arange(KEYS) < stop, [q, k, v]
    if low := rng.choice([None, -math.inf, -1e4, torch.finfo(torch.float32).min]):
        mask = (torch.randn(mask.shape) * rng.choice([0, 1])).masked_fill(~mask, low)
        leaves += [mask.requires_grad_()] if rng.random() < 0.3 else []
    options = {"scale": rng.choice([None, 0.9]), "enable_gqa": grouped}
    with ga.record_paths() as taken:
        ours = ga.scaled_dot_product_attention(q, k, v, mask, **options)
    assert taken or mask.shape[-2] == 1
    theirs = F.scaled_dot_product_attention(q, k, v, mask, **options)
    outcomes = (with_gradients(out, leaves) for out in (ours, theirs))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def test_a_low_number_removes_a_pair_only_if_no_score_makes_up_for_it():
    q, k, v = (x.detach() for x in features())
    mask = torch.full((QUERIES, KEYS), -300.0).triu(1)
    mask[7] = torch.finfo(torch.float32).min  # as transformers writes a row of padding
    for factor in (1, 200):
        ours, theirs = (own.scaled_dot_product_attention(q * factor, k, v, mask) for own in (ga, F))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"attn_mask": torch.ones(QUERIES, KEYS, dtype=torch.bool)}]
)
def test_with_nothing_to_skip_it_is_sdpa(options):
    qkv = features()
    with ga.record_paths() as taken:
        ours = ga.scaled_dot_product_attention(*qkv, **options)
    assert not taken
    assert torch.equal(ours, F.scaled_dot_product_attention(*qkv, **options))
