"""A prediction that nobody has corrected is never scored as truth."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from common import editable_files
from common.data.seen import Seen
from common.errors import UsageError
from tensorflow_vnet import arguments
from tensorflow_vnet.commands import check_data
from tensorflow_vnet.dataloading import uncorrected
from tensorflow_vnet.imaging.files import nifti, signatures, volumes
from tests.tensorflow_vnet.dataloading.test_hold_out import read_task, scored, sides
from tests.tensorflow_vnet.scans import save, write_cases

TURNED = np.array([[0, -1, 0, 9], [0, 0, 2, 0], [-1, 0, 0, 5], [0, 0, 0, 1.0]])


def predict(scan_path, mask_path):
    scan = volumes.read(scan_path)
    mask = (scan.voxels[..., 0] > 550).astype(np.uint8)
    editable_files.write(mask_path, volumes.encode_mask_as(mask_path.name, mask, scan))
    return mask_path


@pytest.fixture
def scan(tmp_path):
    voxels = np.random.default_rng(0).integers(0, 1000, (5, 6, 7), np.int16)
    return save(tmp_path / "scan.nii.gz", voxels, TURNED)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_copy_is_known_until_one_voxel_is_edited(scan, tmp_path, suffix):
    predicted = predict(scan, tmp_path / "predictions" / f"mask{suffix}")
    copy = shutil.copy(predicted, tmp_path / f"renamed{suffix}")
    assert uncorrected.is_uncorrected(copy)
    assert uncorrected.is_uncorrected(predicted.parent)  # as a folder of organs

    image = SimpleITK.Cast(SimpleITK.ReadImage(copy), SimpleITK.sitkInt16)
    image.SetMetaData("written_by", signatures.read(copy))
    image.SetMetaData("ITK_FileNotes", signatures.read(copy))
    SimpleITK.WriteImage(image, copy)
    assert uncorrected.is_uncorrected(copy)  # saved again, in another type

    image[1, 2, 3] = 1 - image[1, 2, 3]
    SimpleITK.WriteImage(image, copy)
    assert signatures.is_predicted_mask(copy) and not uncorrected.is_uncorrected(copy)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("colours", [{}, {1: "#ff0000", 2: "#00ff00"}])
def test_an_images_mask_is_known_too(tmp_path, suffix, colours):
    pixels = np.random.default_rng(0).integers(0, 3, (6, 9), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "scan.png")
    scan = volumes.read(tmp_path / "scan.png")
    path = tmp_path / f"mask{suffix}"
    mask = scan.voxels[..., 0].astype(np.uint8)
    path.write_bytes(volumes.encode_mask_as_image(path.name, mask, scan, colours))
    assert uncorrected.is_uncorrected(path)


def test_drawn_masks_are_truth_and_old_predictions_are_known_in_their_folder(scan, tmp_path):
    assert not uncorrected.is_uncorrected(scan)
    old = tmp_path / "old.nii"
    mask = np.ones((5, 6, 7), np.uint8)
    header = nibabel.load(scan).header
    editable_files.write(old, nifti.encode_mask(mask, header, signatures.MARK, compressed=False))
    assert uncorrected.is_uncorrected(old)
    old.write_bytes(nifti.encode_mask(2 * mask, header, signatures.MARK, compressed=False))
    assert not uncorrected.is_uncorrected(old)


def write_round(root, drawn_count, predicted_count):
    names = [f"{root.name}{number:02}" for number in range(drawn_count + predicted_count)]
    flags = write_cases(root, names)
    for name in names[drawn_count:]:
        (root / "masks" / f"{name}.nii.gz").unlink()
        predict(root / "scans" / f"{name}.nii.gz", root / "masks" / f"{name}.nii.gz")
    return flags, set(names[:drawn_count]), set(names[drawn_count:])


@pytest.mark.parametrize(("drawn_count", "problem_count"), [(0, 1), (4, 0)])
def test_doctor_needs_some_drawn_masks(tmp_path, drawn_count, problem_count):
    flags, _, _ = write_round(tmp_path / "case", drawn_count, 3)
    problems = check_data.check(arguments.read(["doctor", *flags.split()]).config, None)
    assert len(problems) == problem_count
    assert all("cannot be trained on" in problem for problem in problems)


def test_the_folds_score_each_drawn_mask_once_and_train_on_the_predicted(tmp_path):
    flags, drawn, predicted = write_round(tmp_path / "case", 5, 7)
    held_out = []
    for fold in range(5):
        train, val, chosen = sides(f"{flags} --fold {fold}")
        assert predicted <= train
        held_out += val
    assert sorted(held_out) == sorted(drawn)
    assert any("7 masks are predictions" in note for note in chosen.notes)
    assert {case.name for case in scored(flags, Seen()).cases} == drawn


def test_predictions_alone_cannot_be_scored(tmp_path):
    flags, _, _ = write_round(tmp_path / "case", 0, 3)
    with pytest.raises(UsageError, match="nobody has corrected"):
        sides(flags)
    with pytest.raises(UsageError, match="nobody has corrected"):
        scored(f"{flags} --score-seen", Seen())
    with pytest.raises(UsageError, match="nobody has corrected"):
        uncorrected.leave_out(read_task(f"train {flags}")[1].cases)
