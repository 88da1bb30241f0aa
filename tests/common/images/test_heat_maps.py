"""Peaks and overlays, against places that are known."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.errors import UsageError
from common.images.results import heat_maps, overlay_files
from common.images.splits import Split
from common.images.transform import Transform

WHOLE = Transform(32, "whole", 32, [0] * 3, [1] * 3)
CROP = Transform(32, "resize_then_crop", 40, [0] * 3, [1] * 3)


def hot(row, column, shape=(4, 4)):
    heat_map = np.full(shape, -3, np.float32)
    heat_map[row, column] = 2
    return heat_map


@pytest.mark.parametrize("transform", [WHOLE, CROP, replace(WHOLE, rectangle=[16, 64])])
@pytest.mark.parametrize("size", [(400, 200), (150, 310)])
def test_the_peak_is_where_the_network_saw_it(transform, size):
    x, y = size[0] * 6 // 10, size[1] * 4 // 10
    image = Image.new("RGB", size)
    image.paste("white", (x - 5, y - 5, x + 5, y + 5))
    brightness = transform.view(image)[..., 0]  # a map with a patch for each pixel
    tolerance = max(np.divide(size[::-1], brightness.shape)) / 2 + 1
    assert heat_maps.find_peak(brightness, transform, size) == pytest.approx([x, y], abs=tolerance)


def test_a_peak_in_a_black_bar_stays_in_the_image():
    by_height = replace(CROP, resize_side="height")
    assert heat_maps.find_peak(hot(0, 0), by_height, (10, 100))[0] == 0
    assert heat_maps.find_peak(hot(0, 3), by_height, (10, 100))[0] == 9


def test_the_overlay_is_red_at_the_peak_and_clear_elsewhere():
    image = Image.new("RGB", (400, 300), "grey")
    overlay = heat_maps.draw_overlay(image, hot(0, 3), WHOLE)
    red, green, _blue = overlay.getpixel(heat_maps.find_peak(hot(0, 3), WHOLE, image.size))
    assert red > 170 and green < 70
    assert overlay.getpixel((50, 250)) == image.getpixel((50, 250))
    assert heat_maps.draw_overlay(image, np.ones((1, 1)), WHOLE).tobytes() == image.tobytes()


def test_each_image_gets_its_own_overlay_and_an_edited_one_is_kept(tmp_path):
    files = [tmp_path / name for name in ("a/x.png", "a/x.jpg", "b/x.png")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 20)).save(file)
    images = Split(Path(), list(map(str, files)), np.zeros(3, np.int64))
    overlays = overlay_files.OverlayFiles(tmp_path, images)
    written = [Path(overlays.write(item, hot(1, 0), WHOLE)["overlay"]) for item in range(3)]
    names = [str(path.relative_to(tmp_path / "heat-maps")) for path in written]
    assert names == ["a/x.png.jpg", "a/x.jpg.jpg", "b/x.png.jpg"]
    assert overlay_files.drop_overlays(files + written, tmp_path) == files

    written[0].write_bytes(b"with my notes")
    assert overlay_files.drop_overlays(written, tmp_path) == written[:1]
    with pytest.raises(UsageError, match="may hold your work"):
        overlay_files.OverlayFiles(tmp_path, images)


def test_a_sure_answer_shows_its_class_and_a_narrow_pass_shows_the_likeliest_defect():
    sound = hot(0, 0) / 5 + 10  # a class's level over the whole image says nothing about a place
    maps = np.stack([sound, hot(0, 3)])
    assert heat_maps.merge_classes(maps, np.array([9.0, 0.0])).argmax() == 0
    assert heat_maps.merge_classes(maps, np.array([1.0, 0.0])).argmax() == 3
