"""Starting from trained weights, and today's training tools."""

import shutil

import numpy as np
import pytest
import yaml

from tests import shards
from tests.contract.driver import checkpoints, summary

TOOLS = "--fit-classifier --frozen-stages 1 --optimizer adamw --lr 0.002 --train-size 12 "
TOOLS += "--mixup 0.2 --cutmix 1 --trivial-augment --random-erasing 0.5 --label-smoothing 0.1 "
TOOLS += "--ema-decay 0.8 --class-balanced --save-interval 1"


@pytest.fixture(scope="session")
def tune(driver, unbroken):
    if not driver.app.has_training_tools:
        pytest.skip("for the apps that have the training tools")
    return lambda out, *more: driver.train(out, "--checkpoint", unbroken, *TOOLS.split(), *more)


@pytest.fixture(scope="session")
def tuned(driver, tune):
    tune("tuned").finish()
    return driver.home / "tuned"


def weights_at(driver, run, epoch):
    (file,) = checkpoints(run)[epoch].glob(f"*{driver.app.weights_suffix}")
    return driver.app.read_weights(file)


def changed(before, after):
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.mark.slow
def test_the_probe_changes_the_classifier_alone_and_frozen_stages_never_move(
    driver, unbroken, tuned
):
    start, probed, last = (
        driver.weights(unbroken),
        weights_at(driver, tuned, 0),
        driver.weights(tuned),
    )
    head = {name for name in start if "fc." in name or "logits" in name}
    assert changed(start, probed) == head and len(head) == 2
    firsts = ("conv1", "bn1", "layer1", "network/resnet/stem", "network/resnet/block1")
    frozen = {name for name in start if name.startswith(firsts)}
    assert changed(probed, last) == start.keys() - frozen and frozen


@pytest.mark.slow
@pytest.mark.in_one_app
@pytest.mark.parametrize("kept", [1, 3])
def test_with_every_tool_resuming_is_exact(driver, tune, tuned, tmp_path, kept):
    run = shutil.copytree(tuned, tmp_path / "run", symlinks=True)
    for folder in (*checkpoints(run)[kept:], run / "export"):
        shutil.rmtree(folder)
    assert "Resuming" in tune(run).finish().out
    driver.assert_same_weights(run, tuned)


@pytest.mark.release
def test_with_every_tool_two_processes_train_as_one(driver, tune, tuned, tmp_path):
    tune(tmp_path, "--nproc", 2).finish()
    ours, theirs = driver.weights(tmp_path), driver.weights(tuned)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-3, rtol=2e-3, err_msg=name)


@pytest.mark.release
def test_the_average_is_that_of_the_weights_after_each_step(driver, tune, tmp_path):
    """With one step in an epoch, a run without an average has saved each of them."""
    for decay in (0, 0.2):
        flags = ("--batch-size", 22, "--recalibrate-bn", "false", "--ema-decay", decay)
        one_step = ("--repeats", 1) * ("repeats" in driver.app.recipe)
        tune(tmp_path / str(decay), *flags, *one_step).finish()
    expected = weights_at(driver, tmp_path / "0", 0)
    for epoch, decay in enumerate((1 / 10, 2 / 11, 0.2), start=1):
        now = weights_at(driver, tmp_path / "0", epoch)
        expected = {name: decay * expected[name] + (1 - decay) * now[name] for name in now}
    for name, values in driver.weights(tmp_path / "0.2").items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5, rtol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.in_one_app
def test_a_warm_start_inherits_what_it_is_not_told(driver, tuned, tmp_path):
    flags = ("--checkpoint", tuned, "--epochs", 1, "--cutmix", 0)
    assert "--frozen-stages 1" in driver.train(tmp_path, *flags).finish().out
    own = yaml.safe_load((tmp_path / "config.yaml").read_text())
    taken = {"mixup": 0.2, "cutmix": 0, "trivial_augment": True, "train_size": 12, "ema_decay": 0}
    assert taken.items() <= own.items()
    assert "already finished" in driver.train(tmp_path, *flags).finish().out


@pytest.mark.release
def test_own_data_learns_real_photos_from_the_hubs_weights(driver, tune, real_data, tmp_path):
    for folder in real_data.glob("flowers/*/*/"):
        (own := tmp_path / "data" / folder.parent.name / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:10]:
            (own / file.name).symlink_to(file)
    flags = ("--data", tmp_path / "data", "--out", tmp_path / "run", "--budget", 0.1)
    command = driver.start("train", "--recipe", "own-data", *flags, "--model", "resnet18").finish()
    assert "Plan for 50 images" in command.out and "timm/resnet18" in command.out
    assert summary(tmp_path / "run")["metrics"]["top1"] > 0.7


@pytest.mark.protocol
@pytest.mark.slow
@pytest.mark.parametrize("pack", [shards.as_tar, shards.as_parquet])
def test_shards_give_the_weights_and_scores_of_the_folders(driver, unbroken, tmp_path, pack):
    if driver.app.kind.score != "top1":
        pytest.skip("for classifiers")
    pytest.importorskip("pyarrow")  # V-Net's environment lacks it
    driver.train(tmp_path / "run", "--data", pack(driver.data, tmp_path / "data")).finish()
    driver.assert_same_weights(tmp_path / "run", unbroken)
    assert "44 training and 28" in driver.start("doctor", "--data", tmp_path / "data").finish().out
