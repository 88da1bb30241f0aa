"""An app's folder and common/ do all that its original did. Other data needs prepare_images."""

import csv
import shutil
import subprocess
import sys

import pytest

from tests.contract.driver import ROOT, Command, summary

# Each vendor's script for a training.
SCRIPTS = {
    "paddle_resnet": "train.py",
    "pytorch_fixres_npu": "main_resnet50_scratch.py",
    "mindspore_slb": "train.py",
    "tensorflow_epl_resnet": "resnet_dp.py",
}


@pytest.fixture
def classifier(driver):
    if driver.app.kind.score != "top1":
        pytest.skip("for classifiers")
    return driver


@pytest.mark.slow
@pytest.mark.in_one_app
def test_an_app_and_common_alone_run_the_demo_a_script_and_a_plain_folder(
    driver, classifier, unbroken, tmp_path
):
    app, root = driver.app, tmp_path / "copy"
    for folder in (app.name, "common"):
        ignored = shutil.ignore_patterns(".*", "runs")
        shutil.copytree(ROOT / folder, root / folder, ignore=ignored)

    def start(*words):
        return Command(app, [*words, "--device", "cpu"], tmp_path, root=root)

    start("--epochs", "1").finish()
    assert summary(tmp_path / "runs/demo")["status"] == "complete"
    flags = ["--recipe", driver.recipe, "--data", driver.data]
    start("train", *flags, "--out", "plain").finish()
    driver.assert_same_weights(tmp_path / "plain", unbroken)
    script = [sys.executable, root / app.name / SCRIPTS[app.name], *flags, "--epochs", "1"]
    subprocess.run([*script, "--device", "cpu", "--out", "script"], cwd=tmp_path, check=True)
    assert summary(tmp_path / "script")["examples"] == app.kind.sizes["val"]
    start("train", "--data", driver.data / "val", "--out", "other").refused("prepare_images")


@pytest.mark.protocol
@pytest.mark.slow
def test_a_corrected_index_trains_and_the_run_keeps_it(classifier, tmp_path):
    driver, table = classifier, tmp_path / "prepared/index.csv"
    words = ["prepare", "--data", driver.data, "--out", table.parent]
    assert "index.html" in Command(driver.app, words, tmp_path).finish().out
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    rows[-1][-1] = "blurred"
    with table.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    flags = ["--recipe", driver.recipe, "--data", table, "--epochs", "1", "--out", tmp_path / "run"]
    driver.start("train", *flags).finish()
    assert summary(tmp_path / "run")["examples"] == driver.app.kind.sizes["val"] - 1
    assert "blurred" in (tmp_path / "run/index.csv").read_text(encoding="utf-8")


def test_unusable_data_is_refused_before_the_framework_loads(classifier, tmp_path):
    data = shutil.copytree(classifier.data, tmp_path / "data")
    next(data.glob("val/*/*")).write_bytes(b"no image")
    variables = {"PYTHONPROFILEIMPORTTIME": "1"}
    refusal = classifier.start(
        "train", "--data", data, "--out", tmp_path / "run", variables=variables
    )
    imported = {line.rpartition("|")[2].strip() for line in refusal.finish(2).err.splitlines()}
    assert "numpy" in imported and "--skip-bad-files" in refusal.err
    assert not imported & {"paddle", "torch", "tensorflow", "mindspore"}


def test_mistyped_weights_are_refused_before_the_framework_loads(driver, tmp_path):
    variables = {"PYTHONPROFILEIMPORTTIME": "1"}
    refusal = driver.start("eval", "--checkpoint", tmp_path / "nowhere", variables=variables)
    imported = {line.rpartition("|")[2].strip() for line in refusal.finish(2).err.splitlines()}
    assert "common.checkpoints" in imported
    assert "nowhere does not exist" in refusal.err
    assert not imported & {"paddle", "torch", "tensorflow", "mindspore"}
