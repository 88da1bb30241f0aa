"""The auto recipe from end to end: folds, ensembles, other data, and scores of any masks."""

import csv
import json
import shutil

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from tensorflow_vnet import cli
from tensorflow_vnet.commands import train
from tensorflow_vnet.deploy import onnx_engine
from tensorflow_vnet.engine import quick_scoring
from tests.contract.driver import summary
from tests.devices import DEVICE

AUTO = f"--recipe auto --widths 8 16 --base-lr 0.02 --bn-decay 0.8 --device {DEVICE}"


def table(run):
    with (run / "cases.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def rewritten(source, root, change):
    """A copy of a task. `change` takes and gives voxels and an affine, and is told of a mask."""
    shutil.copytree(source, root)
    for path in root.glob("*Tr/*"):
        image = nibabel.load(path)
        made = change(np.asarray(image.dataobj), image.affine, path.parent.name == "labelsTr")
        nibabel.save(nibabel.Nifti1Image(*made), path)
    return root


@pytest.fixture(scope="module")
def folded(task_folder, tmp_path_factory):
    """A finished run of a task's two folds."""
    root = tmp_path_factory.mktemp("auto")
    data, names = shutil.copytree(task_folder, root / "task"), [f"sample_{n:03}" for n in range(14)]
    halves = [{"train": names[7:], "val": names[:7]}, {"train": names[:7], "val": names[7:]}]
    (data / "splits_final.json").write_text(json.dumps(halves))
    line = f"train {AUTO} --data {data} --out {root}/run --fold all --budget 0.06"
    line += " --bfloat16 false"  # as predict computes on scans this small
    assert cli.main(line.split()) == 0
    return root / "run", line


@pytest.mark.slow
def test_all_folds_are_pooled_case_by_case_and_resume(run, folded):
    out, line = folded
    pooled, rows = summary(out), table(out)
    assert pooled["examples"] == 14 and min(pooled["metrics"]["dice"].values()) > 0.8
    assert rows == table(out / "fold-0") + table(out / "fold-1")
    for key, means in {"dice": pooled["metrics"], "hd95_mm": pooled["surfaces"]}.items():
        assert means[key]["ball"] == pytest.approx(np.mean([float(r[key]) for r in rows[::2]]))
    ball = pooled["intervals"]["dice.ball"]
    assert ball["interval"][0] < pooled["metrics"]["dice"]["ball"] < ball["interval"][1]
    assert (ball["patients"], summary(out / "fold-0")["intervals"]["dice.ball"]["cases"]) == (14, 7)
    manifest = json.loads((out / "fold-0" / "export" / "manifest.json").read_text())
    assert manifest["plan"] == pooled["plan"]
    assert manifest["preprocessing"]["spacing"] == [1, 1, 1.25]
    assert run(line).count("already finished") == 2 and summary(out)["folds"] == pooled["folds"]
    assert "--budget 0.06 (now 0.1)" in run(f"{line} --budget 0.1", status=2)
    assert "--surface-tolerance 2" in run(f"{line} --surface-tolerance 1", status=2)
    assert "holds a run with --fold all" in run(f"{line} --fold 0", status=2)


@pytest.mark.slow
def test_predicted_masks_score_as_the_training_said(run, folded, task_folder, tmp_path):
    fold = folded[0] / "fold-0"
    scans = " ".join(map(str, sorted((task_folder / "imagesTr").iterdir())[:7]))
    run(f"predict {scans} --checkpoint {fold}/export")
    text = run(f"eval --predictions predictions --data {task_folder} --out scored")
    scored = table(tmp_path / "scored")
    assert "no prediction for 7 of 14" in text and scored[:14] == table(fold)
    assert [row["dice"] for row in scored[14:]] == ["0.0"] * 14
    run(f"eval --checkpoint {fold} --bfloat16 false --out again")
    assert table(tmp_path / "again") == table(fold)


@pytest.mark.slow
@pytest.mark.skipif(onnx_engine.choose("cpu").library != "OpenVINO", reason="needs OpenVINO")
def test_scoring_in_openvino_follows_the_weights(run, task_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(quick_scoring, "MIN_VOXELS_PER_THREAD", 0)
    loaded = []
    load = onnx_engine.load
    monkeypatch.setattr(onnx_engine, "load", lambda *given: loaded.append(given) or load(*given))
    on_cpu = "--device cpu --bfloat16 false"
    line = f"train --recipe auto --widths 8 16 --base-lr 0.02 --bn-decay 0.8 {on_cpu}"
    run(f"{line} --data {task_folder} --epochs 2 --epoch-steps 20 --out quick")
    run(f"eval --checkpoint quick {on_cpu} --out in-tensorflow")
    quick, expected = (summary(tmp_path / name)["metrics"] for name in ("quick", "in-tensorflow"))
    assert len(loaded) == 2 and expected["mean_dice"] > 0.3
    assert quick["dice"] == pytest.approx(expected["dice"], abs=1e-3)


@pytest.mark.slow
def test_an_ensemble_is_its_members_in_any_order(run, folded, trained, task_folder, tmp_path):
    out, scans = folded[0], task_folder / "imagesTs"
    first, second = (f"--checkpoint {out}/fold-{fold}" for fold in (0, 1))
    lines = {"all": f"--checkpoint {out}", "both": f"{second} {first}", "0": first, "1": second}
    masks = {}
    for name, flags in lines.items():
        run(f"predict {scans} {flags} --out {name}")
        files = sorted((tmp_path / name).glob("*.gz"))
        masks[name] = np.concatenate([nibabel.load(file).get_fdata().ravel() for file in files])
    assert (masks["all"] == masks["both"]).all()
    assert (masks["all"] != masks["0"]).any() and (masks["all"] != masks["1"]).any()
    assert (masks["all"] == masks["0"])[masks["0"] == masks["1"]].mean() > 0.999
    assert "differ in --fit" in run(f"predict {scans} {first} --checkpoint {trained}", status=2)
    shutil.copytree(out / "fold-0", tmp_path / "begun" / "fold-0")
    assert "not finished its folds" in run(f"predict {scans} --checkpoint begun")
    assert "other data" in run(f"eval --checkpoint {out}", status=2)


def test_finer_copies_of_a_task_are_recognised_and_resampled_or_refused(
    run, folded, trained, task_folder, tmp_path
):
    def finer(voxels, affine, is_mask):
        zoomed = ndimage.zoom(voxels, 1.5, order=1 - is_mask, grid_mode=True, mode="nearest")
        return zoomed, affine * [*np.divide(voxels.shape, zoomed.shape), 1]

    other = rewritten(task_folder, tmp_path / "other", finer)
    run(f"eval --checkpoint {folded[0]}/fold-0/export --data {other} --out o")
    (warning,) = summary(tmp_path / "o")["warnings"]
    assert warning.startswith("7 of the scored cases look like training scans")
    assert summary(tmp_path / "o")["metrics"]["mean_dice"] > 0.75
    text = run(f"eval --checkpoint {trained} --data {other}", status=2)
    assert "trained on 1 x 1 x 1.25 mm" in text


@pytest.mark.slow
def test_label_names_must_agree_but_for_their_case(run, trained, task_folder, tmp_path):
    own = shutil.copytree(task_folder, tmp_path / "own")
    index = json.loads((own / "dataset.json").read_text())

    def name(*names):
        (own / "dataset.json").write_text(json.dumps(index | {"labels": dict(enumerate(names))}))

    name("background", "block", "ball")
    assert "1: 'ball'" in run(f"eval --checkpoint {trained} --data {own}", status=2)
    name("Background", "BALL", "Block")
    assert "dice.BALL" in run(f"eval --checkpoint {trained} --data {own}")


@pytest.mark.slow
def test_ct_is_known_by_its_values_and_a_stopped_run_ends_the_same(
    run, task_folder, tmp_path, monkeypatch
):
    def as_ct(voxels, affine, is_mask):
        if not is_mask:
            voxels[0] = -1000
        return voxels, affine

    root = rewritten(task_folder, tmp_path / "ct", as_ct)
    line = (
        f"train {AUTO} --images {root}/imagesTr --masks {root}/labelsTr --epochs 2 --epoch-steps 3"
    )
    text = run(f"{line} --out whole")
    assert "taken for CT" in text and "--normalization ct" in text and "Expected time" in text
    one_epoch = train.train_one_epoch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            train,
            "train_one_epoch",
            lambda s, *rest: 1 / (1 - s.progress.next_epoch) and one_epoch(s, *rest),
        )
        run(f"{line} --out stopped")
    assert "Resuming" in run(f"{line} --out stopped")
    digests = {summary(tmp_path / out)["weights_sha256"] for out in ("whole", "stopped")}
    assert len(digests) == 1 or DEVICE != "cpu"


def test_names_stay_text_in_the_table(run, task_folder, tmp_path):
    mask = shutil.copy(task_folder / "labelsTr" / "sample_000.nii.gz", tmp_path / "=1+1,a.nii.gz")
    assert "true masks themselves" in run(
        f"eval --predictions {mask} --masks {mask} --labels @a,b --out o"
    )
    row = table(tmp_path / "o")[0]
    assert [row[key] for key in ("case", "label", "dice", "hd95_mm")] == [
        "'=1+1,a",
        "'@a",
        "1.0",
        "0.0",
    ]


def test_real_masks_get_the_known_scores(run, real_data, tmp_path):
    folder = real_data / "clinical" / "abdomen_ct"
    truth = folder / "labels_second_model.nii.gz"
    run(f"eval --predictions {folder}/labels.nii.gz --masks {truth} --out o")
    (row,) = (row for row in table(tmp_path / "o") if row["label"] == "label 7")
    found = [float(row[key]) for key in ("dice", "hd95_mm", "surface_dice")]
    assert found == pytest.approx([0.8087, 4.2426, 0.8238], abs=1e-4)
