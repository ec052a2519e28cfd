import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, features
from samples import picture

from graphattn.vision.data.collection import ArrayImages, FileImages, pack_paths
from graphattn.vision.data.loading import Batches, Job
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.images.reading import UnreadableImage, read_image


def png(path, width, height, depth, colour_type, rows=b"", transparent=None):
    """Pillow cannot write every kind of PNG that it reads."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    if transparent:
        chunks.append((b"tRNS", struct.pack(f">{len(transparent)}H", *transparent)))
    chunks += [(b"IDAT", zlib.compress(b"\0" + rows)), (b"IEND", b"")]
    body = b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png", "tif"])
def test_a_rotated_photo_is_upright_in_training_and_prediction(tmp_path, suffix):
    upright = np.zeros((160, 320, 3), np.uint8)
    upright[:80, :80] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(np.rot90(upright)).save(path, exif=exif)
    assert np.abs(np.asarray(read_image(path), int) - upright).mean() < 2

    view = Preprocessing((4, 8), (0.0,) * 3, (1.0,) * 3)
    files = FileImages(pack_paths([path.name]), np.zeros(1, np.int64), tmp_path)
    trained_on = Batches(files, view)[Job(np.arange(1))].inputs
    assert torch.equal(trained_on, view.read(path))
    assert trained_on[0, 0, 0, 0] > 0.9
    assert trained_on[0, 0, :, 3:].max() < 0.1


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_grey_is_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert np.asarray(read_image(tmp_path / f"a.{suffix}")).tolist() == [[0, 1, 128, 255]]


@pytest.mark.parametrize(
    ("mode", "suffix", "expected"),
    [("CMYK", "jpg", (204, 51, 0)), ("P", "png", (204, 51, 0)), ("L", "jpg", 91)],
)
def test_colour_modes(tmp_path, mode, suffix, expected):
    Image.new("RGB", (8, 8), (204, 51, 0)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}").getpixel((3, 3)) == pytest.approx(expected, abs=3)


def test_one_bit(tmp_path):
    Image.fromarray(np.array([[True, False]])).save(tmp_path / "a.png")
    assert np.asarray(read_image(tmp_path / "a.png")).tolist() == [[255, 0]]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "tif"])
def test_an_animation_gives_its_first_frame(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    pixel = read_image(tmp_path / f"a.{suffix}").getpixel((3, 3))
    assert pixel == pytest.approx((255, 0, 0), abs=3)


def test_alpha_is_laid_on_white(tmp_path):
    pixels = np.array([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 255, 255]]], np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    seen = np.asarray(read_image(tmp_path / "a.png")).tolist()
    assert seen == [[[255, 255, 255], [127, 127, 127], [0, 0, 255]]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (2, 0, bytes([0b01_00_0000]), [1]),
        (4, 0, bytes([0x70]), [7]),
        (8, 0, bytes([7, 0]), [7]),
        (16, 0, struct.pack(">2H", 7000, 0), [7000]),
        (8, 2, bytes([9, 8, 7, 0, 0, 0]), [9, 8, 7]),
        (16, 2, struct.pack(">6H", 9000, 8000, 7000, 0, 0, 0), [9000, 8000, 7000]),
    ],
)
def test_a_transparent_colour_never_shows(tmp_path, depth, colour_type, row, transparent):
    path = png(tmp_path / "a.png", 2, 1, depth, colour_type, row, transparent)
    assert np.asarray(read_image(path).convert("L")).tolist() == [[255, 0]]


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_image_is_refused_before_decoding(tmp_path, monkeypatch, side):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(UnreadableImage, match=r"huge\.png.*limit of 120,000,000 pixels"):
        read_image(png(tmp_path / "huge.png", side, side, 8, 0))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "gif", "bmp"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
def test_a_truncated_image_is_named(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(picture(2, size=(64, 64))).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=f"cut.{suffix}: " + ("." if kept else ".*empty")):
        read_image(path)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_an_avif_that_ends_in_zeros_is_named(tmp_path):
    Image.fromarray(picture(2, size=(64, 64))).save(path := tmp_path / "cut.avif")
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"mdat") + 4].ljust(len(content), b"\0"))
    with pytest.raises(UnreadableImage, match=r"cut\.avif"):
        read_image(path)


def test_the_centre_is_kept_and_normalised():
    pixels = np.zeros((1, 8, 24, 1), np.uint8)
    pixels[:, :, 6:18] = 255
    view = Preprocessing((4, 4), (0.5, 0.25, 0.0), (0.5, 0.25, 2.0), crop=0.5)
    inputs = Batches(ArrayImages(pixels, np.zeros(1, np.int64)), view)[Job(np.arange(1))].inputs
    assert torch.equal(inputs, torch.tensor([1, 3, 0.5]).view(1, 3, 1, 1).expand(1, 3, 4, 4))
    assert torch.equal(view.restore(inputs), torch.ones(1, 3, 4, 4))
