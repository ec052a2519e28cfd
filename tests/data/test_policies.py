"""The batched operations, against torchvision's on one image at a time."""

import math

import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from graphattn.vision.data import policies

HEIGHT, WIDTH, FILL = 24, 32, [120, 110, 100]


def affine(image, angle=0.0, translate=(0, 0), shear=(0.0, 0.0), center=None):
    shear = [math.degrees(math.atan(each)) for each in shear]
    how = {"interpolation": Image.Resampling.BICUBIC, "fill": FILL[: len(image.getbands())]}
    return TF.affine(image, angle, list(translate), 1.0, shear, center=center, **how)


THEIRS = {
    "ShearX": lambda image, m: affine(image, shear=(0.3 * m, 0), center=[0, 0]),
    "ShearY": lambda image, m: affine(image, shear=(0, 0.3 * m), center=[0, 0]),
    "TranslateX": lambda image, m: affine(image, translate=(int(150 / 331 * WIDTH * m), 0)),
    "TranslateY": lambda image, m: affine(image, translate=(0, int(150 / 331 * HEIGHT * m))),
    "Rotate": lambda image, m: affine(image, angle=-30 * m),
    "Identity": lambda image, m: image,
    "Brightness": lambda image, m: TF.adjust_brightness(image, 1 + 0.9 * m),
    "Color": lambda image, m: TF.adjust_saturation(image, 1 + 0.9 * m),
    "Contrast": lambda image, m: TF.adjust_contrast(image, 1 + 0.9 * m),
    "Sharpness": lambda image, m: TF.adjust_sharpness(image, 1 + 0.9 * m),
    "Posterize": lambda image, m: TF.posterize(image, 8 - round(4 * abs(m))),
    "Solarize": lambda image, m: TF.solarize(image, 255 * (1 - abs(m))),
    "AutoContrast": lambda image, m: TF.autocontrast(image),
    "Equalize": lambda image, m: TF.equalize(image),
    "Invert": lambda image, m: TF.invert(image),
}


@pytest.mark.parametrize("channels", [1, 3])
def test_each_image_gets_its_own_operation_and_level(channels):
    operations = torch.arange(len(policies.OPERATIONS)).repeat(3)
    levels = torch.tensor([-0.9, 0.3, 0.7]).repeat_interleave(len(policies.OPERATIONS))
    blobs = torch.rand(len(levels), channels, 4, 5)
    pixels = (20 + 200 * F.interpolate(blobs, (HEIGHT, WIDTH), mode="bilinear")).byte()
    ours = policies.apply(pixels, operations, levels, FILL[:channels])
    for image, made, index, level in zip(pixels, ours, operations, levels.tolist(), strict=True):
        name = policies.OPERATIONS[index]
        error = (made.float() - TF.pil_to_tensor(THEIRS[name](TF.to_pil_image(image), level))).abs()
        if name in ("ShearX", "ShearY", "Rotate"):  # Pillow cuts the rim that torch blends
            assert error.mean() < 2.5, name
        else:
            assert error.max() <= 2, name


def test_choices_follow_the_policy():
    invert = policies.OPERATIONS.index("Invert")
    operations, levels = policies.auto_augment("cifar10", 50_000)
    # Two of its 25 pairs begin with it, one with a chance of 0.1 and one with none.
    assert (operations[0] == invert).float().mean() == pytest.approx(0.1 / 25, rel=0.2)
    assert levels.min() == -1 == -levels.max()
    operations, levels = policies.rand_augment(9, 500)
    assert set(operations.flatten().tolist()) == set(range(len(policies.OPERATIONS))) - {invert}
    assert levels.unique().tolist() == pytest.approx([-0.3, 0.3])


def test_crops_have_every_size_and_stay_inside():
    rows, columns = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
    ramps = (30 + 6 * torch.stack([rows, columns])).byte().expand(400, -1, -1, -1)
    cropped = policies.random_crop(ramps).float()
    sides = (cropped.amax((2, 3)) - cropped.amin((2, 3))) / 6
    shares = sides.prod(1) / ((HEIGHT - 1) * (WIDTH - 1))
    assert 0.07 < shares.min() < 0.12
    assert 0.9 < shares.max() < 1.05
    assert 0.65 < (sides[:, 0] / sides[:, 1]).min() < (sides[:, 0] / sides[:, 1]).max() < 1.5
    assert (cropped[:, 0, -1] > cropped[:, 0, -4]).all()  # past the edge, the ramp would be flat


def test_erasing_fills_one_box_of_some_images():
    noisy = policies.erase(torch.zeros(400, 3, HEIGHT, WIDTH), 0.25)
    boxes = (noisy != 0).all(1)
    boxes = boxes[boxes.any((1, 2))]
    assert len(boxes) == pytest.approx(100, abs=25)
    assert torch.equal(boxes, boxes.any(2, keepdim=True) & boxes.any(1, keepdim=True))
    assert 0.015 < boxes.float().mean((1, 2)).min() < boxes.float().mean((1, 2)).max() < 0.36
    assert noisy[noisy != 0].std() == pytest.approx(1, abs=0.05)
    assert not policies.erase(torch.zeros(2, 3, 4, 4), 1e-9).any()
