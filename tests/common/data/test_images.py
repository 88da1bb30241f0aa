import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from common.data import images
from common.errors import UsageError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as stored:
        assert np.array_equal(images.decode(tmp_path / "a.jpg"), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_whatever_the_name(tmp_path, kind):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.jpg", kind)
    assert np.array_equal(images.decode(tmp_path / "a.jpg"), PIXELS[..., [0, 0, 0]])


def test_alpha_is_dropped(tmp_path):
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save(tmp_path / "a.png")
    assert np.array_equal(images.decode(tmp_path / "a.png"), PIXELS)


def test_the_pixel_limit_is_checked_from_the_header(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 20000, 20000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UsageError, match=r"a\.png: 20000 x 20000 is over the limit"):
        images.decode(tmp_path / "a.png")


def test_every_unreadable_file_is_found(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "good.png")
    Image.fromarray(PIXELS[..., 0].astype(np.float32)).save(tmp_path / "float.tif")
    (tmp_path / "text.jpg").write_text("<html>")
    (tmp_path / "link.jpg").symlink_to("gone")
    paths = [tmp_path / name for name in ("text.jpg", "good.png", "link.jpg", "float.tif")]
    assert list(images.find_unreadable(paths, threads=2)) == [0, 2, 3]
