"""PAT (Sheng, arXiv 2211.16961): Swin's backbone with pattern attention in its early stages."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.core.layers.attention import GraphAttention
from graphattn.core.layers.linear import quickly
from graphattn.patterns import octagon
from graphattn.vision.models.base import Block, Classifier, attention_layer
from graphattn.vision.models.settings import PATSettings
from graphattn.vision.models.tokenizer import Tokenizer

MAX_PAIR_BIAS_SIDE = 224
"""Beyond this image side the default is a relative bias, as a pair table grows with side⁴."""


def _patches(x: Tensor, side: int) -> Tensor:
    """Each `side×side` patch of `(batch, height, width, dim)` as a token; odd sizes are padded."""
    below, right = -x.shape[1] % side, -x.shape[2] % side
    if below or right:
        x = F.pad(x, (0, 0, 0, right, 0, below))
    return rearrange(x, "b (h r) (w c) d -> b h w (r c d)", r=side, c=side)


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, dim: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.linear, self.norm = nn.Linear(side * side * channels, dim), nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.norm(quickly(self.linear, _patches(x, self.side)))
        return tokens


class PatchMerging(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4 * dim), nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return quickly(self.linear, self.norm(_patches(x, 2)))


class Stage(nn.Module):
    def __init__(self, entry: nn.Module, blocks: list[Block]) -> None:
        super().__init__()
        self.entry, self.blocks = entry, nn.ModuleList(blocks)


class PAT(Classifier):
    settings: PATSettings

    def __init__(self, name: str, settings: PATSettings, backend: str) -> None:
        super().__init__(name, _resolved(settings), backend)
        s = self.settings
        drop_paths = self._drop_paths(sum(s.depths))
        stages = []
        for stage, depth in enumerate(s.depths):
            dim, first = s.width * 2**stage, sum(s.depths[:stage])
            entry = PatchMerging(dim // 2) if stage else _stem(s)
            blocks = [
                Block(self._attention(stage, layer), s.mlp_ratio, drop_paths[layer])
                for layer in range(first, first + depth)
            ]
            stages.append(Stage(entry, blocks))
        self.stages = nn.ModuleList(stages)
        self.num_features = s.width * 2 ** (len(stages) - 1)
        self.norm = nn.LayerNorm(self.num_features)
        self._finish(self.num_features)

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        """The output of each stage in turn, `(batch, height, width, dim)`."""
        self._check_images(images, self._first_norm().weight)
        x = rearrange(images, "b c h w -> b h w c")
        for stage in self.stages:
            assert isinstance(stage, Stage)
            x = self._run_blocks(stage.blocks, stage.entry(x))
            yield x

    def forward_features(self, images: Tensor) -> Tensor:
        features: Tensor = self.norm(list(self.forward_stages(images))[-1])
        return features

    def pool(self, features: Tensor) -> Tensor:
        return features.mean((1, 2))

    def _first_norm(self) -> Any:
        """A module that is never pruned or quantised. A replica has no `parameters()` to ask."""
        stage: Any = self.stages[0]
        return stage.blocks[0].norm1

    def _attention(self, stage: int, layer: int) -> GraphAttention:
        s = self.settings
        graphs = s.graph or s.pattern
        graph, op, bias = graphs[layer % len(graphs)], s.op, s.bias
        if stage >= s.pattern_stages:
            graph, op, bias = "full", "dot", s.full_bias
        return attention_layer(
            s.width * 2**stage,
            s.heads[stage],
            graph,
            op,
            bias=bias,
            grid=[-(-side // (s.patch * 2**stage)) for side in s.img_size],
            dropout=s.attention_dropout,
            backend=self.backend,
        )


def _stem(s: PATSettings) -> nn.Module:
    if s.stem == "patch":
        return PatchEmbedding(s.in_chans, s.width, s.patch)
    return Tokenizer((s.in_chans, s.width), kernel=s.patch + 1, stride=s.patch // 2)


def _resolved(settings: PATSettings) -> PATSettings:
    """With the defaults written out, so that a stored model does not depend on them."""
    if not (settings.pattern or settings.graph):
        settings = dataclasses.replace(settings, pattern=(octagon().to_dict(),))
    if settings.full_bias == "auto":
        kind = "pair" if max(settings.img_size) <= MAX_PAIR_BIAS_SIDE else "relative"
        settings = dataclasses.replace(settings, full_bias=kind)
    return settings
