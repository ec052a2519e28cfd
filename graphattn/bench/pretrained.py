"""What routed attention gains and costs on a pretrained ViT, for a user's own images."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.core.graphs.builders.routed import TOLERANCE, Routed
from graphattn.core.layers.linear import quickly
from graphattn.errors import InputError, by
from graphattn.fronts.conversion.convert import convert, patch_projection
from graphattn.support.timing import Timing, seconds_of
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models import baseline, huggingface

LEAST_ROUNDS = 3
OTHER_TOLERANCES = TOLERANCE / 2, TOLERANCE * 2


class Features(NamedTuple):
    patches: Tensor
    """`(rows, columns, dim)`."""
    class_token: Tensor | None


class Row(NamedTuple):
    """Cosines are with the original's features, as a mean over the patches and the images."""

    name: str
    seconds: Timing
    speed: float
    """The median over the rounds, in each of which the two ran one after the other."""
    patches: float
    worst_image: float
    class_token: float | None


class ViT:
    """A published ViT that gives its last tokens at any input size."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        family = huggingface if name.startswith(huggingface.PREFIX) else baseline
        published = family.expected_input(name)
        self.mean, self.std = published["mean"], published["std"]
        self.net: nn.Module = family.backbone(name).eval().to(device, dtype)
        self.patch = patch_projection(self.net).stride
        self.device, self.dtype = device, dtype

    def grid(self, size: Sequence[int]) -> tuple[int, int]:
        if any(side % step for side, step in zip(size, self.patch, strict=True)):
            near = [
                max(round(side / step), 1) * step
                for side, step in zip(size, self.patch, strict=True)
            ]
            raise InputError(
                f"the size must be whole patches of {by(self.patch)} pixels, such as {by(near)}, "
                f"got {by(size)}"
            )
        return size[0] // self.patch[0], size[1] // self.patch[1]

    def read(self, path: str | Path, size: tuple[int, int]) -> Tensor:
        return Preprocessing(size, self.mean, self.std).read(path).to(self.device, self.dtype)

    def features(self, net: Any, image: Tensor) -> Features:
        """Every `net` gets the faster linear layers, so that only the attention differs."""
        rows, columns = self.grid(image.shape[2:])
        tokens = quickly(_last_tokens(net), image)[0].float()
        leaders = len(tokens) - rows * columns
        return Features(tokens[leaders:].view(rows, columns, -1), tokens[0] if leaders else None)


def closeness(found: Features, original: Features) -> tuple[float, float | None]:
    """The mean cosine of the patches, scaled up if they are fewer, and that of the class token."""
    planes = found.patches.permute(2, 0, 1)[None]
    patches = F.interpolate(planes, original.patches.shape[:2], mode="bilinear")[0].permute(1, 2, 0)
    mean = float(F.cosine_similarity(patches, original.patches, dim=-1).mean())
    if found.class_token is None or original.class_token is None:
        return mean, None
    return mean, float(F.cosine_similarity(found.class_token, original.class_token, dim=0))


@torch.no_grad()
def compare(
    vit: ViT,
    paths: Sequence[str | Path],
    size: tuple[int, int],
    exacts: Sequence[int] = (),
    backend: str = "auto",
) -> list[Row]:
    """The original, routing with each of `exacts` or else three tolerances, and a smaller image."""
    rows, columns = vit.grid(size)
    contestants: dict[str, tuple[nn.Module, tuple[int, int]]] = {"original": (vit.net, size)}
    builders = {f"Routed({exact})": Routed(exact) for exact in exacts} or {
        "Routed()": Routed(),
        **{f"Routed(tolerance={own})": Routed(tolerance=own) for own in OTHER_TOLERANCES},
    }
    for name, builder in builders.items():
        contestants[name] = convert(vit.net, builder, backend=backend), size
    if not exacts:
        small = max(rows * 3 // 4, 1) * vit.patch[0], max(columns * 3 // 4, 1) * vit.patch[1]
        contestants[f"original at {by(small)}"] = vit.net, small

    for path in paths:  # refuse an unreadable one before any work
        vit.read(path, (vit.patch[0], vit.patch[1]))
    tiny = vit.read(paths[0], (12 * vit.patch[0], 12 * vit.patch[1]))
    vit.features(convert(vit.net, Routed(16), backend=backend), tiny)  # it compiles the kernels

    times: dict[str, list[float]] = {name: [] for name in contestants}
    cosines: dict[str, list[tuple[float, float | None]]] = {name: [] for name in contestants}
    found: dict[str, Features] = {}

    def run(name: str, net: nn.Module, image: Tensor) -> None:
        found[name] = vit.features(net, image)

    for turn in range(max(len(paths), LEAST_ROUNDS)):
        for name, (net, own_size) in contestants.items():
            image = vit.read(paths[turn % len(paths)], own_size)
            times[name].append(seconds_of(functools.partial(run, name, net, image), vit.device))
            if turn < len(paths):
                cosines[name].append(closeness(found[name], found["original"]))
    return [_row(name, times[name], times["original"], cosines[name]) for name in contestants]


def _row(
    name: str,
    seconds: list[float],
    original: list[float],
    cosines: list[tuple[float, float | None]],
) -> Row:
    patches = [own for own, _ in cosines]
    tokens = [own for _, own in cosines if own is not None]
    class_token = sum(tokens) / len(tokens) if tokens else None
    timing = Timing(seconds)
    speed = Timing(original).over(timing)
    return Row(name, timing, speed, sum(patches) / len(patches), min(patches), class_token)


def _last_tokens(net: Any) -> Callable[[Tensor], Tensor]:
    if hasattr(net, "forward_features"):
        forward: Callable[[Tensor], Tensor] = net.forward_features
        return forward
    named = "interpolate_pos_encoding" in inspect.signature(net.forward).parameters
    return lambda x: net(x, **({"interpolate_pos_encoding": True} if named else {}))[0]
