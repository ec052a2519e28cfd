"""Our models with the further methods that code written for timm calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.errors import InputError, check_choice, check_count, check_probability
from graphattn.vision.models import create_model
from graphattn.vision.models.base import Classifier
from graphattn.vision.models.gha import GHA
from graphattn.vision.models.pat import PAT

Indices = int | Sequence[int] | None


class Backbone(Classifier):
    """timm's interface. A family supplies its levels: PAT's stages, or GHA's blocks."""

    norm: Any
    readout: Any
    num_features: int
    output_fmt = "NHWC"
    drop_rate = 0.0
    global_pool = "avg"

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _levels(self, images: Tensor) -> Iterator[Tensor]:
        raise NotImplementedError

    def _keep_levels(self, count: int) -> None:
        raise NotImplementedError

    def pool(self, features: Tensor) -> Tensor:
        if self.global_pool == "readout":
            return super().pool(features)
        if self.global_pool == "max":
            return features.amax((1, 2))
        return features.mean((1, 2)) if self.global_pool else features

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = F.dropout(self.pool(features), self.drop_rate, self.training)
        return pooled if pre_logits else self.head(pooled)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, self.global_pool):
            check_choice("global_pool", global_pool, ("avg", "max", ""))
            self.global_pool, self.head_hidden_size = str(global_pool), self.num_features
            if isinstance(self, GHA):
                self.readout = nn.Identity()
        super().reset_classifier(num_classes)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """The parameters in order of depth, for layer-wise learning-rate decay."""
        stage = r"^stages\.(\d+)"
        stages = [(stage, None)] if coarse else [(rf"{stage}\.entry", (0,))]
        blocks = [(rf"{stage}\.blocks\.(\d+)", None), (r"^blocks\.(\d+)", None)]
        return {
            "stem": r"^tokenizer|^position|^stages\.0\.entry",
            "blocks": [*stages, *blocks, (r"^norm", (99999,))],
        }

    def forward_intermediates(
        self,
        x: Tensor,
        indices: Indices = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of the levels in `indices`, or of the last `indices` levels.

        `norm` applies the final norm to them: in PAT, to the last stage alone.
        """
        check_choice("output_fmt", getattr(output_fmt, "value", output_fmt), ("NCHW", "NHWC"))
        taken, count = self._taken(indices), len(self.feature_info)
        wanted = max(taken) + 1 if stop_early or intermediates_only else count
        levels = [level for _, level in zip(range(wanted), self._levels(x), strict=False)]

        def normed(level: Tensor) -> Tensor:
            return self.norm(level) if level.shape[-1] == self.num_features else level

        found = [normed(levels[index]) if norm else levels[index] for index in taken]
        if output_fmt == "NCHW":
            found = [rearrange(level, "b h w c -> b c h w").contiguous() for level in found]
        return found if intermediates_only else (normed(levels[-1]), found)

    def prune_intermediate_layers(
        self, indices: Indices = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop what the levels in `indices` do not need, so that no parameter is left unused."""
        taken = self._taken(indices)
        self._keep_levels(max(taken) + 1)
        if prune_norm:
            self.norm = nn.Identity()
        if prune_head:
            self.reset_classifier(0, "")
        return taken

    def _taken(self, indices: Indices) -> list[int]:
        count = len(self.feature_info)
        if indices is None or isinstance(indices, int):
            indices = range(-check_count("indices", count if indices is None else indices), 0)
        if not indices or not all(-count <= index < count for index in indices):
            raise InputError(f"{self.name} has levels 0 to {count - 1}, got {list(indices)}")
        return [index % count for index in indices]


class PATBackbone(Backbone, PAT):
    computes_as = PAT

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        width, patch = self.settings.width, self.settings.patch
        return [
            {"module": f"stages.{i}", "num_chs": width * 2**i, "reduction": patch * 2**i}
            for i in range(len(self.stages))
        ]

    def _levels(self, images: Tensor) -> Iterator[Tensor]:
        return self.forward_stages(images)

    def _keep_levels(self, count: int) -> None:
        del self.stages[count:]


class GHABackbone(Backbone, GHA):
    computes_as = GHA
    global_pool = "readout"

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        reduction = self.tokenizer.reduction
        return [
            {"module": f"blocks.{i}", "num_chs": self.settings.width, "reduction": reduction}
            for i in range(len(self.blocks))
        ]

    def _levels(self, images: Tensor) -> Iterator[Tensor]:
        x = self.embed(images)
        for block in self.blocks:
            yield (x := self._run_blocks([block], x))

    def _keep_levels(self, count: int) -> None:
        del self.blocks[count:]


def create_backbone(
    name: str,
    *,
    global_pool: str | None = None,
    drop_rate: float = 0.0,
    device: Any = None,
    dtype: Any = None,
    **options: Any,
) -> Backbone:
    """`create_model`, with timm's arguments too. The `state_dict` is the same."""
    for theirs, ours in (("drop_path_rate", "drop_path"), ("attn_drop_rate", "attention_dropout")):
        if theirs in options:
            if ours in options:
                raise InputError(f"give {theirs} or {ours}, not both")
            options[ours] = options.pop(theirs)
    model: Any = create_model(name, **options)
    model.__class__ = PATBackbone if isinstance(model, PAT) else GHABackbone
    assert isinstance(model, Backbone)
    model.drop_rate = check_probability("drop_rate", drop_rate)
    if global_pool is not None:
        model.reset_classifier(model.num_classes, global_pool)
    return model.to(device=device, dtype=dtype)
