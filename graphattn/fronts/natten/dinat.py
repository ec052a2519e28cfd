"""What transformers' DiNAT needs beyond NATTEN's names.

In transformers 5 it splits its heads as if the image were a sequence, and so hands NATTEN its width
in place of its heads. Where the two are equal, no function could tell. So its attention module gets
a `forward` that starts from the projections, which is right in every version, and fused.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from torch import Tensor

from graphattn.fronts.natten.fused import attend
from graphattn.fronts.natten.legacy import split
from graphattn.fronts.natten.window import make_window

MODEL = "transformers.models.dinat.modeling_dinat"


def adopt() -> None:
    """Mend DiNAT now or on import, and have transformers look for NATTEN again."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        check = getattr(checks, "is_natten_available", None)
        if check is not None and hasattr(check, "cache_clear"):
            check.cache_clear()
        else:  # transformers 4 looks once, on import
            vars(checks)["_natten_available"] = True
    if (model := sys.modules.get(MODEL)) is not None:
        model.NeighborhoodAttention.forward = forward
    elif _MendingLoader not in sys.meta_path:
        sys.meta_path.insert(0, _MendingLoader)


def forward(
    layer: Any, hidden_states: Tensor, output_attentions: bool | None = False
) -> tuple[Tensor, ...]:
    window = make_window(2, layer.kernel_size, 1, layer.dilation, False)
    q, k, v = (
        project(hidden_states).unflatten(3, (layer.num_attention_heads, -1))
        for project in (layer.query, layer.key, layer.value)
    )
    if not output_attentions:
        dropout = layer.dropout.p if layer.dropout.training else 0.0
        return (attend(window, q, k, v, None, None, None, layer.rpb, dropout).flatten(3),)
    q, k, v = (x.movedim(3, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
    weights = layer.dropout(split.scores(window, q, k, None, layer.rpb).softmax(-1))
    return split.mix(window, weights, v, None).movedim(1, 3).flatten(3), weights


class _MendingLoader(SourceFileLoader):
    """Waits for DiNAT's import, so that a program without it need not load transformers."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == MODEL else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.NeighborhoodAttention.forward = forward
