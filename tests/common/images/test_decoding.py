import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from common.errors import UsageError
from common.images.reading import decoding
from common.images.reading.pixels import Reading
from tests.limits import refusal

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as stored:
        assert np.array_equal(decoding.decode(tmp_path / "a.jpg"), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_whatever_the_name(tmp_path, kind):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.jpg", kind)
    assert np.array_equal(decoding.decode(tmp_path / "a.jpg"), PIXELS[..., [0, 0, 0]])


def test_alpha_is_shown_on_white_or_dropped(tmp_path):
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save(tmp_path / "a.png")
    share = PIXELS[..., :1] / 255
    shown = np.asarray(decoding.decode(tmp_path / "a.png", Reading(alpha="white")))
    assert np.abs(shown - (PIXELS * share + 255 * (1 - share))).max() <= 1
    assert np.array_equal(decoding.decode(tmp_path / "a.png", Reading(alpha="drop")), PIXELS)


@pytest.mark.parametrize(("ink", "channels"), [(0, 3), (255, 3), (0, 1)])
def test_a_drawing_in_the_alpha_channel_is_dark_on_white(tmp_path, ink, channels):
    strokes = np.dstack([np.full_like(PIXELS[..., :channels], ink), 255 - PIXELS[..., 0]])
    Image.fromarray(strokes).save(tmp_path / "a.png")
    assert np.array_equal(decoding.decode(tmp_path / "a.png"), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("suffix", [".avif", ".heic"])
def test_phone_photos(tmp_path, suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    Image.new("RGB", (64, 48), (200, 60, 20)).save(tmp_path / f"a{suffix}", quality=95)
    photo = decoding.decode(tmp_path / f"a{suffix}")
    assert suffix in decoding.EXTENSIONS and photo.size == (64, 48)
    assert photo.getpixel((9, 9)) == pytest.approx((200, 60, 20), abs=4)


@pytest.mark.parametrize(
    ("form", "dtype", "white"),
    [
        ("png", "u2", 4095),
        ("grey", "u2", 4095),
        ({}, "u2", 1023),
        ({"compression": "lzw", "byteorder": ">"}, "u2", 1023),
        ({}, "f4", 1),
        ({"compression": "jpeg2000"}, "u1", 255),
    ],
)
def test_deep_pixels_are_scaled_by_their_range(tmp_path, form, dtype, white):
    tifffile, codecs = pytest.importorskip("tifffile"), pytest.importorskip("imagecodecs")
    values, file = PIXELS * (white / 255), tmp_path / "a"
    values = (values if dtype == "f4" else values.round()).astype(dtype)
    if isinstance(form, dict):
        tifffile.imwrite(file, values, photometric="rgb", **form)
    else:
        file.write_bytes(codecs.png_encode(values if form == "png" else values[..., 0].copy()))
    expected = PIXELS[..., [0, 0, 0]] if form == "grey" else PIXELS
    assert np.array_equal(decoding.decode(file, Reading(pixel_range=(0, white))), expected)
    if dtype == "f4":
        with pytest.raises(UsageError, match=r"a TIFF of floats, from .* --pixel-range"):
            decoding.decode(file)


def test_a_small_gif_with_a_huge_frame_is_refused_in_little_memory(tmp_path):
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0) + bytes(6)
    restores_background = b"\x21\xf9\x04\x08\0\0\0\0"
    frame = b"," + struct.pack("<HHHHB", 0, 0, 65535, 65535, 0) + b"\x02\x02\x44\x01\0;"
    (tmp_path / "a.gif").write_bytes(screen + restores_background + frame)
    assert "over the limit of 250" in refusal(
        "common.images.reading.decoding", "decode", tmp_path / "a.gif"
    )


def test_the_pixel_limit_is_checked_from_the_header(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 20000, 20000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UsageError, match=r"a\.png: it is over the limit of 250 megapixels"):
        decoding.decode(tmp_path / "a.png")


def test_every_unreadable_file_is_found(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "good.png")
    Image.fromarray(PIXELS[..., 0].astype(np.float32)).save(tmp_path / "float.tif")
    (tmp_path / "text.jpg").write_text("<html>")
    (tmp_path / "link.jpg").symlink_to("gone")
    paths = [tmp_path / name for name in ("text.jpg", "good.png", "link.jpg", "float.tif")]
    assert list(decoding.find_unreadable(paths, threads=2)) == [0, 2, 3]


@pytest.mark.parametrize("alpha", [0, PIXELS[..., 0] // 2], ids=["empty", "another band"])
def test_an_alpha_channel_that_is_no_transparency_erases_nothing(tmp_path, alpha):
    Image.fromarray(np.dstack([PIXELS, np.full((6, 9), alpha, np.uint8)])).save(tmp_path / "a.png")
    assert np.array_equal(decoding.decode(tmp_path / "a.png"), PIXELS)


def test_a_cut_out_is_shown_on_white(tmp_path):
    Image.fromarray(np.dstack([PIXELS, np.eye(6, 9, dtype=np.uint8) * 255])).save(
        tmp_path / "a.png"
    )
    assert np.array_equal(
        decoding.decode(tmp_path / "a.png"), np.where(np.eye(6, 9)[..., None], PIXELS, 255)
    )


def test_a_deep_tiff_in_which_zero_is_white_and_a_png_with_a_large_profile(tmp_path):
    inverted = (255 - PIXELS[..., 0]).astype(np.uint16) * 257
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", inverted, photometric="miniswhite")
    assert np.array_equal(decoding.decode(tmp_path / "a.tif"), PIXELS[..., [0, 0, 0]])
    Image.fromarray(PIXELS).save(tmp_path / "a.png", icc_profile=bytes(3 << 20))
    assert np.array_equal(decoding.decode(tmp_path / "a.png"), PIXELS)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_an_upright_image_no_longer_asks_to_be_turned(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / name, exif=exif)
    upright = decoding.decode(tmp_path / name)
    assert upright.size == (6, 9) and 0x0112 not in upright.getexif()
