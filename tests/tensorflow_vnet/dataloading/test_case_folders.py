"""A folder for each case, as in BraTS and KiTS."""

import numpy as np
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts
from tensorflow_vnet.imaging import sequences
from tensorflow_vnet.imaging.files import search
from tests.tensorflow_vnet.scans import save

BRATS_2020 = "{0}_flair {0}_t1 {0}_t1ce {0}_t2 {0}_seg"
AUTOPET = "CT CTres PET SUV SEG"


def write_folders(root, stems, cases=("case_1", "case_2")):
    for case in cases:
        for stem in stems.format(case).split():
            save(root / case / f"{stem}.nii.gz", np.ones((2, 2, 2), np.uint8))


def list_stems(*files):
    return " ".join(file.name.removesuffix(".nii.gz").removeprefix("case_1") for file in files)


@pytest.mark.parametrize(
    ("stems", "settings", "files", "modalities"),
    [
        ("imaging segmentation instances/kidney instances/x_seg", {}, "imaging segmentation", ""),
        ("ct label", {}, "ct label", "CT"),
        (BRATS_2020, {}, "_flair _t1 _t1ce _t2 _seg", "FLAIR,T1,T1c,T2"),
        ("{0}-t1c {0}-t1n {0}-t2f {0}-seg", {}, "-t2f -t1n -t1c -seg", "FLAIR,T1,T1c"),
        (BRATS_2020, {"modality": "T1c,FLAIR"}, "_t1ce _flair _seg", "T1c,FLAIR"),
        (AUTOPET, {"modality": "SUV,CTres"}, "SUV CTres SEG", "SUV,CTres (CT)"),
        ("ct tumour brain_mask", {"mask_name": "tumour"}, "ct tumour", "CT"),
    ],
)
def test_each_folder_is_a_case(tmp_path, stems, settings, files, modalities):
    write_folders(tmp_path, stems)
    write_folders(tmp_path, stems.split()[0], ["unlabelled"])
    for place in ({"data": tmp_path}, {"images": tmp_path, "masks": tmp_path}):
        task = layouts.read(Config(**place, **settings))
        assert [case.name for case in task.cases] == ["case_1", "case_2"]
        first = task.cases[0]
        assert list_stems(first.image, *first.channels, first.mask) == files
        assert ",".join(task.modalities) == modalities
        assert task.notes[-1].endswith("left out (1): unlabelled")


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        ("imaging tumour segmentation", "Name the channels among them with --modality"),
        (AUTOPET, "Name the channels among them with --modality"),
        ("ct liver_mask lung_mask", "several masks.*--mask-name"),
        ("ed ed_gt es es_gt", "as --images and as --masks"),
        ("ct kidney", "--mask-name"),
    ],
)
def test_files_that_may_be_channels_or_masks_are_refused(tmp_path, stems, cause):
    write_folders(tmp_path, stems)
    with pytest.raises(UsageError, match=cause):
        layouts.read(Config(data=tmp_path))


@pytest.mark.parametrize("mask_name", [None, "label"])
def test_missing_masks_is_refused_for_case_folders(tmp_path, mask_name):
    write_folders(tmp_path, "ct label")
    with pytest.raises(UsageError, match="--missing-masks is for"):
        layouts.read(Config(data=tmp_path, mask_name=mask_name, missing_masks="background"))


def test_a_case_that_lacks_a_channel_is_refused(tmp_path):
    write_folders(tmp_path, BRATS_2020)
    (tmp_path / "case_2/case_2_t1.nii.gz").unlink()
    with pytest.raises(UsageError, match="case_2: none of the files is T1"):
        layouts.read(Config(data=tmp_path))


@pytest.mark.parametrize(
    ("stems", "modality", "expected"),
    [
        ("imaging segmentation", "CT", ["imaging"]),
        (BRATS_2020, "T2,T1c", ["_t2 _t1ce"]),
        (BRATS_2020, "FLAIR", ["_flair"]),
        ("t1_post t2_flair b0", "FLAIR,T1c", ["t2_flair t1_post"]),
        ("a_ct a_pet b_ct b_pet", "CT,PET", ["a_ct a_pet", "b_ct b_pet"]),
        ("ct_1 ct_2 other segment", "CT", ["ct_1", "ct_2", "other", "segment"]),
        ("ct_0000 ct_0001", "CT,PET", ["ct_0000"]),
    ],
)
def test_a_prediction_takes_the_files_of_the_networks_channels(tmp_path, stems, modality, expected):
    write_folders(tmp_path, stems, ["case_1"])
    channels = sequences.parse_channels(modality.split(","))
    scans, _, errors = search.find_scans([tmp_path], channels)
    assert [list_stems(source.path, *source.channels) for source in scans.values()] == expected
    assert not errors
