"""Our decoding has limits of its own, and leaves those of a program that hosts it alone."""

import io
import logging
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from common.images.reading import decoding, isolation
from tests.contract.driver import ROOT

HOST = """
import logging, pathlib, sys, warnings
import numpy, onnxruntime
from PIL import Image, ImageFile, PngImagePlugin

def state():
    Image.init()
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES
    logs = logging.getLogger("tifffile").level, logging.root.level, list(logging.root.handlers)
    return limits, logs, list(warnings.filters), set(Image.OPEN)

before = state()
from common.deploy.classifier import Classifier, decoding
assert decoding.decode(pathlib.Path(sys.argv[1])).size == (64, 48)
assert state() == before
"""
BROKEN_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01"


def test_importing_the_classifier_and_decoding_change_nothing_for_the_host(tmp_path):
    heif = pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 48)))
    heif.save(tmp_path / "a.heic")
    subprocess.run([sys.executable, "-c", HOST, tmp_path / "a.heic"], cwd=ROOT, check=True)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "gif", "webp"])
def test_each_side_has_its_own_limit_at_the_same_time(tmp_path, monkeypatch, suffix):
    Image.new("RGB", (40, 30)).save(path := tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(decoding.decode, path).result().size == (40, 30)
        with decoding.open_stored(path), pytest.raises(Image.DecompressionBombError):
            other_thread.submit(Image.open, io.BytesIO(path.read_bytes())).result()


def test_our_limit_holds_where_the_host_has_none(tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "a.bmp")
    content = path.read_bytes()
    path.write_bytes(content[:18] + struct.pack("<ii", 16_000, 16_000) + content[26:])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert "limit of 250 megapixels" in decoding.find_unreadable([path], threads=2)[0]


def test_only_the_host_is_warned_of_broken_metadata(tmp_path):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "a.jpg", exif=BROKEN_EXIF)
    with warnings.catch_warnings(action="error"):
        assert decoding.decode(path).size == (4, 4)
    with pytest.warns(UserWarning, match="EXIF") as caught, Image.open(path) as image:
        image.getexif()
    assert caught[0].filename.endswith("TiffImagePlugin.py")


def test_only_the_host_gets_the_log_of_tifffile(caplog):
    caplog.set_level(logging.WARNING)  # an app's tests in this process may have disabled logging
    with isolation.apply_our_settings():
        logging.getLogger("tifffile").warning("ours")
    logging.getLogger("tifffile").warning("the host's")
    assert caplog.messages == ["the host's"]
