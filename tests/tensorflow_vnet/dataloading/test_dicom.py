"""RTSTRUCT and DICOM SEG, read and written, and trees of series."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK
from matplotlib.path import Path as Polygon

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.imaging.files import dicom_seg, masks, polygons, search, signatures, volumes
from tensorflow_vnet.imaging.label_map import INSIDE
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.sequences import Channel
from tests.tensorflow_vnet.dicom_files import (
    AXIAL,
    CORONAL,
    box,
    position,
    write_rtstruct,
    write_series,
)
from tests.tensorflow_vnet.scans import indexed, labels_of

RANDOM = np.random.default_rng(0)
SCAN = RANDOM.integers(0, 900, (9, 7, 5))
GLAND = {"gland": box((1, 2, 1), (6, 5, 3))}


def test_a_polygon_holds_the_pixels_that_matplotlib_finds_in_it():
    centres = np.indices((20, 30)).reshape(2, -1).T
    for _ in range(20):
        angles = np.sort(RANDOM.uniform(0, 2 * np.pi, 12))
        corners = RANDOM.uniform(2, 18, (12, 1)) * np.c_[np.cos(angles), np.sin(angles)] + (10, 15)
        expected = Polygon(corners).contains_points(centres).reshape(20, 30)
        np.testing.assert_array_equal(polygons.fill(corners, (20, 30)), expected)


@pytest.mark.parametrize("sides", [AXIAL, CORONAL], ids=["axial", "coronal"])
def test_contours_have_holes_and_one_that_is_only_listed_is_unknown(tmp_path, sides):
    series = write_series(tmp_path, SCAN, sides=sides)
    ring = box((1, 2, 1), (6, 7, 3), sides) + box((2, 3, 2), (4, 5, 3), sides)
    path = write_rtstruct(tmp_path / "rt", series, {"Spinal_Cord": ring, "eye": []})
    scan, expected = volumes.read(tmp_path), np.zeros(SCAN.shape, bool)
    expected[1:6, 2:7, 1:3], expected[2:4, 3:5, 2] = True, False
    mask, _ = masks.read([path], scan, labels_of("spinalcord", "eye"))
    np.testing.assert_array_equal(scan.as_stored(scan.voxels[..., 0]), SCAN)
    np.testing.assert_array_equal(scan.as_stored(mask.is_inside(1)), expected)
    assert mask.is_unknown(2).all() and not mask.is_unknown(1).any()


def test_contours_of_another_series_or_between_slices_are_refused(tmp_path):
    own, other = (write_series(tmp_path / name, SCAN) for name in ("own", "other"))
    between = [[v for corner in ((0, 0), (4, 0), (4, 4)) for v in position((*corner, 1.5))]]
    for series, drawn, cause in (
        (other, GLAND, "another series"),
        (own, {"gland": between}, "slices"),
    ):
        path = write_rtstruct(tmp_path / "rt", series, drawn)
        with pytest.raises(UsageError, match=cause):
            masks.read([path], volumes.read(tmp_path / "own"), labels_of("gland"))


def test_a_tree_is_sorted_out_by_references_and_says_what_is_left(tmp_path):
    first, second, bare, twice = (
        write_series(tmp_path / "all", SCAN + n, f"p{n}") for n in range(4)
    )
    gone = write_series(tmp_path / "gone", SCAN)
    shutil.rmtree(tmp_path / "gone")
    drawn = [(second, GLAND), (first, GLAND), (first, {"Eye": box((0, 0, 0), (1, 1, 1))})]
    for name, (series, own) in enumerate([*drawn, (twice, GLAND), (twice, GLAND), (gone, GLAND)]):
        write_rtstruct(tmp_path / "rt" / str(name), series, own)
    shutil.copy(tmp_path / "rt" / "0", tmp_path / "rt" / "a copy")
    found = discovery.complete_task(layouts.read(Config(data=tmp_path)))
    assert found.labels.names[1:] == ("Eye", "gland") and found.modalities == ["MRI"]
    read = {case.name: cases.read_case(found, case) for case in found.cases}
    assert {
        name: (scan.voxels.min() - SCAN.min(), *mask.count_voxels_by_label()[1:])
        for name, (scan, mask) in read.items()
    } == {
        "p0_0": (0, 1, 30),
        "p1_0": (1, 0, 30),
    }
    notes = "\n".join(found.notes)
    for words in ("no RTSTRUCT or SEG, left out (1): p2_0", "draw, left out (1): p3_0", "rt/5"):
        assert words in notes
    assert bare.PatientID == "p2" and len(search.find_scans([tmp_path], [Channel("MRI")])[0]) == 4
    (one,) = search.find_scans([found.cases[0].image], [Channel("MRI")])[0].values()
    assert set(one.slices) == set(found.cases[0].slices)
    write_rtstruct(
        tmp_path / "rt" / "ct", write_series(tmp_path / "ct", SCAN, modality="CT"), GLAND
    )
    with pytest.raises(UsageError, match="Choose one with --modality"):
        layouts.read(Config(data=tmp_path))
    assert len(layouts.read(Config(data=tmp_path, modality="ct")).cases) == 1


@pytest.mark.parametrize("sides", [AXIAL, CORONAL], ids=["axial", "coronal"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_written_seg_has_the_mask_on_its_series_grid(tmp_path, sides, overlaps):
    series = write_series(tmp_path / "series", SCAN, sides=sides)
    scan, path = volumes.read(tmp_path / "series"), tmp_path / "mask.dcm"
    labels = Labels(
        ("background", "Rückenmark", "eye", "absent"), (0, 1, 5, 6), (1, 2, 3) * overlaps
    )
    parts, mask = (
        [SCAN > 600, (SCAN > 800) if overlaps else (SCAN < 100)],
        indexed(scan.voxels[..., 0] * 0, 4),
    )
    for label, part in enumerate(parts, start=1):
        mask.set(np.isin(scan.voxels[..., 0], SCAN[part]), label, INSIDE)
    path.write_bytes(dicom_seg.encode(mask, labels, scan))
    written = pydicom.dcmread(path)
    assert written.ReferencedSeriesSequence[0].SeriesInstanceUID == series.SeriesInstanceUID
    segments = [(one.SegmentLabel, one.SegmentAlgorithmType) for one in written.SegmentSequence]
    assert segments == [(name, "AUTOMATIC") for name in labels.names[1:]]
    found, places = np.zeros((2, *SCAN.shape), bool), [position((0, 0, z), sides) for z in range(5)]
    for frame, about in zip(
        written.pixel_array, written.PerFrameFunctionalGroupsSequence, strict=True
    ):
        z = places.index(list(about.PlanePositionSequence[0].ImagePositionPatient))
        found[about.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1, :, :, z] = frame.T
    np.testing.assert_array_equal(found, parts)
    back, _ = masks.read([path], scan, labels)
    np.testing.assert_array_equal(back.table[back.codes], mask.table[mask.codes])
    assert signatures.is_predicted_mask(path)


def test_a_real_seg_is_its_nrrd_twin_and_comes_back_through_itk(real_data, tmp_path):
    folder, labels = real_data / "clinical" / "dicom_seg", labels_of("Liver")
    scan = volumes.read(folder / "ct-3slice")
    mask, twin = (
        masks.read([folder / n], scan, labels)[0] for n in ("liver.dcm", "liver_seg.nrrd")
    )
    assert mask.codes.any() and np.array_equal(mask.codes, twin.codes)
    (tmp_path / "seg.dcm").write_bytes(dicom_seg.encode(mask, labels, scan))
    paths = (tmp_path / "seg.dcm", folder / "liver_seg.nrrd")
    ours, theirs = (SimpleITK.ReadImage(path) for path in paths)
    on_grid = SimpleITK.Resample(ours, theirs, interpolator=SimpleITK.sitkNearestNeighbor)
    np.testing.assert_array_equal(*(SimpleITK.GetArrayFromImage(i) > 0 for i in (on_grid, theirs)))


def test_real_structure_sets_make_tasks(real_data):
    found = discovery.complete_task(layouts.read(Config(data=real_data / "clinical" / "dicom_seg")))
    assert len(found.labels) == 7 and found.labels.are_regions and found.modalities == ["CT"]
    found = discovery.complete_task(
        layouts.read(Config(data=real_data / "clinical" / "dicom_rtstruct"))
    )
    scan, mask = cases.read_case(found, found.cases[0])
    contours = pydicom.dcmread(found.cases[0].mask).ROIContourSequence[0].ContourSequence
    outline, hole = (np.reshape(one.ContourData, (-1, 3)).T for one in contours)
    whole, lost = (abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y, _ in (outline, hole))
    assert mask.count_voxels_by_label()[1] * scan.spacing[:2].prod() == pytest.approx(
        whole - lost, rel=0.05
    )
