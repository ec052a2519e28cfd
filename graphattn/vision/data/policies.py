"""AutoAugment, RandAugment, random crops and erasing, for a whole batch on any device.

The operations and their ranges are torchvision's, which gives a batch one choice for all its
images. Here each image has its own. Choices are drawn on the CPU, so that no device is waited for.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import AutoAugment, AutoAugmentPolicy
from torchvision.transforms.v2 import functional as TF

TRIES = 10  # at a box that fits the image


def _blend(base: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Move away from a plain version of the image, or towards it."""

    def apply(pixels: Tensor, level: Tensor) -> Tensor:
        values = pixels.float()
        return _rounded(values.addcmul_(values - base(values), level, value=0.9))

    return apply


def _rounded(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255)


def _grey(values: Tensor) -> Tensor:
    if values.shape[1] == 1:
        return values
    red, green, blue = values.chunk(3, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _smooth(values: Tensor) -> Tensor:
    """The mean of 3×3 pixels with the middle one five times. The rim stays."""
    rows = values[:, :, :-2] + values[:, :, 1:-1] + values[:, :, 2:]
    around, smooth = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:], values.clone()
    smooth[..., 1:-1, 1:-1].mul_(4).add_(around).div_(13)
    return smooth


def _posterize(pixels: Tensor, level: Tensor) -> Tensor:
    lost = (4 * level.abs()).round().byte()
    return pixels >> lost << lost


def _solarize(pixels: Tensor, level: Tensor) -> Tensor:
    return pixels ^ (pixels >= 255 * (1 - level.abs())).byte().mul_(255)


# Each takes `(images, channels, height, width)` bytes, and a level from −1 to 1 for each image.
TONES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Identity": lambda pixels, _: pixels,
    "Brightness": _blend(torch.zeros_like),
    "Color": _blend(_grey),
    "Contrast": _blend(lambda values: _grey(values).mean((2, 3), True)),
    "Sharpness": _blend(_smooth),
    "Posterize": _posterize,
    "Solarize": _solarize,
    "AutoContrast": lambda pixels, _: TF.autocontrast(pixels),
    "Equalize": lambda pixels, _: TF.equalize(pixels),
    "Invert": lambda pixels, _: ~pixels,
}
WARPS = ("TranslateX", "TranslateY", "ShearX", "ShearY", "Rotate")
OPERATIONS = (*WARPS, *TONES)

# For each of two rounds and each image, an index into `OPERATIONS` and a level.
Choices = tuple[Tensor, Tensor]


@functools.cache
def _pairs(policy: str) -> Tensor:
    """`(pairs, 2, 3)`: each step's operation, chance and level."""
    pairs = AutoAugment(AutoAugmentPolicy(policy)).policies
    return torch.tensor(
        [[(OPERATIONS.index(op), p, (step or 0) / 9) for op, p, step in pair] for pair in pairs]
    )


def auto_augment(policy: str, count: int) -> Choices:
    """Each image takes one of the policy's pairs of operations, and each of those by chance."""
    pairs = _pairs(policy)
    operations, chances, levels = pairs[torch.randint(len(pairs), (count,))].permute(2, 1, 0)
    operations[torch.rand(2, count) > chances] = OPERATIONS.index("Identity")
    return operations.long(), levels * _signs(count)


def rand_augment(magnitude: int, count: int) -> Choices:
    """Each image takes any two operations but the last, which inverts it."""
    return torch.randint(len(OPERATIONS) - 1, (2, count)), magnitude / 30 * _signs(count)


def _signs(count: int) -> Tensor:
    return torch.randint(2, (2, count)) * 2.0 - 1


def apply(pixels: Tensor, operations: Tensor, levels: Tensor, fill: Sequence[int]) -> Tensor:
    """One round on `(images, channels, height, width)` bytes. Empty space gets the `fill`."""
    # In this order the images of one operation lie together, and those of all warps come first.
    operations, order = operations.sort(stable=True)
    pixels, levels = pixels.index_select(0, _beside(pixels, order)), levels[order]
    counts = operations.bincount(minlength=len(OPERATIONS)).tolist()
    warped = sum(counts[: len(WARPS)])
    maps = _warp_maps(operations[:warped], levels[:warped], *pixels.shape[2:])
    colour = _beside(pixels, torch.tensor(fill).float().view(-1, 1, 1))
    moved = sum(counts[:2])  # by whole pixels
    for part, mode in ((slice(moved), "nearest"), (slice(moved, warped), "bicubic")):
        if len(chosen := pixels[part]):
            sampled = _sample(chosen.float().sub_(colour), maps[part], mode, "zeros")
            chosen.copy_(_rounded(sampled.add_(colour)))
    sizes = counts[len(WARPS) :]
    toned = _beside(pixels, levels[warped:].view(-1, 1, 1, 1)).split(sizes)
    for tone, chosen, level in zip(
        TONES.values(), pixels[warped:].split(sizes), toned, strict=True
    ):
        if len(chosen):
            chosen.copy_(tone(chosen, level))
    return pixels.index_select(0, _beside(pixels, order.argsort()))


def _warp_maps(operations: Tensor, levels: Tensor, height: int, width: int) -> Tensor:
    """From the result's coordinates to the source's, both from −1 to 1. Shears fix the top left."""
    right, down, shear_x, shear_y, turn = torch.eye(len(WARPS))[:, operations] * levels
    wide = width / height
    shear_x, shear_y = 0.3 * shear_x / wide, 0.3 * shear_y * wide
    right = (right * 150 / 331 * width).trunc() * 2 / width
    down = (down * 150 / 331 * height).trunc() * 2 / height
    cos, sin = (turn * math.pi / 6).cos(), (turn * math.pi / 6).sin()
    x = [cos, shear_x - sin / wide, shear_x - right]
    y = [shear_y + sin * wide, cos, shear_y - down]
    return torch.stack([*x, *y], 1).view(-1, 2, 3)


def _sample(values: Tensor, maps: Tensor, mode: str, outside: str) -> Tensor:
    """`affine_grid` would do, but takes half as long as the sampling itself."""
    maps = _beside(values, maps)[..., None, None]
    y, x = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=maps.device) for n in values.shape[2:])
    grid = maps[:, :, 0] * x + (maps[:, :, 1] * y[:, None] + maps[:, :, 2])
    return F.grid_sample(values, grid.permute(0, 2, 3, 1), mode, outside, align_corners=False)


def random_crop(pixels: Tensor) -> Tensor:
    """A box of 8–100% of each image, stretched over all of it."""
    size = torch.tensor(pixels.shape[2:]).float()
    corners, sides = _boxes(len(pixels), size, (0.08, 1.0), (3 / 4, 4 / 3), otherwise=size)
    scales, centres = (sides / size).flip(1), ((2 * corners + sides) / size - 1).flip(1)
    maps = torch.cat([scales.diag_embed(), centres[..., None]], 2)
    sampled = _sample(pixels.float(), maps, "bicubic", "border")
    return sampled if pixels.is_floating_point() else _rounded(sampled).byte()


def erase(inputs: Tensor, chance: float) -> Tensor:
    """Fill a box of 2–33% of some of the normalised images with noise, in place."""
    rows = (torch.rand(len(inputs)) < chance).nonzero()[:, 0]
    size = torch.tensor(inputs.shape[2:]).float()
    corners, sides = _boxes(len(rows), size, (0.02, 0.33), (0.3, 3.3), otherwise=0 * size)
    offsets = torch.arange(max(inputs.shape[2:])) - corners[..., None]
    spans = _beside(inputs, (offsets >= 0) & (offsets < sides[..., None]))
    inside = spans[:, 0, : inputs.shape[2], None] & spans[:, 1, None, : inputs.shape[3]]
    places = _beside(inputs, rows)
    chosen = inputs.index_select(0, places)
    generator = torch.Generator(inputs.device).manual_seed(int(torch.randint(2**31, ())))
    noise = torch.empty_like(chosen).normal_(generator=generator)
    return inputs.index_copy_(0, places, torch.where(inside[:, None], noise, chosen))


def _boxes(
    count: int,
    size: Tensor,
    shares: tuple[float, float],
    shapes: tuple[float, float],
    otherwise: Tensor,
) -> tuple[Tensor, Tensor]:
    """The top left corner and the sides of a box in each image, as `(count, 2)` pixels."""
    area = torch.empty(count, TRIES).uniform_(*shares) * size.prod()
    shape = torch.empty(count, TRIES).uniform_(*map(math.log, shapes)).exp()
    tries = torch.stack([area / shape, area * shape], 2).sqrt().round().clamp(min=1)
    tries = torch.cat([tries, otherwise.expand(count, 1, 2)], 1)
    sides = tries[torch.arange(count), (tries <= size).all(2).byte().argmax(1)]
    return (torch.rand(count, 2) * (size - sides + 1)).floor(), sides


def _beside(like: Tensor, drawn: Tensor) -> Tensor:
    return drawn.to(like.device, non_blocking=like.is_cuda)
