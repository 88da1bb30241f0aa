"""Contours as planning systems and tracing tools store them, against the masks that they mean."""

import json
from pathlib import Path

import numpy as np
import pydicom
import pytest

from common import upgrade
from common.errors import UsageError
from common.run import resuming
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.dataloading.auto import survey
from tensorflow_vnet.imaging.files import masks, profiles, volumes
from tests.tensorflow_vnet.dicom_files import (
    AXIAL,
    CORONAL,
    box,
    position,
    write_rtstruct,
    write_series,
)
from tests.tensorflow_vnet.scans import labels_of

SHAPE = (16, 14, 20)
VOXELS = np.random.default_rng(0).integers(0, 900, SHAPE)
LARGE = (1, 1, 2), (13, 12, 4)
INNER = (3, 3, 2), (10, 9, 4)
INNERMOST = (5, 5, 2), (7, 7, 4)
CROSSING = (8, 6, 2), (15, 13, 4)
ALONG_AN_EDGE = (1, 3, 2), (6, 9, 4)


def solid(start, stop):
    voxels = np.zeros(SHAPE, bool)
    voxels[tuple(map(slice, start, stop))] = True
    return voxels


def through(points, z, sides=AXIAL):
    return [value for point in points for value in position((*point, z), sides)]


def backwards(contours):
    return [np.reshape(contour, (-1, 3))[::-1].ravel().tolist() for contour in contours]


def on_slices(slices, start=(2, 2), stop=(8, 8)):
    return [contour for z in slices for contour in box((*start, z), (*stop, z + 1))]


@pytest.fixture
def read(tmp_path):
    """Returns the voxels that some contours give, and what was mended."""

    def read(contours, others=(), sides=AXIAL, **options):
        series = write_series(tmp_path / "series", VOXELS, sides=sides)
        structures = {"gland": contours, "other": others}
        path = write_rtstruct(tmp_path / "rt", series, structures, **options)
        scan = volumes.read(tmp_path / "series")
        mask, mended = masks.read([path], scan, labels_of("gland"))
        return scan.as_stored(mask.is_inside(1)), mended

    return read


@pytest.mark.parametrize(
    ("contours", "expected"),
    [
        (box(*LARGE) * 2, solid(*LARGE)),
        (box(*LARGE) + backwards(box(*LARGE)), solid(*LARGE)),
        (box(*LARGE) + box((1.01, 1.01, 2), (12.99, 11.99, 4)), solid(*LARGE)),
        (box(*LARGE) + box(*CROSSING), solid(*LARGE) | solid(*CROSSING)),
        (box(*LARGE) + box(*ALONG_AN_EDGE), solid(*LARGE)),
        ((box(*INNER) + box(*LARGE)) * 2, solid(*LARGE) & ~solid(*INNER)),
        (
            box(*INNERMOST) + box(*LARGE) + box(*INNER),
            solid(*LARGE) & ~solid(*INNER) | solid(*INNERMOST),
        ),
        (
            box(*LARGE) + box(*INNER) + box(*CROSSING),
            solid(*LARGE) & ~solid(*INNER) | solid(*CROSSING),
        ),
    ],
    ids=["twice", "reversed", "rounded", "overlap", "edge", "ring twice", "island", "over a hole"],
)
def test_contours_are_joined_and_holes_stay_holes(read, contours, expected):
    np.testing.assert_array_equal(read(contours)[0], expected)


def test_xor_contours_lose_their_overlap(read):
    voxels, _ = read(box(*LARGE) + box(*CROSSING), kind="CLOSEDPLANAR_XOR")
    np.testing.assert_array_equal(voxels, solid(*LARGE) ^ solid(*CROSSING))


@pytest.mark.parametrize("sides", [AXIAL, CORONAL], ids=["axial", "coronal"])
def test_the_pixels_on_a_traced_border_are_inside(read, sides):
    square = [(2, 2), (2, 8), (8, 8), (8, 2)]
    around_hole = [(4, 3), (6, 3), (7, 4), (7, 6), (6, 7), (4, 7), (3, 6), (3, 4)]
    thin_ring = [(5, 4), (4, 5), (5, 6), (6, 5)]
    contours = [through(points, 1, sides) for points in (square, around_hole, [(5, 5)])]
    contours += [through(points, 9, sides) for points in (thin_ring, thin_ring[::-1])]
    contours += [through([(10, 3), (13, 6)], 9, sides)]
    expected = solid((2, 2, 1), (9, 9, 2)) & ~solid((4, 4, 1), (7, 7, 2))
    expected[5, 5, 1] = True
    for x, y in (*thin_ring, (10, 3), (11, 4), (12, 5), (13, 6)):
        expected[x, y, 9] = True
    np.testing.assert_array_equal(read(contours, sides=sides)[0], expected)


@pytest.mark.parametrize(
    ("drawn", "others", "expected"),
    [
        ([2, 4, 6, 8], [], range(2, 9)),
        ([2, 5, 8, 9], range(20), range(2, 10)),
        ([1, 3, 5, 11, 13], [], [*range(1, 6), 11, 12, 13]),
        ([4, 6], range(0, 20, 2), [4, 5, 6]),
        ([1, 2, 3, 4, 6, 8, 10, 11, 12], [], range(1, 13)),
        # Separate lesions
        ([4, 6], range(20), [4, 6]),
        ([2, 3, 4, 6, 7, 8], [], [2, 3, 4, 6, 7, 8]),
        ([1, 2, 3, 5, 7, 8, 9], [], [1, 2, 3, 5, 7, 8, 9]),
        ([1, 4, 15], [], [1, 4, 15]),
    ],
    ids=str,
)
def test_skipped_slices_are_filled_in_and_true_gaps_are_not(read, drawn, others, expected):
    voxels, mended = read(on_slices(drawn), on_slices(others))
    assert voxels.sum((0, 1)).tolist() == [36 * (z in expected) for z in range(SHAPE[2])]
    assert mended["skipped slices"] == len(expected) - len(drawn)


def test_lesions_that_lie_apart_in_their_slices_are_not_joined(read):
    voxels, _ = read(on_slices([2, 6, 10]) + on_slices([4, 8], (10, 10), (13, 13)))
    assert np.flatnonzero(voxels.any((0, 1))).tolist() == [2, 4, 6, 8, 10]


def test_a_ball_on_every_second_slice_comes_back_round(read):
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    contours = [through(7 + circle * np.sqrt(36 - (z - 9) ** 2), z) for z in range(4, 15, 2)]
    ball = np.linalg.norm(np.indices(SHAPE).T - (7, 7, 9), axis=-1).T < 6
    voxels, _ = read(contours)
    assert 2 * (voxels & ball).sum() / (voxels.sum() + ball.sum()) > 0.95


@pytest.mark.filterwarnings("ignore:.*exceeds the size of 64 kByte")
def test_a_contour_of_4000_points_is_read(read, tmp_path):
    corners = np.array([(0.5, 0.5), (12.5, 0.5), (12.5, 11.5), (0.5, 11.5), (0.5, 0.5)])
    points = np.concatenate([np.linspace(*corners[n : n + 2], 1000) for n in range(4)])
    voxels, _ = read([through(points, 2)])
    stored = pydicom.dcmread(tmp_path / "rt").ROIContourSequence[1].ContourSequence[0]
    assert stored["ContourData"].VR == "UN"
    np.testing.assert_array_equal(voxels, solid((1, 1, 2), (13, 12, 3)))


def test_contours_on_slices_that_the_series_lacks_are_reported(read):
    voxels, mended = read(on_slices(range(17, 23)))
    np.testing.assert_array_equal(voxels, solid((2, 2, 17), (8, 8, 20)))
    assert "3 contours lie on slices that the scan lacks" in profiles.describe_mending([mended])[0]


def test_a_structure_beyond_the_series_is_refused(read):
    with pytest.raises(UsageError, match="outside the scan"):
        read(on_slices([21, 22]))


def test_a_stored_run_keeps_its_masks_and_the_cache_keeps_them_from_a_new_run(tmp_path):
    series = write_series(tmp_path / "series", VOXELS)
    write_rtstruct(tmp_path / "rt", series, {"gland": box(*LARGE) + box(*INNERMOST) * 2})

    def count_voxels(stored_settings):
        config = resuming.restore_settings(Config(data=tmp_path), stored_settings, ())
        task = cases.add_digests(discovery.complete_task(layouts.read(config)))
        (measures,) = survey.survey(config, task, task.cases, print, show_progress=False).measures
        return round(measures.labels[0][survey.VOLUME] * 1000 / np.prod(measures.spacing))

    stored = Path(__file__).parents[2] / "common/stored/tensorflow_vnet/checkpoint/manifest.json"
    manifest = json.loads(stored.read_text())
    assert count_voxels(upgrade.upgrade_manifest(manifest, 2)["settings"]) == solid(*LARGE).sum()
    manifest["settings"]["dicom_rules"] = Config.dicom_rules
    ring = solid(*LARGE) & ~solid(*INNERMOST)
    assert count_voxels(upgrade.upgrade_manifest(manifest, 2)["settings"]) == ring.sum()
