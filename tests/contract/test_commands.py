"""Export, predict, benchmark, doctor, and bad input."""

import json
import shutil
from pathlib import Path

import pytest

from tests.contract.driver import checkpoints, summary


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def test_an_export_alone_predicts_as_its_checkpoint(driver, unbroken, copy, tmp_path):
    driver.start("export", "--checkpoint", copy, "--out", tmp_path).finish()
    shutil.rmtree(copy)
    assert {path.suffix for path in (tmp_path / "export").iterdir()} == driver.app.export_suffixes
    for name, source in (("a", tmp_path / "export"), ("b", checkpoints(unbroken)[-1])):
        flags = ("--checkpoint", source, "--out", tmp_path / name)
        assert driver.start("predict", driver.data / "val", *flags).finish().err == ""
    exported, stored = predictions(tmp_path / "a"), predictions(tmp_path / "b")
    assert len(exported) == driver.app.sizes["val"]
    for ours, theirs in zip(exported, stored, strict=True):
        assert (ours["file"], ours["classes"][0]) == (theirs["file"], theirs["classes"][0])
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-4)
    right = sum(Path(line["file"]).parent.name == line["classes"][0] for line in exported)
    assert right / len(exported) == summary(unbroken)["metrics"]["top1"]


def test_benchmark_needs_no_data_and_touches_no_run(driver):
    before = set(driver.home.rglob("*"))
    text = driver.start("benchmark", "--recipe", driver.recipe).finish().out
    for word in ("input alone", "model alone", "both", "The limit is", "p99", "Peak memory"):
        assert word in text
    assert set(driver.home.rglob("*")) == before


def test_unreadable_files_are_named_or_skipped(driver, tmp_path):
    data = shutil.copytree(driver.data, tmp_path / "data")
    cut, empty = (next((data / split).rglob("*.*")) for split in ("train", "val"))
    cut.write_bytes(cut.read_bytes()[:-200])
    empty.write_bytes(b"")
    problems = driver.start("doctor", "--data", data).finish(2).err
    assert all(word in problems for word in ("2 problems", str(cut), str(empty)))
    out = tmp_path / "out"
    driver.train(out, "--data", data, "--nproc", 2).refused(cut, "--skip-bad-files")
    driver.train(out, "--data", data, "--skip-bad-files", "--epochs", 1).finish()
    assert summary(out)["examples"] == driver.app.sizes["val"] - 1
    assert summary(out)["skipped_files"] == 2


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--epoch", 3), "Did you mean --epochs"),
        (("--batch-size", 0), "--batch-size"),
        (("--recipe", "nothing"), "demo"),
        (("--data", "nowhere"), "nowhere"),
        (("--device", "npu"), "npu"),
        (("--nnodes", 2), "--node-rank"),
    ],
)
def test_wrong_flags_are_named_and_nothing_is_written(driver, tmp_path, flags, named):
    driver.train(tmp_path / "out", *flags).refused(named)
    assert not (tmp_path / "out").exists()
