"""GHA-ViT (Kim and Ko, Sensors 24(4):1111, 2024): a convolutional tokenizer and Top-k graphs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from graphattn.core.graphs.builders import GraphLike, TopK
from graphattn.core.layers.attention import GraphAttention
from graphattn.errors import InputError, by
from graphattn.patterns.loading import as_pattern
from graphattn.vision.models.base import Block, Classifier, attention_layer
from graphattn.vision.models.position import PositionTable
from graphattn.vision.models.settings import GHASettings
from graphattn.vision.models.tokenizer import Tokenizer

MAX_TOKENS = 4096


class Readout(nn.Module):
    """Eq. 14: sequence pooling, the mean and the maximum over tokens, joined or alone."""

    def __init__(self, kind: str, dim: int) -> None:
        super().__init__()
        self.parts = ("seq", "mean", "max") if kind == "multi" else (kind,)
        self.score = nn.Linear(dim, 1, bias=False) if "seq" in self.parts else None

    def forward(self, tokens: Tensor) -> Tensor:
        pooled = []
        if self.score is not None:
            pooled.append((self.score(tokens).softmax(1).transpose(1, 2) @ tokens)[:, 0])
        if "mean" in self.parts:
            pooled.append(tokens.mean(1))
        if "max" in self.parts:
            pooled.append(tokens.max(1).values)
        return torch.cat(pooled, dim=-1)


class GHA(Classifier):
    settings: GHASettings

    def __init__(self, name: str, settings: GHASettings, backend: str) -> None:
        super().__init__(name, settings, backend)
        self.tokenizer = Tokenizer(
            (settings.in_chans, *settings.stem_channels, settings.width),
            settings.stem_kernel,
            settings.stem_stride,
        )
        grid = self._checked_grid(settings.img_size)
        self.position = PositionTable(grid, settings.width)
        self.blocks = nn.ModuleList(
            Block(self._attention(layer, grid), settings.mlp_ratio, drop_path)
            for layer, drop_path in enumerate(self._drop_paths(settings.depth))
        )
        self.norm = nn.LayerNorm(settings.width)
        self.readout = Readout(settings.readout, settings.width)
        self.num_features = settings.width
        self._finish(len(self.readout.parts) * settings.width)

    def forward_features(self, images: Tensor) -> Tensor:
        features: Tensor = self.norm(self._run_blocks(self.blocks, self.embed(images)))
        return features

    def embed(self, images: Tensor) -> Tensor:
        """The tokens that enter the first block."""
        self._check_images(images, self.position.table)
        self._checked_grid(images.shape[2:])
        tokens: Tensor = self.position(self.tokenizer(rearrange(images, "b c h w -> b h w c")))
        return tokens

    def pool(self, features: Tensor) -> Tensor:
        pooled: Tensor = self.readout(features.flatten(1, 2))
        return pooled

    def _attention(self, layer: int, grid: tuple[int, ...]) -> GraphAttention:
        s = self.settings
        graph: GraphLike
        if s.graph:
            graph = s.graph[layer % len(s.graph)]
        else:
            graph = self._topk(
                layer, grid, s.pattern[layer % len(s.pattern)] if s.pattern else None
            )
        return attention_layer(
            s.width,
            s.heads,
            graph,
            s.op,
            bias=s.bias,
            grid=grid,
            dropout=s.attention_dropout,
            backend=self.backend,
        )

    def _topk(self, layer: int, grid: tuple[int, ...], pattern: Any) -> Any:
        if isinstance(pattern, list):  # one for each head
            return [self._topk(layer, grid, each) for each in pattern]
        s = self.settings
        return TopK(
            min(0.1 + 0.8 * layer / s.depth, 0.8),
            symmetrize=s.symmetrize,
            weights=s.weights,
            calibrate=grid if s.calibrate else None,
            within=None if pattern is None else as_pattern(pattern),
        )

    def _checked_grid(self, size: Sequence[int]) -> tuple[int, ...]:
        grid = self.tokenizer.grid(size)
        s = self.settings
        has_all_pairs = not s.graph and (s.calibrate or not s.pattern)  # a graph has its own limits
        if has_all_pairs and math.prod(grid) > MAX_TOKENS:
            side = math.isqrt(MAX_TOKENS) * self.tokenizer.reduction
            other = "pat_s" if self.tokenizer.stride > 1 else "gha_s_14_7 or pat_s"
            raise InputError(
                f"{self.name} would have {math.prod(grid):,} tokens at {by(size)} pixels, and the "
                f"limit is {MAX_TOKENS:,} since its cost grows with their square; use images of at "
                f"most {side}×{side} pixels, a pattern with calibrate=False, or {other}"
            )
        return grid
