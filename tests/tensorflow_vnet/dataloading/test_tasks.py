"""dataset.json, paired folders, splits, and the doctor's view of them."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts, whole_scans
from tests.contract.driver import summary
from tests.tensorflow_vnet.scans import named, split

CASES = named(f"case_{n:03}" for n in range(260))


@pytest.fixture
def own(task_folder, tmp_path):
    return shutil.copytree(task_folder, tmp_path / "own")


def rewrite(path, change=lambda voxels: voxels, shift=0.0):
    image = nibabel.load(path)
    affine = image.affine + shift * np.eye(4, k=3)
    nibabel.save(nibabel.Nifti1Image(change(np.asarray(image.dataobj)), affine), path)


def test_the_references_split_is_the_tail_and_a_seed_changes_ours():
    assert split(Config(shuffle_split=False), CASES) == (CASES[:234], CASES[234:])
    first, second = (split(Config(split_seed=seed), CASES)[1] for seed in (0, 1))
    assert len(first) == len(second) == 26 and first != second


def test_folds_are_scikit_learns_over_the_sorted_names():
    # KFold(5, shuffle=True, random_state=12345).split(range(12))
    known = [[0, 3, 8], [7, 10, 11], [6, 9], [1, 4], [2, 5]]
    for fold, numbers in enumerate(known):
        assert split(Config(fold=fold), CASES[11::-1])[1] == [CASES[n] for n in numbers[::-1]]


def test_an_index_as_other_tools_save_it(own):
    index = json.loads((own / "dataset.json").read_text())
    other = {
        "Labels": {"background": 0, "ball": 1, "block": 2},
        "channel_names": {"0": "MRI"},
        "training": [{k: v.replace("/", "\\") for k, v in e.items()} for e in index["training"]],
    }
    before = layouts.read(Config(data=own))
    (own / "dataset.json").write_text(json.dumps(other, indent=1), "utf-8-sig", newline="\r\n")
    after = layouts.read(Config(data=own))
    assert (after.labels, after.cases, after.tests) == (before.labels, before.cases, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"labels": {"1": "a"}, "modality": {"0": null}, "training": []}', '"modality"'),
        ('{"labels": {"0": "a", "1": "b"}}', "no 'training'"),
        ('{"labels": {"0": "a", "1": "A"}, "training": []}', "its own name"),
        ('{"labels": {"0": "a"}, "training": []}', "besides the background"),
    ],
)
def test_a_wrong_index_is_explained(tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        layouts.read(Config(data=tmp_path))


def test_the_doctor_names_every_bad_mask_and_lets_rounding_pass(run, own):
    masks = sorted((own / "labelsTr").iterdir())
    rewrite(masks[0], lambda voxels: voxels[1:])
    rewrite(masks[1], shift=2)
    rewrite(masks[2], lambda voxels: voxels * 7)
    rewrite(masks[3], shift=1e-3)
    lines = run(f"doctor --data {own}", status=2).splitlines()
    assert "3 problems" in lines[0]
    for line, mask, cause in zip(lines[1:], masks, ("shape", "2 mm", "7, 14"), strict=False):
        assert str(mask) in line and cause in line


@pytest.mark.slow
def test_paired_folders_with_channels_ct_and_label_values_of_their_own(run, own, tiny, tmp_path):
    scans, masks = (sorted((own / name).iterdir()) for name in ("imagesTr", "labelsTr"))
    for scan, mask in zip(scans, masks, strict=True):
        rewrite(scan, lambda voxels: np.stack([voxels, voxels * np.nan], -1).astype(np.float32))
        rewrite(mask, lambda voxels: np.array([0, 4, 300], np.int16)[voxels])
    scans[0].unlink()
    masks[1].unlink()
    (own / "imagesTr" / "._sample_002.nii.gz").write_text("macOS")
    data = f"--images {own}/imagesTr --masks {own}/labelsTr --modality CT,PET"
    text = run(f"train {data} --labels '4=<i>,300=big one' --epochs 25 --out out {tiny}")
    assert f"no mask, left out (1): {scans[1].name}" in text
    assert f"no scan, left out (1): {masks[0].name}" in text
    dice = summary(tmp_path / "out")["metrics"]["dice"]
    assert list(dice) == ["<i>", "big one"] and min(dice.values()) > 0.5
    assert "<i>" not in (tmp_path / "out" / "report.html").read_text()
    run(f"predict {scans[1]} --checkpoint out")
    mask = nibabel.load(tmp_path / "predictions" / scans[1].name)
    assert np.unique(mask.get_fdata()).tolist() == [0, 4, 300]


def test_a_scan_and_its_mask_are_flipped_together(task_folder):
    config = Config(data=task_folder, input_shape=(8, 8, 8), augment=True, batch_size=14)
    found = layouts.read(config)
    (loaded,) = whole_scans.load_splits(config, found, [found.cases], print)
    options = {
        (np.flip(scan, axes).tobytes(), np.flip(mask, axes).astype("u1").tobytes()): (item, axes)
        for item, (scan, mask) in enumerate(zip(loaded.scans, loaded.masks, strict=True))
        for axes in ((), (0,), (1,), (0, 1))
    }
    (batch,) = whole_scans.load_training_batches(config, loaded, epoch=0, rank=0, world=1)
    seen = [options[scan.tobytes(), mask.tobytes()] for scan, mask in zip(*batch, strict=True)]
    assert sorted(item for item, _ in seen) == list(range(14))
    assert len({axes for _, axes in seen}) == 4


def test_the_hippocampus_task_is_sound(run, real_data):
    text = run(f"doctor --data {real_data}/Task04_Hippocampus --recipe native")
    assert "260 cases and 130 test scans" in text and "No problems" in text
