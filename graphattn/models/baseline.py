"""timm's models as baselines, named `timm/NAME`, with the methods that the trainer calls."""

import difflib
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from graphattn.errors import InputError, check_choice

PREFIX = "timm/"

# Our option names and timm's. Others are refused: some of timm's would open files named in a run.
OPTIONS = {"drop_path": "drop_path_rate", "patch_size": "patch_size"}


def import_timm() -> ModuleType:
    """The timm package, or a message that says how to get it."""
    try:
        import timm
    except ImportError:
        raise InputError("timm's models need timm: pip install 'graphattn[timm]'") from None
    module: ModuleType = timm
    return module


class Baseline(nn.Module):
    """A freshly initialised timm model."""

    def __init__(
        self,
        name: str,
        *,
        num_classes: int,
        img_size: tuple[int, int],
        in_chans: int,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        timm, architecture = import_timm(), name.removeprefix(PREFIX)
        if architecture not in timm.list_models():
            near = difflib.get_close_matches(architecture, timm.list_models())
            hint = f"; the nearest are {', '.join(near)}" if near else ""
            raise InputError(f"timm has no architecture {architecture!r}{hint}")
        if backend != "auto":
            raise InputError(f"backend {backend!r} cannot apply to {name}: timm has its own layers")
        for option in options:
            check_choice("option for a timm model", option, OPTIONS)

        settings = {OPTIONS[option]: value for option, value in options.items()}
        settings |= {"num_classes": num_classes, "in_chans": in_chans}
        try:
            try:
                self.net = timm.create_model(architecture, img_size=tuple(img_size), **settings)
            except TypeError:  # convolutional models take any size, and no such argument
                self.net = timm.create_model(architecture, **settings)
        except (TypeError, AssertionError) as error:
            raise InputError(
                f"{name} cannot be built with {options or img_size}: {error}"
            ) from None
        self._spec = {"name": name, "num_classes": num_classes, "in_chans": in_chans, **options}
        self._spec["img_size"] = list(img_size)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits

    def spec(self) -> dict[str, Any]:
        return dict(self._spec)

    def reset_classifier(self, num_classes: int) -> None:
        self.net.reset_classifier(num_classes)
        self._spec["num_classes"] = num_classes

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.net.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"net.{name}" for name in getattr(self.net, "no_weight_decay", set)()}

    def resized(self, img_size: tuple[int, int]) -> "Baseline":
        """A copy for another input size, if no weight depends on the size."""
        spec = self.spec()
        spec["img_size"] = img_size
        model = Baseline(**spec)
        try:
            model.load_state_dict(self.state_dict())
        except RuntimeError:
            name, size = self._spec["name"], self._spec["img_size"]
            raise InputError(f"{name} has weights tied to img_size {size}; keep it") from None
        return model
