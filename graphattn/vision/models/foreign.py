"""Models that others wrote, with the methods that the trainer and the store call."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.fronts.conversion.convert import apply_conversion, convert
from graphattn.support.printing import hushed
from graphattn.vision.models.parts import logits_of
from graphattn.vision.models.presets import graph_data

OWN = "module"
"""The name of a model that only its author's code can build."""

CONVERSION = ("pattern", "graph", "op", "conversion")


class Foreign(nn.Module):
    """Wraps `net`. `spec` is what builds it again, or for a user's module only names it."""

    def __init__(self, net: nn.Module, spec: Mapping[str, Any]) -> None:
        super().__init__()
        self.net: Any = net
        self._spec: dict[str, Any] = json.loads(json.dumps(spec))

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.net(images))

    def spec(self) -> dict[str, Any]:
        return dict(self._spec)

    def get_classifier(self) -> Any:
        return getattr(self.net, "get_classifier", lambda: None)()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        if not hasattr(self.net, "set_grad_checkpointing"):
            kind = type(self.net).__name__
            raise InputError(f"grad_checkpointing needs a {kind}.set_grad_checkpointing()")
        self.net.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"net.{name}" for name in getattr(self.net, "no_weight_decay", set)()}

    def resized(self, img_size: tuple[int, int]) -> Self:
        """A copy for another input size, if no weight depends on the size."""
        settings: dict[str, Any] = self.spec() | {"img_size": img_size}
        model = type(self)(**settings)
        try:
            model.load_state_dict(self.state_dict())
        except RuntimeError:
            name, size = self._spec["name"], self._spec["img_size"]
            raise InputError(f"{name} has weights tied to img_size {size}; keep it") from None
        return model

    def _convert(self, options: Mapping[str, Any], backend: str) -> None:
        """Run a ViT's attention on the `pattern` or `graph` among `options`, if there is one."""
        name = self._spec["name"]
        if conversion := options.get("conversion"):  # one that the user made, with `convert`
            self.net = apply_conversion(self.net, conversion, backend)
            self._spec["conversion"] = conversion
            return
        if options.get("op", "dot") != "dot":
            raise InputError(f"{name} keeps its own scores, so op can only be 'dot'")
        given = {key: options[key] for key in ("pattern", "graph") if options.get(key)}
        if not given:
            if backend != "auto":
                raise InputError(
                    f"backend {backend!r} cannot apply to {name}: it has its own layers, "
                    "unless a pattern or a graph converts them"
                )
            return
        graphs = graph_data(**given)
        self.net = convert(self.net, graphs, backend=backend)
        self._spec |= dict.fromkeys(given, graphs)


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn the many ways in which a download fails into one message."""
    try:
        with hushed():
            yield
    except InputError:
        raise
    except Exception as error:  # the libraries pass on whatever their clients raise
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise InputError(
            f"cannot get {name}; check the name, and that the network or the model cache "
            f"has it: {reason}"
        ) from None
