"""Telling a ViT's attention layers what their own arguments do not: above all, the grid."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.errors import InputError


class GridTracker:
    """The grid of the input that this thread is working on.

    Its hooks are bound methods, so a deep copy or a pickle of the model gets a tracker of its own.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._latest: tuple[int, ...] | None = None  # for autograd's threads, which saw no image
        self._weights_wanted = False

    def __reduce__(self) -> tuple[Any, ...]:
        return GridTracker, ()

    def watch(self, vit: nn.Module, patch_projection: nn.Module) -> None:
        patch_projection.register_forward_hook(self._note)
        if hasattr(vit, "config"):
            vit.register_forward_pre_hook(self._note_wish, with_kwargs=True)
        for module in vit.modules():
            if isinstance(module, nn.LayerNorm) or type(module).__name__.endswith(_BLOCKS):
                module.register_forward_hook(self._recall_in_backward)

    def grid(self) -> tuple[int, ...]:
        grid = self._latest
        if not torch.compiler.is_compiling():
            grid = getattr(self._thread, "grid", grid)
        if grid is None:
            raise InputError(
                "a converted layer learns the grid from the patch embedding, which has not run; "
                "call the model on images"
            )
        return grid

    def weights_wanted(self) -> bool:
        """Whether the model was asked for its attentions. transformers 5.0 does not pass it on."""
        if torch.compiler.is_compiling():
            return self._weights_wanted
        return getattr(self._thread, "weights_wanted", self._weights_wanted)

    def _note_wish(self, vit: Any, inputs: object, named: dict[str, Any]) -> None:
        self._weights_wanted = wanted = bool(
            named.get("output_attentions", vit.config.output_attentions)
        )
        if not torch.compiler.is_compiling():
            self._thread.weights_wanted = wanted

    def _note(self, module: nn.Module, inputs: object, patches: Tensor) -> None:
        self._latest = tuple(patches.shape[2:])
        if not torch.compiler.is_compiling():
            self._thread.grid = self._latest

    def _recall_in_backward(self, module: nn.Module, inputs: object, output: object) -> None:
        """Gradient checkpointing reruns a block later, when other sizes may have passed since."""
        if (
            not torch.compiler.is_compiling()
            and isinstance(output, Tensor)
            and output.requires_grad
        ):
            grid = getattr(self._thread, "grid", self._latest)
            output.register_hook(lambda _: setattr(self._thread, "grid", grid))


_BLOCKS = ("Block", "Layer")  # as timm and transformers end those classes' names
