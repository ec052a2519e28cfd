"""The first-use check's cases for the tile kernels."""

import operator
from typing import NamedTuple

import torch

from graphattn.backends.call import Call, Dot
from graphattn.backends.triton import cases
from graphattn.backends.triton.cases import Draw, Fields, features
from graphattn.forms.tiles import Tiles, lay_out
from graphattn.patterns import Pattern

_MOST_GLOBAL_TOKENS = 3


class TileCase(NamedTuple):
    key_dim: int
    value_dim: int
    updates: int
    sensors: int
    global_tokens: int
    biased: bool
    masked: bool

    @staticmethod
    def fields_like(call: Call) -> Fields:
        form, score = call.form, call.score
        assert isinstance(form, Tiles)
        assert isinstance(score, Dot)
        dims = operator.index(score.q.shape[-1]), operator.index(call.v.shape[-1])
        leaders = min(operator.index(form.global_tokens), _MOST_GLOBAL_TOKENS)
        return [
            (*dims, _few(rows), _few(columns), leaders, bool(score.tables), form.masked)
            for _, rows, columns in form.kernel_shapes()
        ]

    def title(self) -> str:
        return f"pattern + dot ({self.updates}×{self.sensors} cells, head size {self.key_dim})"

    def call(self, draw: Draw) -> Call:
        sensors = max(self.sensors, self.updates)
        pattern = Pattern.from_ascii("U" * self.updates + "s" * (sensors - self.updates), ndim=1)
        form = lay_out(pattern._json, [self.updates + sensors + 3], None, self.global_tokens)
        q, k, v = features(draw, form.sensors, self.key_dim, self.key_dim, self.value_dim)
        biases = None
        if self.biased:
            biases = form.group_biases(draw(cases.HEADS, self.updates, sensors), cases.HEADS)
        if self.masked:
            place = torch.arange(cases.BATCH * form.sensors, device=v.device)
            mask = (place % 7 != 3).view(cases.BATCH, -1)
            form = form.with_masks(mask, mask)
        return Call(form, "softmax_sum", Dot(q, k, self.key_dim**-0.5, biases), v, cases.HEADS)


PRESET_CASES = (TileCase(32, 32, 12, 24, global_tokens=0, biased=True, masked=False),)


def _few(nodes: int) -> int:
    return min(operator.index(nodes), 256)
