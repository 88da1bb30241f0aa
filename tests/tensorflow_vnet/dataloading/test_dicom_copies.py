"""Series under equal UIDs are one scan if their pixels are equal, and else two."""

import shutil

import numpy as np
import pydicom
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import dicom_task, layouts
from tensorflow_vnet.imaging.files import search
from tensorflow_vnet.imaging.sequences import Channel
from tests.tensorflow_vnet.dicom_files import box, write_rtstruct, write_series

VOXELS = np.random.default_rng(0).integers(0, 900, (9, 7, 5))
VOXELS[..., 0] = 0  # a slice that processing leaves as it is
GLAND = {"gland": box((1, 2, 1), (6, 5, 3))}


def copy_series(source, target, factor=1, has_new_image_uids=False, **fields):
    target.mkdir(exist_ok=True)
    for file in list(source.iterdir()):
        image = pydicom.dcmread(file)
        image.PixelData = (image.pixel_array * factor).tobytes()
        image.update(fields)
        if has_new_image_uids:
            image.SOPInstanceUID = pydicom.uid.generate_uid()
        image.save_as(target / f"copy of {file.name}")


def sums_of_scans(folder):
    sources = search.find_scans([folder], [Channel("MRI")])[0].values()
    return sorted(source.read().voxels.sum() / VOXELS.sum() for source in sources)


@pytest.mark.parametrize(
    ("folder", "changes", "expected"),
    [
        ("copy", {}, [1]),
        ("original", {}, [1]),
        ("copy", {"has_new_image_uids": True}, [1]),
        ("copy", {"factor": 2}, [1, 2]),
        ("copy", {"factor": 2, "has_new_image_uids": True}, [1, 2]),
        ("copy", {"RescaleSlope": 3, "RescaleIntercept": 0}, [1, 3]),
        ("original", {"factor": 2, "SeriesDescription": "synthetic"}, [1, 2]),
    ],
    ids=str,
)
def test_the_pixels_tell_a_duplicate_from_another_series(tmp_path, folder, changes, expected):
    write_series(tmp_path / "original", VOXELS)
    copy_series(tmp_path / "original", tmp_path / folder, **changes)
    assert sums_of_scans(tmp_path) == expected


def test_two_series_that_nothing_tells_apart_are_refused(tmp_path):
    write_series(tmp_path, VOXELS)
    copy_series(tmp_path, tmp_path, factor=2)
    with pytest.raises(UsageError, match="two slices lie at one position"):
        sums_of_scans(tmp_path)


def test_contours_go_to_the_series_beside_them_or_are_refused(tmp_path):
    series = write_series(tmp_path / "original", VOXELS)
    copy_series(tmp_path / "original", tmp_path / "synthetic", factor=2)
    contours = write_rtstruct(tmp_path / "rt", series, GLAND)
    with pytest.raises(UsageError, match="differ but have the same UIDs"):
        layouts.read(Config(data=tmp_path))
    assert len(layouts.read(Config(data=tmp_path, dicom_rules="basic")).cases) == 1
    contours = shutil.move(contours, tmp_path / "synthetic")
    assert [case.name for case in layouts.read(Config(data=tmp_path)).cases] == ["synthetic"]
    shutil.copy(contours, tmp_path / "original")
    assert len(layouts.read(Config(data=tmp_path)).cases) == 2


def test_one_series_is_not_named_as_several_channels(tmp_path):
    write_rtstruct(tmp_path / "rt", write_series(tmp_path / "series", VOXELS), GLAND)
    with pytest.raises(UsageError, match="none of the series is FLAIR"):
        layouts.read(Config(data=tmp_path, modality="FLAIR,T1c"))


def test_a_prediction_goes_to_the_series_that_a_structure_set_of_the_task_would(tmp_path):
    series = write_series(tmp_path / "original", VOXELS)
    copy_series(tmp_path / "original", tmp_path / "processed", factor=2)
    for folder in ("original", "processed"):
        write_rtstruct(tmp_path / folder / "truth.dcm", series, GLAND)
    original, processed = layouts.read(Config(data=tmp_path)).cases

    beside = write_rtstruct(tmp_path / "processed" / "predicted.dcm", series, GLAND)
    matches = dicom_task.match_structure_sets([original, processed], [beside])
    assert matches == {original: None, processed: beside}
    apart = write_rtstruct(tmp_path / "predicted.dcm", series, GLAND)
    with pytest.raises(UsageError, match="differ but have the same UIDs"):
        dicom_task.match_structure_sets([original, processed], [apart])
