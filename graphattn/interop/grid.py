"""Telling a ViT's attention layers the grid, which their own arguments do not."""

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

    def __reduce__(self) -> tuple[Any, ...]:
        return GridTracker, ()

    def watch(self, vit: nn.Module, patch_projection: nn.Module) -> None:
        patch_projection.register_forward_hook(self._note)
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
