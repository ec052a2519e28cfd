import logging
import struct
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, features
from samples import picture

from graphattn.support.printing import hushed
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


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_is_read_in_full(tmp_path, suffix):
    values = np.array([[0, 1, 32896, 65535]], np.uint16)
    written = values.astype(np.int32) if suffix == "pgm" else values  # as Pillow 10 needs it
    Image.fromarray(written).save(path := tmp_path / f"a.{suffix}")
    inputs = Preprocessing((1, 4), (0.0,), (1.0,)).read(path)
    assert (inputs * 65535).round().flatten().tolist() == values[0].tolist()


def tiff(path, values, photometric, compressed=False):
    """16 bits, in one strip."""
    height, width, bands = values.shape
    strip = values.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: photometric}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: bands, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip)
    return path


@pytest.mark.parametrize("compressed", [False, True])
def test_a_tiff_may_have_white_as_zero_or_16_bit_colour(tmp_path, compressed):
    values = np.random.default_rng(0).integers(4096, size=(5, 9, 3))
    grey = values[..., :1]
    assert np.array_equal(read_image(tiff(tmp_path / "a.tif", grey, 0, compressed)), 65535 - grey)
    assert np.array_equal(read_image(tiff(tmp_path / "b.tif", values, 2, compressed)), values)


@pytest.mark.parametrize(
    ("colour_type", "colour"), [(2, [4095, 7, 300]), (4, [900]), (6, [4095, 7, 300])]
)
def test_12_bits_in_a_16_bit_png_are_read_in_full(tmp_path, colour_type, colour):
    values = [*colour, *colour] if colour_type == 2 else [*colour, 65535, *colour, 0]
    path = png(tmp_path / "a.png", 2, 1, 16, colour_type, struct.pack(f">{len(values)}H", *values))
    assert read_image(path).tolist() == [
        [colour, colour if colour_type == 2 else [65535] * len(colour)]
    ]


def swapped_profile():
    """sRGB with the primaries of red and green exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "tif")]
)
@pytest.mark.parametrize(
    ("profile", "expected"),
    [(swapped_profile(), (51, 204, 0)), (b"damaged", (204, 51, 0))],
    ids=["swapped", "damaged"],
)
def test_a_colour_profile_is_applied(tmp_path, mode, suffix, profile, expected):
    Image.new("RGB", (8, 8), (204, 51, 0)).convert(mode).save(
        path := tmp_path / f"a.{suffix}", icc_profile=profile
    )
    assert read_image(path).getpixel((3, 3)) == pytest.approx(expected, abs=3)


def test_a_phones_heic_is_read_upright():
    image = read_image(Path(__file__).parents[1] / "fixtures" / "rotated.heic")
    assert image.size == (32, 64)
    assert image.getpixel((16, 8)) == pytest.approx((200, 40, 40), abs=5)


def test_threads_leave_the_warnings_and_the_log_alone(tmp_path):
    def read(pause):
        with hushed():
            time.sleep(pause)  # the first to come is the first to leave
        read_image(tmp_path / "a.png")

    Image.fromarray(picture(0, size=(200, 200))).save(tmp_path / "a.png")
    before = list(warnings.filters), logging.root.manager.disable
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, [0] * 100 + [0.05, 0.1]))
    assert (warnings.filters, logging.root.manager.disable) == before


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
    assert Preprocessing((1, 2), (0.0,), (1.0,)).read(path).flatten().tolist() == pytest.approx(
        [1, 0]
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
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
