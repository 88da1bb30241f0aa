"""Whole trainings: the reference's scripts, calibration, boost, modes and ranks."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

from common.checkpoints import verify
from common.data import order
from common.distributed.cluster import Cluster
from common.errors import UsageError
from common.run.training_state import TrainingState
from mindspore_slb import FOLDER, resolve
from mindspore_slb.config import Config
from mindspore_slb.dataloading import loader, splits
from mindspore_slb.deploy import weight_loader
from mindspore_slb.deploy.saved_weights import SavedWeights
from mindspore_slb.distributed import launch
from mindspore_slb.engine import checkpointing
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.engine.training import Training
from mindspore_slb.modeling import networks, slb
from tests.contract.driver import checkpoints, free_master, log_records, summary
from tests.mindspore_slb.epochs import train_the_rest
from tests.mindspore_slb.files import USERS_FILE, write_cifar

TINY = {"model": "resnet8", "image_size": 16, "eval_image_size": 16, "batch_size": 5}
TINY |= {"epochs": 3, "warmup_epochs": 0, "t_schedule": "step", "transforms": "cifar10"}


def create_training(group, sample, out, **settings):
    config = Config(**TINY | settings, data=sample, out=out, replicas=1)
    images = splits.load_for_training(config, group)
    network = networks.build_for_training(config, len(images.classes))
    return Training(config, group, images, Schedule(config, 4), network, TrainingState())


def read_arrays(folder):
    return weight_loader.read_ckpt(next(folder.glob("*.ckpt")))


@pytest.mark.slow
def test_the_references_scripts_train_go_on_evaluate_and_export(shell, tmp_path):
    (tmp_path / "mine.yaml").write_text(USERS_FILE)
    write_cifar(tmp_path / "cifar-10-batches-bin" / "data_batch_1.bin", 20)
    write_cifar(tmp_path / "cifar-10-verify-bin" / "test_batch.bin", 9)
    network = ["--net_name", "resnet8", "--train_image_size", 16, "--device_target", "CPU"]
    flags = [*network, "--epoch_size", 4, "--t_end_time", 1, "--batch_size", 10]
    flags += ["--save_checkpoint_epochs", 1, "--keep_checkpoint_max", 3, "--mode_name", "PYNATIVE"]
    script = ("scripts/run_standalone_train_gpu.sh", FOLDER, "mine.yaml", "cifar-10-batches-bin")
    text = shell(*script, *flags).stdout
    for words in ("epoch: 3 step: 2, loss is ", "epoch time: ", "Unused: enable_modelarts"):
        assert words in text
    run = tmp_path / "train"
    files = [f"resnet-{epoch}_2.ckpt" for epoch in (2, 3, 4)]
    assert sorted(link.name for link in run.glob("checkpoint/*.ckpt"))[-3:] == files
    third, fourth = (read_arrays(folder) for folder in checkpoints(run)[-2:])
    assert (fourth["epoch_num"], fourth["step_num"]) == (4, 8)
    np.testing.assert_array_equal(third["conv1.scores"], fourth["conv1.scores"])
    assert (third["end_point.weight"] != fourth["end_point.weight"]).any()

    lone = shutil.copy(run / "checkpoint" / files[0], tmp_path)
    shell(*script, "PRETRAINED", lone, *flags, "--output_path", "on")
    assert log_records(tmp_path / "on")[1]["step"] == [2, 1]
    assert summary(tmp_path / "on")["weights_sha256"] == summary(run)["weights_sha256"]
    assert "float weights" in shell(*script, "FP32", lone, status=2).stderr
    assert "gone.ckpt" in shell(*script, "PRETRAINED", "gone.ckpt", *network, status=2).stderr

    last = run / "checkpoint" / files[-1]
    words = (FOLDER, "mine.yaml", "cifar-10-verify-bin", last, *network)
    top1 = summary(run)["metrics"]["top1"]
    assert f"{{'top_1_accuracy': {top1}," in shell("scripts/run_eval_gpu.sh", *words).stdout
    words = ("--config_path", "mine.yaml", "--checkpoint_file_path", last, *network)
    shell("run.sh", "export.py", *words, "--height", 24, "--width", 20)
    graph = ms.nn.GraphCell(ms.load(str(tmp_path / "resnet18.mindir")))
    assert graph(ms.ops.ones((3, 3, 24, 20))).shape == (3, 10)


@pytest.mark.release
def test_a_lone_packed_file_scores_as_its_a8_run_on_two_ranks(shell, sample, tmp_path):
    flags = ("--recipe", "demo", "--data", sample, "--quant-type", "W2A8", "--act-quant-delay", 1)
    shell("run.sh", "train", *flags, "--epochs", 1, "--nproc", 2, "--batch-size", 4)
    run = tmp_path / "runs" / "demo"
    assert (run / "checkpoint" / "ckpt_0" / "resnet-1_3.ckpt").is_file()
    assert read_arrays(checkpoints(run)[-1])["conv1.output_range.active"] == 1
    lone = shutil.copy(run / "export" / "resnet8.slb", tmp_path / "small")
    shell("run.sh", "eval", "--checkpoint", lone, "--data", sample, "--out", "scored")
    assert summary(tmp_path / "scored")["metrics"] == pytest.approx(summary(run)["metrics"])
    page = (run / "report.html").read_text()
    assert "packed bytes" in page and 'alt="temperature' in page


@pytest.mark.slow
def test_ranks_end_with_equal_weights_and_take_mean_gradients(sample, tmp_path):
    script = Path(__file__).parents[1] / "one_rank.py"
    cluster = Cluster(2, 1, 0, None)
    launch.launch(Config(rank_timeout=200), cluster, [str(sample), str(tmp_path)], str(script))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"] != first["weights_before"]
    assert first["first_loss"] != second["first_loss"]
    assert first["weight_after_one_step"] == second["weight_after_one_step"] == pytest.approx(-1.5)


@pytest.mark.slow
def test_a_rank_that_finds_no_scheduler_names_the_remedy(shell, sample, monkeypatch):
    host, port = free_master().split(":")
    from_msrun = {"ROLE": "MS_WORKER", "NODE_ID": 0, "WORKER_NUM": 2, "WORKER_IP": host}
    from_msrun |= {"SCHED_HOST": host, "SCHED_PORT": port, "TOPO_TIMEOUT": 3, "NODE_TIMEOUT": 3}
    for name, value in from_msrun.items():
        monkeypatch.setenv(f"MS_{name}", str(value))
    done = shell("run.sh", "train", "--recipe", "demo", "--data", sample, "--nproc", 2, status=1)
    (line,) = done.stderr.splitlines()
    assert "could not meet" in line and "--node-rank" in line and "log directory" not in line


def test_calibration_gives_the_hard_weights_statistics_and_leaves_bn_alone(group, sample, tmp_path):
    run = create_training(group, sample, tmp_path, enable_bn_calibration=True, epochs=1)
    train_the_rest(run)
    weights = slb.hard_weights(run.network)
    plan = list(order.draw_training_batches(20, 5, 1, 1, 0, 0, 1))
    outputs = [
        ms.ops.conv2d(ms.Tensor(pixels), ms.Tensor(weights["conv1.weight"]), None, 1, "same")
        for _, pixels in loader.load_batches(run.config, run.data.train, plan)
    ]
    means = np.mean([output.asnumpy().mean((0, 2, 3)) for output in outputs], 0)
    variances = np.mean([output.asnumpy().var((0, 2, 3)) for output in outputs], 0)
    np.testing.assert_allclose(weights["bn1.moving_mean"], means, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(weights["bn1.moving_variance"], variances, rtol=2e-3)
    assert run.network.bn1.use_batch_statistics is None


@pytest.mark.release
def test_boost_freezes_gradients_and_resumes_to_the_same_bits(group, sample, tmp_path):
    settings = {"boost_mode": "O2", "t_end_time": 1.0, "epochs": 2}
    runs = [
        create_training(group, sample, tmp_path / name, **settings) for name in ("whole", "resumed")
    ]
    train_the_rest(runs[0])
    assert any(name.startswith("boost_") for name in runs[0].optimizer_state)
    first = verify(runs[0].checkpoint_folder / "0", "mindspore_slb")
    checkpointing.resume(runs[1], first)
    train_the_rest(runs[1])
    whole, resumed = (read_arrays(run.checkpoint_folder / "1") for run in runs)
    assert (whole["end_point.weight"] != read_arrays(first.folder)["end_point.weight"]).any()
    for name, values in whole.items():
        np.testing.assert_array_equal(resumed[name], values, err_msg=name)


def test_pre_trained_has_its_counters_and_filter_weight_drops_the_classifier(group, sample):
    donor = create_training(group, sample, None, seed=2)
    stored = {p.name: p.asnumpy() + 1 for p in donor.network.get_parameters()}
    source = SavedWeights(Path("a.ckpt"), stored)
    run = create_training(group, sample, None)
    fresh = run.network.end_point.weight.asnumpy().copy()
    run.config = replace(
        run.config, pre_trained=source.path, filter_weight=True, has_trained_epoch=2
    )
    checkpointing.start_from(run, source)
    assert run.progress.next_epoch == 2
    np.testing.assert_array_equal(run.network.conv1.scores.asnumpy(), stored["conv1.scores"])
    np.testing.assert_array_equal(run.network.end_point.weight.asnumpy(), fresh)
    with pytest.raises(UsageError, match="--epoch-size"):
        checkpointing.start_from(run, replace(source, arrays=stored | {"epoch_num": np.array(4)}))
    with pytest.raises(UsageError, match="holds a W1 network, not W4"):
        resolve._resolve_network(Config(quant_type="W4", origins={"quant_type": "flags"}), source)
