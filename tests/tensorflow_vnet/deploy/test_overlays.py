"""An overlay shows the tissue under its outlines."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from tensorflow_vnet.imaging import overlays
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.grey_scale import to_grey_levels
from tensorflow_vnet.imaging.label_map import LabelMap
from tests.tensorflow_vnet.scans import save

BAND = 20  # the rows of each tissue
DARK_GREY = 50


def draw_bands(*values):
    noise = np.random.default_rng(0).normal(0, 2, (BAND * len(values), 50))
    return np.repeat(values, BAND)[:, None] + noise


def measure_bands(plane, structures=()):
    return np.median(to_grey_levels(plane, structures).reshape(-1, BAND * plane.shape[1]), axis=1)


def test_a_view_without_air_shows_its_darker_tissues():
    fluid, grey_matter, _, white_matter = measure_bands(draw_bands(20, 55, 55, 100))
    assert fluid + DARK_GREY < grey_matter < white_matter - DARK_GREY


@pytest.mark.parametrize("padding", [-1000, -3024])
def test_air_and_padding_leave_the_scale_to_the_body(padding):
    plane = draw_bands(-1000, -1000, -1000, -100, 40, 200)
    plane[:BAND] = padding
    _, air, _, fat, muscle, bone = measure_bands(plane)
    assert air == 0
    assert DARK_GREY < fat < muscle - DARK_GREY < bone - 2 * DARK_GREY


@pytest.mark.parametrize("outlier", [1e9, -1e9, np.inf, np.nan])
def test_a_few_voxels_do_not_set_the_scale(outlier):
    plane = draw_bands(20, 55, 55, 100)
    expected = measure_bands(plane)
    plane[30, :5] = outlier
    assert measure_bands(plane)[1:] == pytest.approx(expected[1:], abs=40)


@pytest.mark.parametrize(("values", "expected"), [([7, 7], [0, 0]), ([0, 7], [0, 255])])
def test_a_plane_of_one_or_two_values(values, expected):
    assert to_grey_levels(np.array([values]), []).tolist() == [expected]


def test_a_structure_that_is_nearly_as_dark_as_air_is_not_black(tmp_path):
    voxels = np.random.default_rng(0).normal(-1000, 2, (30, 30, 30)).astype(np.float32)
    voxels[:10] += 1040  # the chest's wall
    lung = np.zeros(voxels.shape, np.uint8)
    lung[10:20, 10:20, 10:20] = 1
    voxels[lung > 0] += 200
    scan = volumes.read(save(tmp_path / "chest.nii", voxels))
    page = overlays.render_overlay(scan, ["background", "lung"], LabelMap.from_indices(lung, 2))
    image = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', page)[1])))
    centre_of_the_middle_slice = (image.width // 2, image.height // 2)
    assert image.convert("L").getpixel(centre_of_the_middle_slice) > 40
