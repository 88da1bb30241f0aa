"""Fine-tuning from end to end: what is kept of the parent, and what is exported."""

import json
import shutil

import pytest

from common import checkpoints
from tensorflow_vnet import cli
from tensorflow_vnet.commands import train
from tensorflow_vnet.dataloading import sample
from tests.contract.driver import summary
from tests.devices import DEVICE
from tests.tensorflow_vnet.commands.test_auto import AUTO, rewritten

SHORT = f"--device {DEVICE} --epochs 2 --epoch-steps 3"


def name_folders(root, labels="ball,block"):
    return f"--images {root}/imagesTr --masks {root}/labelsTr --labels {labels}"


def swap_values(voxels, affine, is_mask):
    return (3 - voxels) * (voxels > 0) if is_mask else voxels, affine


@pytest.mark.slow
def test_known_labels_keep_their_scores_under_other_values(run, trained, task_folder, tmp_path):
    data = name_folders(rewritten(task_folder, tmp_path / "task", swap_values), "block,ball,new")
    frozen = f"--base-lr 0 --bn-decay 1 --train-split 0.75 --device {DEVICE}"
    text = run(f"train {data} --checkpoint {trained} {frozen} --out warm")
    assert "new outputs for new" in text and "The parent on 4 held-out cases" in text
    expected = summary(trained)["metrics"]["dice"]
    result = summary(tmp_path / "warm")
    # The new label takes a share of the background, which shows in resampled probabilities.
    assert result["metrics"]["dice"] == pytest.approx(expected, abs=0.01)
    assert result["parent"]["scores"]["dice.ball"]["parent"] == pytest.approx(expected["ball"])
    assert "Beside its parent" in (tmp_path / "warm" / "report.html").read_text()


@pytest.fixture(scope="module")
def parent(task_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("parent")
    assert cli.main(f"train {AUTO} --data {task_folder} --budget 0.06 --out {out}".split()) == 0
    return out


def stop_after_one_epoch(run, line, monkeypatch):
    one_epoch = train.train_one_epoch

    def train_or_fail(state, *rest):
        if state.progress.next_epoch:
            raise ZeroDivisionError
        return one_epoch(state, *rest)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train, "train_one_epoch", train_or_fail)
        run(line)


@pytest.mark.release
def test_it_keeps_the_grid_and_resumes_without_its_parent(
    run, parent, task_folder, tmp_path, monkeypatch
):
    def halve_voxels(voxels, affine, _is_mask):
        return voxels.repeat(2, 0).repeat(2, 1), affine * [0.5, 0.5, 1, 1]

    data = name_folders(rewritten(task_folder, tmp_path / "fine", halve_voxels))
    copy = shutil.copytree(parent / "export", tmp_path / "parent")
    line = f"train {data} --checkpoint {copy} {SHORT}"  # with no recipe
    run(f"{line} --out whole")
    stop_after_one_epoch(run, f"{line} --out stopped", monkeypatch)
    shutil.rmtree(copy)
    assert "Resuming" in run(f"{line} --out stopped")

    whole = summary(tmp_path / "whole")
    stopped = summary(tmp_path / "stopped")
    assert whole["plan"]["spacing"] == summary(parent)["plan"]["spacing"]
    stored = checkpoints.find_manifest(tmp_path / "whole").settings
    assert stored["optimizer"] == "muon" and 0.1 <= stored["lr_factor"] < 0.3
    if DEVICE == "cpu":
        assert whole["weights_sha256"] == stopped["weights_sha256"]
        assert whole["parent"] == stopped["parent"]


@pytest.mark.release
def test_all_folds_are_pooled_beside_the_parent(run, parent, tmp_path):
    names = [f"sample_{number:03}" for number in range(4)]
    sample.write(tmp_path / "all", cases=4, tests=0, largest=(18, 15, 13))
    halves = [{"train": names[2:], "val": names[:2]}, {"train": names[:2], "val": names[2:]}]
    (tmp_path / "all" / "splits_final.json").write_text(json.dumps(halves))
    run(f"train --data all --checkpoint {parent} {SHORT} --fold all --out folds")
    run(f"eval --data all --checkpoint {parent} --out scored")
    pooled = summary(tmp_path / "folds")
    beside = pooled["parent"]["scores"]["mean_dice"]
    assert beside["parent"] == pytest.approx(summary(tmp_path / "scored")["metrics"]["mean_dice"])
    assert beside["trained"] == pytest.approx(pooled["metrics"]["mean_dice"])


@pytest.mark.release
def test_a_harmful_training_is_never_exported(run, parent, task_folder, tmp_path, monkeypatch):
    harmful = f"--recipe auto --checkpoint {parent} {SHORT} --base-lr 3 --lr-warmup-steps 0"
    line = f"train {name_folders(task_folder)} {harmful} --out undone"
    stop_after_one_epoch(run, line, monkeypatch)
    assert "The training was undone" in run(line)
    assert summary(tmp_path / "undone")["weights_sha256"] == summary(parent)["weights_sha256"]

    line = f"train {name_folders(task_folder, 'ball,block,new')} {harmful} --out refused"
    assert "clearly worse than its parent" in run(line, status=1)
    assert not (tmp_path / "refused" / "export").exists()
    assert "The parent is clearly better" in run(f"{line} --allow-worse")
