"""Masks and scores of one's own, against torch's SDPA and FlexAttention."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torchs

from graphattn import flex
from graphattn.bench.contest import OURS, Contest, Contestant, Setup, Table, describe
from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.primitives import attention
from graphattn.errors import InputError
from graphattn.fronts.sdpa import scaled_dot_product_attention

REACH, RADIUS, CAP = 64, 5, 30.0
DOCUMENTS = (300, 900, 120, 700, 500, 1000, 76, 500)
"""Their lengths among 4,096 tokens, and otherwise their shares."""
MASKS = ("window", "documents", "disc")
SCORES = ("soft cap", "ALiBi", "learned table")


def table(target: str, setup: Setup) -> Table:
    setup.takes(target, "batch", "tokens", "heads", "head_dim")
    if len(setup.tokens) > 1:
        raise InputError(f"{target} takes one --tokens, got {len(setup.tokens)}")
    work = _Work(setup, setup.tokens[0] if setup.tokens else 4096)
    rows: dict[str, Callable[[], Contest]] = {}
    for what, contest, names in (
        ("against SDPA", work.against_sdpa, (*MASKS, "causal", "full")),
        ("against FlexAttention", work.against_flex, MASKS),
        ("as SDPA's mask", work.as_sdpa_mask, MASKS),
        ("against no score", work.with_score, SCORES),
        ("from_mask", work.from_mask, MASKS),
    ):
        rows |= {f"{name}, {what}": functools.partial(contest, name) for name in names}
    return rows | {"window, from_ranges": work.from_ranges, "16 tokens": _Work(setup, 16).small}


class _Work:
    def __init__(self, setup: Setup, tokens: int) -> None:
        self.setup, self.tokens = setup, tokens
        self.sizes = setup.batch or 1, setup.heads or 8, tokens, setup.head_dim or 64
        self.token = torch.arange(tokens, device=setup.device)
        ends = [end * tokens // sum(DOCUMENTS) for end in itertools.accumulate(DOCUMENTS)]
        self.lengths = [stop - first for first, stop in itertools.pairwise([0, *ends])]

    def mask_mod(self, name: str) -> Callable[..., Tensor]:
        side = math.isqrt(self.tokens)
        document = torch.repeat_interleave(torch.tensor(self.lengths, device=self.setup.device))

        def disc(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i // side - j // side) ** 2 + (i % side - j % side) ** 2 <= RADIUS**2

        masks: dict[str, Callable[..., Tensor]] = {
            "window": lambda b, h, i, j: (i - j).abs() <= REACH,
            "documents": lambda b, h, i, j: (document[i] == document[j]) & (j <= i),
            "disc": disc,
            "causal": lambda b, h, i, j: j <= i,
            "full": lambda b, h, i, j: (i >= 0) & (j >= 0),
        }
        return masks[name]

    def matrix(self, name: str) -> Tensor:
        return self.mask_mod(name)(None, None, self.token[:, None], self.token)

    def features(self) -> list[Tensor]:
        return [self.setup.random(*self.sizes) for _ in range(3)]

    def ours(self, name: str, qkv: list[Tensor], **options: Any) -> Callable[[], Tensor]:
        graph = Graph.from_mask(self.mask_mod(name), self.tokens)
        return lambda: attention(qkv[0], qkv[1], qkv[2], graph, None, self.setup.backend, **options)

    def contest(self, what: str, *contestants: Contestant) -> Contest:
        batch, heads, tokens, head_dim = self.sizes
        title = describe(what, (tokens,), batch, heads, head_dim)
        return Contest(title, contestants, rounds=3, memory=False)

    def against_sdpa(self, name: str) -> Contest:
        qkv = q, k, v = self.features()
        sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=name != "full")
        if name == "documents":
            peer = Contestant("SDPA on each in turn", lambda: self._in_turn(sdpa, qkv), qkv)
        elif name in MASKS:
            matrix = self.matrix(name)
            peer = Contestant("masked SDPA", lambda: sdpa(q, k, v, matrix, is_causal=False), qkv)
        else:
            peer = Contestant("SDPA", lambda: sdpa(q, k, v), qkv)
        return self.contest(name, Contestant(OURS, self.ours(name, qkv), qkv), peer)

    def _in_turn(self, sdpa: Callable[..., Tensor], qkv: list[Tensor]) -> Tensor:
        documents = zip(*(x.split(self.lengths, dim=2) for x in qkv), strict=True)
        return torch.cat([sdpa(*document) for document in documents], dim=2)

    def against_flex(self, name: str) -> Contest:
        qkv = [x.detach() for x in self.features()]
        torch.compiler.reset()  # or the second mask would get code for dynamic shapes
        compiled: Any = torch.compile(torchs.flex_attention, dynamic=False)
        sizes = None, None, self.tokens, self.tokens, self.setup.device
        blocks = torchs.create_block_mask(self.mask_mod(name), *sizes)
        return self.contest(
            name,
            Contestant(OURS, lambda: flex.flex_attention(qkv[0], qkv[1], qkv[2], None, blocks)),
            Contestant(
                "compiled FlexAttention", lambda: compiled(*qkv, None, blocks), compiled=True
            ),
        )

    def as_sdpa_mask(self, name: str) -> Contest:
        qkv, matrix = self.features(), self.matrix(name)
        ours, torchs_own = (
            functools.partial(function, qkv[0], qkv[1], qkv[2], matrix)
            for function in (scaled_dot_product_attention, F.scaled_dot_product_attention)
        )
        peer = Contestant("masked SDPA", torchs_own, qkv)
        return self.contest(f"{name}, read on each call", Contestant(OURS, ours, qkv), peer)

    def with_score(self, name: str) -> Contest:
        qkv, heads = self.features(), self.sizes[1]
        slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=self.setup.device) / heads)
        offsets = self.setup.random(heads, 2 * REACH + 1)
        score_mod = {
            "soft cap": lambda s, b, h, i, j: CAP * torch.tanh(s / CAP),
            "ALiBi": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            "learned table": lambda s, b, h, i, j: s + offsets[h, i - j + REACH],
        }[name]
        leaves = [*qkv, offsets] if name == "learned table" else qkv
        return self.contest(
            f"window with {name}",
            Contestant(OURS, self.ours("window", qkv, score_mod=score_mod), leaves),
            Contestant("without a score", self.ours("window", qkv), qkv, same_result=False),
        )

    def from_mask(self, name: str) -> Contest:
        mask_mod = self.mask_mod(name)
        return self._making(name, lambda: Graph.from_mask(mask_mod, self.tokens))

    def from_ranges(self) -> Contest:
        first, stop = self.token - REACH, self.token + REACH + 1
        return self._making("window", lambda: Graph.from_ranges(first, stop))

    def _making(self, name: str, ours: Callable[[], Graph]) -> Contest:
        sizes = None, None, self.tokens, self.tokens, self.setup.device
        peer = functools.partial(torchs.create_block_mask, self.mask_mod(name), *sizes)
        return self.contest(
            f"making the {name}",
            Contestant(OURS, ours, same_result=False),
            Contestant("create_block_mask", peer, same_result=False),
        )

    def small(self) -> Contest:
        qkv = q, k, v = self.features()
        graph = Graph.from_pattern("causal(4)", self.tokens)
        matrix = graph.to_dense().to(q.device) > 0
        return self.contest(
            "causal(4)",
            Contestant(OURS, lambda: attention(q, k, v, graph, None, self.setup.backend), qkv),
            Contestant("SDPA", lambda: F.scaled_dot_product_attention(q, k, v, matrix), qkv),
        )
