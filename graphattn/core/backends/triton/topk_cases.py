"""The first-use check's cases for the Top-k kernels."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.call import Additive, Call, Dot, Dropout, Own, Score
from graphattn.core.backends.triton import cases
from graphattn.core.backends.triton.cases import Draw, Fields, features
from graphattn.core.backends.triton.launch import INTERPRETED
from graphattn.core.forms.ranked import Ranked

NODES = 37 if INTERPRETED else 301
"""On a GPU, enough for every loop of the kernels to go round again."""
_LEADERS = 1
_TITLES = {"dot": "dot", "additive": "gat", "own": "a weighted sum", "degrees": "degrees"}


def score_of(call: Call) -> str:
    return "degrees" if call.primitive == "degrees" else call.score.kind


def dtypes(call: Call) -> tuple[torch.dtype, torch.dtype]:
    """That of the ranking's features and that of the sum's; float32 where they would differ."""
    form, score = call.form, call.score
    assert isinstance(form, Ranked)
    ranking = form.q.dtype if form.q.dtype == form.k.dtype else torch.float32
    summed = [call.v, score.q, score.k] if isinstance(score, Dot) else [call.v]
    return ranking, ranking if all([x.dtype == ranking for x in summed]) else torch.float32  # noqa: C419


class TopKCase(NamedTuple):
    """The graph's options are not compiled in, so a case has all of them at once."""

    score: str
    ranking_dim: int
    key_dim: int
    value_dim: int
    wide_sum: bool
    """Whether the sum's features are float32 though the ranking's are narrower."""

    @staticmethod
    def fields_like(call: Call) -> Fields:
        assert isinstance(call.form, Ranked)
        keys = call.score.q if isinstance(call.score, Dot) else call.v
        dims = [operator.index(x.shape[-1]) for x in (call.form.q, keys, call.v)]
        ranking, summed = dtypes(call)
        return [(score_of(call), *dims, ranking != summed)]

    def title(self) -> str:
        return f"Top-k + {_TITLES[self.score]} (head size {self.ranking_dim})"

    def call(self, draw: Draw) -> Call:
        form, planes = self._form(draw), (cases.BATCH, cases.HEADS, NODES)
        q, k, v = (
            draw(cases.BATCH, NODES, cases.HEADS, dim, features=not self.wide_sum).transpose(1, 2)
            for dim in (self.key_dim, self.key_dim, self.value_dim)
        )
        if self.score in ("own", "degrees"):
            primitive = "weighted_sum" if self.score == "own" else "degrees"
            return Call(form, primitive, Own(), v, cases.HEADS)
        score: Score = Additive(draw(*planes), draw(*planes))
        if self.score == "dot":
            score = Dot(q, k, self.key_dim**-0.5)
        dropout = Dropout(0.25, -(2**30), _keys(planes, v.device), _keys((NODES,), v.device))
        return Call(form, "softmax_sum", score, v, cases.HEADS, dropout=dropout)

    def _form(self, draw: Draw) -> Ranked:
        q, k = features(draw, NODES, self.ranking_dim, self.ranking_dim)
        cells = NODES - _LEADERS
        mask = (torch.arange(cases.BATCH * NODES, device=q.device) % 7 != 3).view(cases.BATCH, -1)
        return Ranked(
            sensors=NODES,
            updates=NODES,
            global_tokens=_LEADERS,
            sensor_mask=mask,
            update_mask=mask,
            q=q,
            k=k,
            amount=0.3,
            symmetrize="upper",  # the same code as "all", without its near-ties
            self_loops=True,
            binary=False,
            # Some gains are negative, which puts their edges on the floor.
            calibration=(1.25 + draw(cells, cells), 0.8 + draw(cells, cells)),
        )


PRESET_CASES = (TopKCase("additive", 64, 64, 64, wide_sum=False),)


def _keys(shape: tuple[int, ...], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(len(shape))
    keys = torch.randint(-(2**31), 2**31 - 1, shape, generator=generator, dtype=torch.int32)
    return keys.to(device) | 1
