"""What both model families share: the block, the classifier head and storage."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from graphattn.core.graphs.builders import Calibration, GraphLike, TopK, as_builder
from graphattn.core.layers.attention import GraphAttention
from graphattn.core.layers.bias import FullBias, LearnedBias
from graphattn.core.layers.linear import quickly
from graphattn.core.operators import as_operator
from graphattn.core.operators.gcn import GCN
from graphattn.core.tensors.checks import check_device, check_floating
from graphattn.core.tensors.precision import autocasting
from graphattn.errors import InputError, check_count
from graphattn.support.registry import Named
from graphattn.vision.models.position import PositionTable
from graphattn.vision.models.settings import Settings
from graphattn.vision.models.stored_biases import make_stored_biases

_GRID_TABLES = (Calibration, FullBias, PositionTable)


def attention_layer(
    dim: int, heads: int, graph: GraphLike, op: Named, **options: Any
) -> GraphAttention:
    """A model's graph settings hold for every `op`, so Top-k is calibrated where that counts."""
    operator, builder = as_operator(op, heads, dim // heads), as_builder(graph)
    for part in list(builder.modules()):
        if isinstance(part, TopK) and not operator.reads_weights:
            part.calibration = None
    return GraphAttention(dim, heads, builder, operator, **options)


class Block(nn.Module):
    """A pre-norm transformer block on `(batch, height, width, dim)`."""

    def __init__(self, attention: GraphAttention, mlp_ratio: int, drop_path: float) -> None:
        super().__init__()
        dim, hidden = attention.dim, attention.dim * mlp_ratio
        self.norm1, self.attention = nn.LayerNorm(dim), attention
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = nn.Sequential(nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim))
        self.drop_path = drop_path

    def forward(self, x: Tensor) -> Tensor:
        x = self._join(x, self.attention(self.norm1(x)))
        return self._join(x, quickly(self.mlp, self.norm2(x)))

    def _join(self, x: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return x + branch
        kept = x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(1 - self.drop_path)
        return torch.addcmul(x, branch, kept / (1 - self.drop_path))


class Classifier(nn.Module):
    """An image classifier. A family supplies `forward_features` and `pool`."""

    head: nn.Module
    head_hidden_size: int

    def __init__(self, name: str, settings: Settings, backend: str) -> None:
        super().__init__()
        self.name, self.settings, self.backend = name, settings, backend
        self.grad_checkpointing = False

    @property
    def num_classes(self) -> int:
        return self.settings.num_classes

    def forward_features(self, images: Tensor) -> Tensor:
        """The last tokens, `(batch, height, width, dim)`."""
        raise NotImplementedError

    def pool(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """The logits of `forward_features`' result, or the pooled features before them."""
        pooled = self.pool(features)
        return pooled if pre_logits else self.head(pooled)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the classifier by a new one, or by nothing if `num_classes` is 0."""
        count = check_count("num_classes", num_classes, 0)
        self.settings = dataclasses.replace(self.settings, num_classes=count)
        self.head = nn.Linear(self.head_hidden_size, count) if count else nn.Identity()
        self.head.apply(self._initialise).to(next(self.parameters()))

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass, to save memory."""
        self.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        """The names of the position, bias and calibration tables."""
        return {
            name
            for prefix, module in self.named_modules()
            if isinstance(module, (*_GRID_TABLES, LearnedBias))
            for name, _ in module.named_parameters(prefix)
        }

    def spec(self) -> dict[str, Any]:
        """Every setting as plain data; `create_model(**spec)` makes this model again, untrained."""
        try:
            return {"name": self.name, **json.loads(json.dumps(vars(self.settings)))}
        except TypeError as error:
            raise InputError(
                f"a builder's or operator's arguments must be plain data to be stored: {error}"
            ) from None

    def resized(self, img_size: int | Sequence[int]) -> Self:
        """A copy made for another image size, with its position tables resampled."""
        settings = dataclasses.replace(self.settings, img_size=img_size)  # type: ignore[arg-type]
        model = type(self)(self.name, settings, self.backend)
        state = self.state_dict()
        make_stored_biases(model, state)
        model.to(next(self.parameters()))
        for (prefix, old), new in zip(self.named_modules(), model.modules(), strict=True):
            if isinstance(old, _GRID_TABLES) and isinstance(new, _GRID_TABLES):
                state |= {f"{prefix}.{key}": t for key, t in old.tables_for(new.grid).items()}
        model.load_state_dict(state)
        return model.train(self.training)

    def _finish(self, head_hidden_size: int) -> None:
        self.head_hidden_size = head_hidden_size
        self.apply(self._initialise)
        self.reset_classifier(self.num_classes)

    def _drop_paths(self, depth: int) -> list[float]:
        """Rising to `drop_path` in the last layer."""
        rate = self.settings.drop_path
        return [rate * layer / (depth - 1) for layer in range(depth)] if depth > 1 else [rate]

    def _run_blocks(self, blocks: Iterable[nn.Module], x: Tensor) -> Tensor:
        recompute = self.grad_checkpointing and torch.is_grad_enabled()
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return x

    def _check_images(self, images: Tensor, weight: Tensor) -> None:
        channels = self.settings.in_chans
        shape = tuple(images.shape) if isinstance(images, Tensor) else ()
        if len(shape) != 4 or shape[1] != channels or 0 in shape[2:]:
            raise InputError(
                f"images must have shape (batch, {channels}, height, width), "
                f"got {shape or type(images).__name__}"
            )
        check_floating("images", images)
        check_device("images", images, "the model", weight)
        if images.dtype != weight.dtype and not autocasting(images.device):
            raise InputError(f"images are {images.dtype} but the model is {weight.dtype}")

    def _initialise(self, module: nn.Module) -> None:
        if isinstance(module, GCN):
            module.hides_future = False  # an image has none, even under a one-sided pattern
        if isinstance(module, nn.Linear):
            # The usual 0.02 suits wide layers; narrow ones learn faster from larger weights.
            narrow = self.settings.width <= 64
            nn.init.normal_(module.weight, std=(3 * module.in_features) ** -0.5 if narrow else 0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
