"""Headers, masks and series that could be misread are read rightly, or refused."""

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK

from common.errors import UsageError
from tensorflow_vnet.imaging.files import masks, reading, volumes
from tests.tensorflow_vnet.scans import labels_of, save

SCAN = np.random.default_rng(0).integers(0, 900, (10, 12, 8)).astype(np.int16)
MASK = np.zeros(SCAN.shape, np.uint8)
MASK[2:8, 3:9, 1:6], MASK[4:6, 4:6, 2:4] = 1, 2
LABELS = labels_of("liver", "lesion")


@pytest.fixture
def scan(tmp_path):
    return volumes.read(save(tmp_path / "scan.nii", SCAN))


@pytest.mark.parametrize("names", [("liver", "lesion"), ("lesion", "liver")])
def test_a_structure_inside_another_is_kept(tmp_path, scan, names):
    for name, part in {"liver": MASK > 0, "lesion": MASK == 2}.items():
        save(tmp_path / "organs" / f"{name}.nii", part.view(np.uint8))
    mask, mended = masks.read([tmp_path / "organs"], scan, labels_of(*names))
    np.testing.assert_array_equal(mask.codes == 1 + names.index("lesion"), MASK == 2)
    assert mended["overlap"] == 8


def test_cropped_and_one_hot_masks(tmp_path, scan):
    moved = nibabel.affines.from_matvec(np.eye(3), (2, 3, 1))
    one_hot = np.eye(3, dtype=np.uint8)[MASK]
    for values, affine in ((MASK[2:8, 3:9, 1:6], moved), (one_hot, None), (one_hot[..., 1:], None)):
        mask, _ = masks.read([save(tmp_path / "mask.nii", values, affine)], scan, LABELS)
        np.testing.assert_array_equal(mask.codes, MASK)


@pytest.mark.parametrize(
    ("steps", "cause"), [((1, 1, 1), None), ((2, 2, 2), "pixdim"), ((-1.5, 1.5, 10), "mirror")]
)
def test_an_sform_that_disagrees_with_the_qform(tmp_path, steps, cause):
    header = nibabel.Nifti1Image(SCAN, None).header
    header.set_qform(np.diag([1.5, 1.5, 10, 1]), 1)
    header.set_sform(np.diag([*steps, 1]), 2)
    nibabel.save(nibabel.Nifti1Image(SCAN, None, header), path := tmp_path / "scan.nii")
    if cause:
        with pytest.raises(UsageError, match=cause):
            volumes.read(path)
    else:
        assert volumes.read(path).spacing.tolist() == [1.5, 1.5, 10]
        assert volumes.read(path, is_literal=True).spacing.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("unit", "millimetres"), [("cm", 10), ("microns", 0.001), ("mm", 1)])
def test_nrrds_unit_of_length(tmp_path, unit, millimetres):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(SCAN), path := tmp_path / "scan.nrrd")
    line = f'\nspace units: "{unit}" "{unit}" "{unit}"\nkinds:'.encode()
    path.write_bytes(path.read_bytes().replace(b"\nkinds:", line, 1))
    assert volumes.read(path).spacing == pytest.approx([millimetres] * 3)


def dataset(**values):
    made = pydicom.Dataset()
    made.update(values)
    return made


def write_frames(folder, order):
    """One enhanced CT file, in which each frame has another intercept."""
    file = dataset(SOPClassUID=pydicom.uid.EnhancedCTImageStorage, SeriesInstanceUID="1.2")
    file.set_pixel_data(np.stack([SCAN[..., z].T - z for z in order]), "MONOCHROME2", 16)
    file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.7, 0.5]
    file.PerFrameFunctionalGroupsSequence = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, 3 * z])],
            PixelValueTransformationSequence=[dataset(RescaleSlope=1, RescaleIntercept=z)],
        )
        for z in order
    ]
    file.save_as(folder / "ct.dcm", enforce_file_format=True)


def test_frames_are_ordered_and_rescaled_and_contours_beside_them_passed_over(tmp_path):
    write_frames(tmp_path, [3, 0, 7, 1, 2, 6, 5, 4])
    contours = dataset(SOPClassUID=pydicom.uid.RTStructureSetStorage, SOPInstanceUID="1.3")
    contours.save_as(tmp_path / "rs.dcm", implicit_vr=True, enforce_file_format=True)
    scan = volumes.read(tmp_path)
    np.testing.assert_array_equal(scan.voxels[..., 0], SCAN[::-1, ::-1])
    assert scan.spacing == pytest.approx([0.5, 0.7, 3])
    for order, cause in (([0, 1, 2, 4, 5], "missing"), ([0, 0, 1, 1], "two echoes")):
        write_frames(tmp_path, order)
        with pytest.raises(UsageError, match=cause):
            volumes.read(tmp_path)


@pytest.mark.parametrize("offset", [0, 1024])
def test_a_ct_is_read_in_hounsfield_units(tmp_path, offset):
    values = np.where(MASK, 40, -1000).astype(np.int16) + SCAN // 50
    path = save(tmp_path / "ct.nii", values + np.int16(offset))
    np.testing.assert_array_equal(
        reading.read_scan(reading.Source(path), ["CT"]).voxels[..., 0], values
    )
    assert reading.read_scan(reading.Source(path), ["MRI"]).voxels.min() == values.min() + offset
