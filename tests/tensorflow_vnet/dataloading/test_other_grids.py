"""Channels on other grids, series with two slice distances, and compressed frames."""

import locale

import numpy as np
import pydicom
import pytest
import SimpleITK
from scipy import ndimage

from common.errors import UsageError
from tensorflow_vnet.imaging.files import (
    dicom_rtstruct,
    dicom_seg,
    masks,
    reading,
    slice_gaps,
    volumes,
)
from tensorflow_vnet.imaging.files.reading import Rules, Source
from tests.tensorflow_vnet.dicom_files import (
    AXIAL,
    CORONAL,
    box,
    item,
    write_rtstruct,
    write_series,
)
from tests.tensorflow_vnet.scans import labels_of, save

FINE = np.diag([2.0, 2.0, 2.0, 1.0])
SHAPE = (40, 40, 30)
TISSUE = ndimage.zoom(np.random.default_rng(0).normal(0, 100, (8, 8, 6)), 5).astype(np.float32)


def coarse_affine(shift_mm=0):
    """The grid of blocks of 2 x 2 x 2 voxels of FINE."""
    affine = FINE @ np.diag([2, 2, 2, 1])
    affine[:3, 3] = (1 + shift_mm, 1, 1)
    return affine


def read_pair(tmp_path, second, affine, rules=Rules()):
    first = save(tmp_path / "first.nii", TISSUE, FINE)
    later = save(tmp_path / "second.nii", second.astype(np.float32), affine)
    return reading.read_scan(Source(first, (later,)), ["T1", "T2"], rules)


def test_a_channel_on_a_turned_and_coarser_grid_is_resampled_as_by_simpleitk(tmp_path):
    turn = np.eye(4)
    turn[:2, :2] = [[np.cos(0.2), -np.sin(0.2)], [np.sin(0.2), np.cos(0.2)]]
    affine = turn @ np.array([[0, 3.1, 0, 4], [-4.3, 0, 0, 70], [0, 0, 5.2, 3], [0, 0, 0, 1]])
    second = -ndimage.affine_transform(TISSUE, np.linalg.solve(FINE, affine), 0, (17, 24, 10))
    scan = read_pair(tmp_path, second, affine)
    moving, fixed = (SimpleITK.ReadImage(tmp_path / f"{name}.nii") for name in ("second", "first"))
    expected = SimpleITK.Resample(moving, fixed, defaultPixelValue=float(second.min()))
    np.testing.assert_allclose(
        scan.voxels[..., 1], SimpleITK.GetArrayFromImage(expected).T, atol=0.01
    )
    np.testing.assert_array_equal(scan.voxels[..., 0], TISSUE)


@pytest.mark.parametrize(
    ("affine", "cause"),
    [
        (coarse_affine(3), None),
        (coarse_affine(20), "shift of about 20 mm.*--assume-aligned"),
        (coarse_affine(60), r"only 2\d% of the smaller"),
        (np.eye(4), "does not say where it lies"),
    ],
)
def test_a_channel_that_lies_elsewhere_is_refused(tmp_path, affine, cause):
    blocks = -TISSUE.reshape(20, 2, 20, 2, 15, 2).mean((1, 3, 5))
    if cause:
        with pytest.raises(UsageError, match=f"not aligned.*{cause}"):
            read_pair(tmp_path, blocks, affine)
    scan = read_pair(tmp_path, blocks, affine, Rules(assume_aligned=bool(cause)))
    assert scan.voxels.shape == (*SHAPE, 2)


def test_a_channel_that_shares_nothing_with_the_first_is_not_taken_for_shifted(tmp_path):
    noise = np.random.default_rng(1).normal(size=(20, 20, 15))
    assert read_pair(tmp_path, noise, coarse_affine()).mended == {"resampled channels": 1}


def test_series_in_two_frames_of_reference_are_refused_even_on_one_grid(tmp_path):
    for name in "ab":
        write_series(tmp_path / name, TISSUE[:6, :5, :4])
    source = Source(tmp_path / "a", later_series=(tuple((tmp_path / "b").iterdir()),))
    with pytest.raises(UsageError, match=r"frames of reference differ.*--assume-aligned"):
        reading.read_scan(source, ["T1", "T2"])
    assert reading.read_scan(source, ["T1", "T2"], Rules(assume_aligned=True)).shape == (6, 5, 4)


@pytest.mark.parametrize(
    "gaps",
    [(2, 2, 2, 4, 2, 2, 2), (2, 2, 2, 4, 4, 2, 2, 2), (2, 2, 2, 2, 4), (2, 2, 2, 9, 5, 5, 5)],
)
def test_lost_slices_are_not_taken_for_a_second_distance(gaps):
    with pytest.raises(ValueError, match="as when one is missing"):
        slice_gaps.lay_out(np.array(gaps, float))


@pytest.mark.parametrize("sides", [AXIAL, CORONAL], ids=["axial", "coronal"])
def test_a_series_with_two_slice_distances_keeps_its_values_and_contours_in_place(tmp_path, sides):
    levels = [-0.3, 2.4, 5.1, 7.8, 9, 10, 11, 12]
    ramp = np.broadcast_to(np.rint(np.multiply(levels, 100)), (6, 5, 8))
    series = write_series(tmp_path / "series", ramp, sides=sides, levels=levels)
    scan = volumes.read(tmp_path / "series")
    np.testing.assert_allclose(
        scan.as_stored(scan.voxels)[0, 0, :, 0], np.arange(13) * 100, atol=0.1
    )
    assert sorted(scan.spacing) == pytest.approx([1, 1.2, 1.25])

    outline = np.reshape(box((1, 2, 0), (4, 4, 1), sides), (4, 3))
    step = np.reshape(box((1, 2, 1), (4, 4, 2), sides), (4, 3)) - outline
    drawn = [(outline + level * step).round(4).ravel().tolist() for level in levels[2:6]]
    labels = labels_of("gland")
    mask, _ = masks.read([write_rtstruct(tmp_path / "rt", series, {"gland": drawn})], scan, labels)
    expected = np.zeros((6, 5, 13))
    expected[1:4, 2:4, 4:11] = 1  # plane 4 is nearer to the slice at 5.1 than to that at 2.4
    np.testing.assert_array_equal(scan.as_stored(mask.codes), expected)

    for writer in (dicom_rtstruct, dicom_seg):
        (tmp_path / "written").write_bytes(writer.encode(mask, labels, scan))
        back, _ = masks.read([tmp_path / "written"], scan, labels)
        np.testing.assert_array_equal(back.codes, mask.codes)
    assert pydicom.dcmread(tmp_path / "written").NumberOfFrames == 4


def test_frames_in_lossless_jpeg_are_each_rescaled(tmp_path):
    stored = np.random.default_rng(0).integers(-900, 900, (4, 16, 12), np.int16)
    before = locale.setlocale(locale.LC_ALL)
    writer = SimpleITK.ImageFileWriter()
    writer.SetFileName(str(tmp_path / "ct.dcm"))
    writer.SetImageIO("GDCMImageIO")
    writer.UseCompressionOn()
    writer.SetCompressor("JPEG")
    writer.Execute(SimpleITK.GetImageFromArray(stored.view(np.uint16)))
    locale.setlocale(locale.LC_ALL, before)  # the DICOM writer resets it
    file = pydicom.dcmread(tmp_path / "ct.dcm")
    assert file.file_meta.TransferSyntaxUID == pydicom.uid.JPEGLosslessSV1
    file.PixelRepresentation = 1
    file.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    file.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, -3 * z])],
            PixelValueTransformationSequence=[item(RescaleSlope=z + 0.5, RescaleIntercept=z)],
        )
        for z in range(4)
    ]
    file.save_as(tmp_path / "ct.dcm")
    scan = volumes.read(tmp_path)
    expected = stored.T * (np.arange(4) + 0.5) + np.arange(4)
    np.testing.assert_array_equal(scan.as_stored(scan.voxels)[..., 0], expected[..., ::-1])
