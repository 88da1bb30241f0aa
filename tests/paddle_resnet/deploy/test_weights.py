"""Weights from elsewhere, warm starts and exports."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_resnet.config import Config
from paddle_resnet.deploy import exporting, weight_files, weight_loader
from paddle_resnet.modeling import resnet
from tests import known_logits
from tests.contract.driver import summary

SMALL = Config(model="ResNet8", image_shape=(3, 16, 16), seed=3)


def stored(run):
    return weight_files.read_params(max(Path(run).glob("*/*/*.pdparams")))[1]


def test_the_references_checkpoint_opens(tmp_path, run, tiny):
    network = resnet.create(SMALL, 4)
    legacy = {t.name.replace("norm2d", "norm"): t.numpy() for t in network.parameters()}
    assert {"conv2d_8.w_0", "batch_norm_8.w_2", "linear_0.b_0"} <= legacy.keys()
    folder = tmp_path / "old" / "0"
    folder.mkdir(parents=True)
    (folder / "resnet_50_paddle.pdparams").write_bytes(pickle.dumps(legacy, protocol=2))
    velocities = {"conv2d_0.w_0_velocity_0": np.ones_like(legacy["conv2d_0.w_0"])}
    (folder / "resnet_50_paddle.pdopt").write_bytes(pickle.dumps(velocities))
    name, weights = weight_files.read_params(folder / "resnet_50_paddle.pdparams")
    assert name == "ResNet8"
    assert all(
        np.array_equal(weights[key], values) for key, values in network.copy_weights().items()
    )
    flags = "--from-checkpoint old --last-epoch-of-checkpoint auto --momentum 1"
    printed = run(f"train.py {tiny} {flags} --lr 0 --weight-decay 0")
    assert "Epoch: 1 " in printed and "Epoch: 0 " not in printed
    (state,) = Path("checkpoint").rglob("*.pdopt")
    assert weight_files.read_optimizer(state, name)[0]["conv1.weight"].mean() > 0.5


def test_a_pickle_that_would_run_code_is_refused(tmp_path, run, sample):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "w.pdparams").write_bytes(pickle.dumps({"conv1.weight": Trap()}))
    assert "mkdir" in run(f"eval --checkpoint w.pdparams --data {sample}", status=2)
    assert not (tmp_path / "ran").exists()


def test_a_local_safetensors_file_gets_a_new_classifier_and_a_fourth_channel(run, sample):
    weights = resnet.create(SMALL, 9).copy_weights()
    renamed = {
        name.replace("_mean", "running_mean").replace("_variance", "running_var"): values
        for name, values in (weights | {"fc.weight": weights["fc.weight"].T.copy()}).items()
    }
    save_file(renamed | {"bn1.num_batches_tracked": np.array(5)}, "w.safetensors")
    flags = f"--pretrained w.safetensors --data {sample} --crop-size 16 --batch-size 4"
    assert "new classifier" in run(f"train {flags} --freeze-backbone --epochs 1")
    trained = stored("runs/default")
    assert np.array_equal(trained["conv1.weight"][:, :3], weights["conv1.weight"])
    assert trained["conv1.weight"].shape[1] == 4 and trained["fc.weight"].shape == (64, 4)
    assert "already finished" in run(f"train {flags} --freeze-backbone --epochs 1")
    assert "--classes" in run(f"eval {flags}", status=2)
    assert "holds a ResNet8" in run(f"eval {flags} --model-arch-name ResNet18", status=2)


def test_a_warm_start_keeps_the_classifier_only_for_the_same_classes(run, tiny, sample, tmp_path):
    run(f"train {tiny} --out first --run-scope train_only")
    flags = "--checkpoint first --batch-size 4 --epochs 1 --lr 0 --run-scope train_only"
    run(f"train --data {sample} {flags} --out same")
    assert np.array_equal(stored("same")["fc.weight"], stored("first")["fc.weight"])
    other = shutil.copytree(sample / "train", tmp_path / "other")
    (other / "disc").rename(other / "dot")
    assert "new classifier" in run(f"train --data other {flags} --out renamed")


def test_eval_of_a_divided_folder_scores_the_held_out_images(run, tiny, sample):
    shutil.copytree(sample / "train", "photos")
    run(f"train {tiny} --data photos --seed 9 --group-similar false --out a --data-layout NHWC")
    shutil.copytree("photos", "moved")
    for flags in ("a", "a/export --data photos", "a --data moved"):
        run(f"eval --checkpoint {flags} --out b")
        assert summary(Path("b"))["examples"] == 4
        assert summary(Path("b"))["metrics"] == pytest.approx(summary(Path("a"))["metrics"], 1e-4)
    run(f"eval --checkpoint a --data {sample / 'val'} --out b")
    assert summary(Path("b"))["examples"] == 12
    assert paddle.load("a/ResNet8/1/resnet_50_paddle.pdparams")["fc.bias"].shape == [4]


def test_an_export_that_disagrees_is_not_kept(run, tiny, monkeypatch):
    monkeypatch.setattr(
        exporting, "open_in_onnxruntime", lambda _: lambda images: np.full((2, 4), 9)
    )
    assert "the export was not kept" in run(f"train {tiny} --out a", status=1)
    assert not list(Path("a/export").iterdir())
    assert summary(Path("a"))["status"] == "failed"
    monkeypatch.setattr(exporting, "open_in_onnxruntime", exporting.open_in_paddle)
    assert "2 of 2 epochs done" in run(f"train {tiny} --out a")
    assert json.loads(Path("a/export/manifest.json").read_text())["classes"][0] == "cross"


@pytest.mark.parametrize(("loader", "slack"), [("plain", 2), ("dali", 4)])
@pytest.mark.slow
def test_the_pretrained_resnet50_gets_the_known_answer(real_data, run, loader, slack):
    if loader == "dali" and sys.platform != "linux":
        pytest.skip("DALI is for Linux")
    Path("data").symlink_to(real_data / "imagenet-val-300")
    flags = f"--data data --classes data/classes.txt --loader {loader} --out a"
    run(f"eval --pretrained timm/resnet50.a1_in1k {flags}")
    metrics = summary(Path("a"))["metrics"]
    assert (metrics["top1"] * 300, metrics["top5"] * 300) == pytest.approx((256, 285), abs=slack)


def test_the_pretrained_resnet50_gives_torchvisions_logits(real_data):
    source = weight_loader.load_with_classifier(Config(pretrained=known_logits.PRETRAINED), print)
    network = resnet.create(Config(image_shape=(3, 224, 224)), 1000, source.weights)
    network.eval()
    logits = network(paddle.to_tensor(known_logits.tensor())).numpy()
    np.testing.assert_allclose(logits, known_logits.logits(), rtol=0, atol=5e-4)
