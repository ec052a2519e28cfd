"""The first-use check's cases for the Top-k kernels."""

import operator
from typing import NamedTuple

from graphattn.backends.call import Additive, Call
from graphattn.backends.triton import cases
from graphattn.backends.triton.cases import Draw, Fields, features
from graphattn.forms.ranked import Ranked


class TopKCase(NamedTuple):
    key_dim: int
    value_dim: int
    nodes: int
    symmetrize: str
    self_loops: bool
    binary: bool
    calibrated: bool

    @staticmethod
    def fields_like(call: Call) -> Fields:
        form = call.form
        assert isinstance(form, Ranked)
        dims = operator.index(form.q.shape[-1]), operator.index(call.v.shape[-1])
        options = form.symmetrize, form.self_loops, form.binary, form.calibration is not None
        return [(*dims, _few(form.sensors), *options)]

    def title(self) -> str:
        return f"Top-k + gat ({self.nodes} nodes, head size {self.key_dim})"

    def call(self, draw: Draw) -> Call:
        q, k, v = features(draw, self.nodes, self.key_dim, self.key_dim, self.value_dim)
        terms = Additive(
            draw(cases.BATCH, cases.HEADS, self.nodes), draw(cases.BATCH, cases.HEADS, self.nodes)
        )
        calibration = None
        if self.calibrated:  # some gains are negative, which puts their edges on the floor
            calibration = 1.25 + draw(self.nodes, self.nodes), 0.8 + draw(self.nodes, self.nodes)
        form = Ranked(
            sensors=self.nodes,
            updates=self.nodes,
            q=q,
            k=k,
            amount=0.3,
            symmetrize=self.symmetrize,
            self_loops=self.self_loops,
            binary=self.binary,
            calibration=calibration,
        )
        return Call(form, "softmax_sum", terms, v, cases.HEADS)


PRESET_CASES = (TopKCase(64, 64, 256, "all", self_loops=True, binary=False, calibrated=True),)


def _few(nodes: int) -> int:
    return min(operator.index(nodes), 256)
