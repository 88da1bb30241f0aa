"""nnU-Net's layouts and folds, masks with endings, and patients."""

import json

import nibabel
import numpy as np
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tests.contract.driver import summary
from tests.tensorflow_vnet.scans import named, split


def as_nnunet(source, root, version=2, channels=1, ending=""):
    for folder in ("imagesTr", "labelsTr"):
        (root / folder).mkdir(parents=True)
    for case in layouts.read(Config(data=source)).cases:
        image = nibabel.load(case.image)
        for channel in range(channels):
            own = nibabel.Nifti1Image(image.get_fdata() + channel, image.affine)
            nibabel.save(own, root / "imagesTr" / f"{case.name}_{channel:04}.nii.gz")
        (root / "labelsTr" / f"{case.name}{ending}.nii.gz").write_bytes(case.mask.read_bytes())
    names = {str(channel): "MRI" for channel in range(channels)}
    index = json.loads((source / "dataset.json").read_text()) | {"modality": names, "test": []}
    if version == 2:
        index = {"channel_names": names, "labels": {"background": 0, "ball": 1, "block": 2}}
    (root / "dataset.json").write_text(json.dumps(index))
    return root


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("version", [1, 2, "two folders"])
def test_nnunets_layouts_hold_the_same_cases(task_folder, tmp_path, version, channels):
    root = as_nnunet(task_folder, tmp_path, version, channels)
    folders = Config(images=root / "imagesTr", masks=root / "labelsTr")
    found = discovery.complete_task(
        layouts.read(Config(data=root) if version in (1, 2) else folders)
    )
    twin = layouts.read(Config(data=task_folder))
    assert len(found.cases) == 14 and not found.notes
    (scan, mask), (wanted, its_mask) = (cases.read_case(t, t.cases[3]) for t in (found, twin))
    np.testing.assert_array_equal(scan.voxels, wanted.voxels + np.arange(channels))
    np.testing.assert_array_equal(mask.codes, its_mask.codes)


@pytest.mark.parametrize("ending", ["_seg", "_mask", "-label"])
def test_a_masks_name_may_have_an_ending(task_folder, tmp_path, ending):
    root = as_nnunet(task_folder, tmp_path, ending=ending)
    config = Config(images=root / "imagesTr", masks=root / "labelsTr")
    assert layouts.read(config).cases[5].mask.name == f"sample_005{ending}.nii.gz"
    (root / "labelsTr" / "sample_005_gt.nii").touch()
    with pytest.raises(UsageError, match="several masks for sample_005"):
        layouts.read(config)


@pytest.mark.parametrize(
    ("scans", "masks", "modality", "paired", "left_out"),
    [
        ("a a_seg a_pred", "a", None, "a", "a_pred.nii, a_seg.nii"),
        ("a b", "a b_pred", None, "a", "b.nii"),
        ("c_0000 c_0001 c_0002", "c_0000 c_0002", None, "c_0000 c_0002", "c_0001.nii"),
        ("a_0000 a_0001", "a", "MRI", "a_0000", "a_0001.nii"),
    ],
)
def test_files_that_only_look_like_cases_or_channels_are_listed(
    tmp_path, scans, masks, modality, paired, left_out
):
    for folder, names in {"scans": scans, "masks": masks}.items():
        (tmp_path / folder).mkdir()
        for name in names.split():
            (tmp_path / folder / f"{name}.nii").touch()
    found = layouts.read(
        Config(images=tmp_path / "scans", masks=tmp_path / "masks", modality=modality)
    )
    assert [case.name for case in found.cases] == paired.split() and len(found.modalities) < 2
    assert found.notes[0].endswith(f": {left_out}")


def test_the_channels_number_does_not_change_the_order_of_folds():
    plain = [f"case{number}" for number in range(25)]
    for fold in range(5):
        wanted = [f"{c.name}_0000" for c in split(Config(fold=fold), named(plain))[1]]
        assert split(Config(fold=fold), named(f"{n}_0000" for n in plain))[1] == named(wanted)


@pytest.mark.slow
def test_a_tasks_own_folds_are_used_but_a_begun_run_keeps_its_own(run, task_folder, tiny, tmp_path):
    root = as_nnunet(task_folder, tmp_path / "task")
    line, names = f"train --data {root} --fold 0 {tiny}", [f"sample_{n:03}" for n in range(14)]
    run(f"{line} --out before")
    (root / "splits_final.json").write_text(json.dumps([{"train": names[5:], "val": names[:4]}]))
    assert "already finished" in run(f"{line} --out before")
    assert "1 cases are in neither split" in run(f"{line} --out after")
    assert [summary(tmp_path / out)["examples"] for out in ("before", "after")] == [3, 4]
    assert "--fold takes 0 to 0" in run(f"{line} --fold 1", status=2)
    for val, cause in ((["sample_005"], "both splits"), (["other"], "such as other")):
        (root / "splits_final.json").write_text(json.dumps([{"train": names[5:], "val": val}]))
        assert cause in run(line, status=2)


@pytest.mark.parametrize("way", [{"fold": 2}, {"train_split": 0.8}], ids=str)
def test_a_patients_cases_stay_on_one_side(tmp_path, way):
    every = named(f"p{patient:02}_visit{visit}" for visit in range(3) for patient in range(10))
    rows = "".join(f"{c.name[-1]}; {c.name[:3]};;{c.name}.nii.gz\r\n" for c in every)
    (tmp_path / "patients.csv").write_text(f"visit;Patient ID;;case\r\n{rows}", "utf-8-sig")
    choices = (r"p\d+", "^([^_]+)_visit.", str(tmp_path / "patients.csv"))
    (train, val), *others = (split(Config(group_by=by, **way), every) for by in choices)
    assert len(val) == 6 and not {c.name[:3] for c in train} & {c.name[:3] for c in val}
    assert others == [(train, val)] * 2
    for wrong, cause in (("visit0", "no group for p00_visit1"), ("(", "regular expression")):
        with pytest.raises(UsageError, match=cause):
            split(Config(group_by=wrong, **way), every)


def test_masks_with_no_label_are_refused(run, task_folder, tiny, tmp_path):
    root = as_nnunet(task_folder, tmp_path / "task")
    for number, path in enumerate(sorted((root / "labelsTr").iterdir())):
        if number == 7:
            run(f"doctor --data {root}")
        image = nibabel.load(path)
        nibabel.save(nibabel.Nifti1Image(np.zeros(image.shape, np.uint8), image.affine), path)
    for command in ("doctor", f"train {tiny}", "train --recipe auto"):
        assert "all are background" in run(f"{command} --data {root}", status=2)
