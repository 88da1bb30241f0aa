"""Whole trainings under --pretrained, from a small float run of this app."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from common.deploy.classifier import Classifier
from common.errors import UsageError
from common.images.generated import write_sample
from mindspore_slb.dataloading.teacher import Teacher
from tests.contract.apps import APPS
from tests.contract.driver import ROOT, Driver, checkpoints, summary
from tests.contract.test_deployment import WITHOUT_FRAMEWORKS, predictions
from tests.mindspore_slb.commands.test_training import read_arrays

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    app = next(app for app in APPS if app.name == "mindspore_slb")
    driver = Driver(app, tmp_path_factory.mktemp("transfer"))
    write_sample(driver.home / "all", train=30, val=1)
    shutil.move(driver.home / "all/train", driver.data)  # so that each run divides it
    flags = (
        "--quant-type",
        "float",
        "--seed",
        5,
        "--data",
        driver.data,
        "--transforms",
        "imagenet",
    )
    flags += ("--rand-crop-scale", "0.6,1", "--epochs", 20, "--train-image-size", 16)
    driver.start("train", "--recipe", "demo", *flags, "--out", "float").finish()
    yield driver
    driver.end_all()


def search(driver, out, *words):
    flags = ("--pretrained", "float/export", "--data", driver.data, "--train-image-size", 16)
    return driver.start("train", *flags, "--out", out, *words)


WITH_FLOAT_STAGE = ("--filter-weight", "--budget", 0.5, "--frozen-stages", 1, "--t-end-time", 0.7)
WITH_FLOAT_STAGE += ("--keep-probe", "false")


@pytest.fixture(scope="module")
def searched(driver):
    search(driver, "searched", *WITH_FLOAT_STAGE).finish()
    return driver.home / "searched"


def test_a_float_export_is_quantised_as_it_is_and_on_its_own_split(driver, tmp_path):
    printed = search(driver, tmp_path, "--quant-type", "W4A8", "--budget", 0).finish().out
    parent = summary(driver.home / "float")
    child = summary(tmp_path)
    assert "fine-tune" not in printed and not (tmp_path / "float").exists()
    assert child["val_sha256"] == parent["val_sha256"]
    assert child["top1_of"]["float"] == parent["metrics"]["top1"] > 0.6
    for top1 in (child["metrics"]["top1"], child["top1_of"]["integer_file"]):
        assert top1 == pytest.approx(parent["metrics"]["top1"], abs=0.1)
    assert "plain rounding" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_float_stage_keeps_its_frozen_layers_and_all_statistics(driver, searched):
    runs = (driver.home / "float", searched / "float")
    before, after = (read_arrays(checkpoints(run)[-1]) for run in runs)
    names = {name for name in before if not name.startswith("optimizer") and "_num" not in name}
    moved = {name for name in names if not np.array_equal(before[name], after[name])}
    fixed = ("conv1", "bn1", "blocks.0")
    assert moved == {n for n in names if not n.startswith(fixed) and "moving" not in n}
    assert summary(searched)["top1_of"]["float"] == summary(runs[1])["metrics"]["top1"]


@pytest.mark.parametrize("in_float_stage", [False, pytest.param(True, marks=pytest.mark.release)])
@pytest.mark.slow
def test_resuming_is_exact_in_both_stages(driver, searched, tmp_path, in_float_stage):
    run = shutil.copytree(searched, tmp_path / "run", symlinks=True)
    stage = run / "float" if in_float_stage else run
    for folder in {checkpoints(stage)[-1], stage / "export", run / "export"}:
        shutil.rmtree(folder)
    if in_float_stage:
        shutil.rmtree(run / "checkpoint")
    assert "Resuming" in search(driver, run, *WITH_FLOAT_STAGE).finish().out
    driver.assert_same_weights(run, searched)


@pytest.mark.release
def test_two_ranks_fit_the_levels_that_one_does(driver, tmp_path):
    for count in (1, 2):
        flags = ("--nproc", count, "--budget", 0.1, "--search-lr", 0, "--batch-size", 8)
        search(driver, tmp_path / str(count), *flags).finish()
    one, two = (read_arrays(checkpoints(tmp_path / name)[-1]) for name in "12")
    np.testing.assert_array_equal(one["blocks.2.conv2.weight"], two["blocks.2.conv2.weight"])


@pytest.mark.slow
def test_a_warm_start_takes_the_latent_search_and_pretrained_refuses_it(driver, searched, tmp_path):
    flags = ("--data", driver.data, "--epochs", 1, "--train-image-size", 16, "--out", tmp_path)
    driver.start("train", "--pretrained", searched, *flags).refused("W2", "float weights")
    driver.start("train", "--checkpoint", searched, *flags).finish()
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["search"], config["optimizer"], config["quant_type"]) == (
        "latent",
        "AdamW",
        "W2",
    )


@pytest.mark.slow
def test_a_lone_packed_file_predicts_without_mindspore_and_gives_the_integer_file(
    driver, searched, tmp_path
):
    lone = shutil.copy(searched / "export/resnet8.slb", tmp_path)
    images = driver.data / "ring"
    words = [images, "--checkpoint", lone, "--out"]
    driver.start("predict", *words, tmp_path / "app").finish()
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, *words, tmp_path / "alone"]
    subprocess.run(command, cwd=ROOT, check=True)
    for ours, theirs in zip(*(predictions(tmp_path / n) for n in ("alone", "app")), strict=True):
        assert ours["classes"][0] == theirs["classes"][0]
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-4)

    driver.start("export", "--checkpoint", lone, "--out", tmp_path).finish()
    ours, theirs = (place / "export/resnet8.int8.onnx" for place in (tmp_path, searched))
    assert ours.read_bytes() == theirs.read_bytes()
    steps = ("--device", "cpu", "--batch-size", 2, "--benchmark-steps", 2)
    table = driver.start("benchmark", "--checkpoint", lone, *steps).finish().out
    assert table.count("float ONNX") == table.count("integer ONNX") == 2


def test_a_packed_file_of_the_first_release_scores_as_it_did_without_mindspore(driver, tmp_path):
    shutil.unpack_archive(ROOT / "tests/contract/stored/mindspore_slb-1.tar.xz", tmp_path)
    classifier = Classifier(tmp_path / "resnet8.slb")
    files = sorted(tmp_path.glob("my data/val/*/*"))
    logits = classifier.logits(files)
    right = logits[
        range(len(files)), [classifier.classes.index(file.parent.name) for file in files]
    ]
    stated = json.loads((tmp_path / "scores.json").read_text())["losses"]["resnet8.slb"]
    assert np.mean(np.log(np.exp(logits).sum(1)) - right) == pytest.approx(stated, 1e-4)
    flags = ("--checkpoint", tmp_path / "resnet8.slb", "--out", tmp_path)
    assert "no integer file" in driver.start("export", *flags).finish().out


def test_a_teachers_answers_on_each_crop_join_the_labels(driver, tmp_path):
    export = driver.home / "float/export"
    classifier = Classifier(export)
    views = [np.full((9, 9, 3), n, np.uint8) for n in (0, 200)]
    names = classifier.classes[::-1]
    for row, view, label in zip(
        Teacher(export, names).compute_targets(views, [3, 0]), views, (3, 0), strict=True
    ):
        shares = dict(zip(*classifier.predict(view)[0][:2], strict=True))
        expected = [(shares[name] + (index == label)) / 2 for index, name in enumerate(names)]
        assert row == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UsageError, match="such as 'cross'"):
        Teacher(export, names[:-1])


@pytest.mark.release
def test_a_taught_network_learns_and_is_scored_on_what_its_teacher_has_not_seen(driver, tmp_path):
    (file,) = checkpoints(driver.home / "float")[-1].glob("*.ckpt")
    flags = ("--pretrained", shutil.copy(file, tmp_path), "--teacher", "float", "--budget", 0.2)
    flags += ("--data", driver.data, "--image-size", 16, "--transforms", "imagenet")
    printed = driver.start("train", *flags, "--out", tmp_path / "run").finish().out
    parent = summary(driver.home / "float")
    child = summary(tmp_path / "run")
    assert "taught by float" in printed and child["val_sha256"] == parent["val_sha256"]
    assert child["metrics"]["top1"] > 0.5
