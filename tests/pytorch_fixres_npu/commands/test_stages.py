"""Fine-tuning, sweeps, and weights from elsewhere."""

import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from common import checkpoints
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import sampler
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.distributed import device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.modeling import networks
from tests import known_logits
from tests.contract.driver import summary
from tests.pictures import list_images


@pytest.mark.slow
def test_fine_tuning_takes_its_runs_data_sweeps_and_resumes(run, tiny, sample):
    shutil.copytree(sample / "train", "photos")
    run(f"train {tiny} --data photos --seed 4 --out first")
    stage = "finetune --checkpoint first --input-size 32 --batch 4 --epochs 3 --transform v2"
    assert "Accuracy before fine-tuning : " in run(f"{stage} --lr 0.5 --sizes 24 --out second")
    result = summary(Path("second"))
    # A fifth of the 20 images, and one more that its group of look-alikes brings along.
    assert result["examples"] == summary(Path("first"))["examples"] == 5
    assert list(result["sizes"]) == ["16", "24", "32"]
    assert result["sizes"]["32"]["top1"] == result["metrics"]["top1"]
    run("eval --checkpoint first --sizes 24 32 --out a")
    run("eval --checkpoint second/checkpoint.pth --sizes 16 24 --out b")
    assert summary(Path("b"))["sizes"] == result["sizes"]
    for size, scores in summary(Path("a"))["sizes"].items():
        assert scores == {"top1": result["sizes"][size]["top1_before"]}
    assert "before fine-tuning" in Path("b/report.html").read_text()

    shutil.rmtree("first")
    shutil.rmtree("second/checkpoints/2")
    assert "2 of 3 epochs done" in run(f"{stage} --lr 0.5 --sizes 24 --out second")
    for key in ("weights_sha256", "sizes"):
        assert summary(Path("second"))[key] == result[key]


@pytest.mark.parametrize("prefix", ["", "module."])
def test_the_references_checkpoints_load(run, sample, prefix):
    weights = networks.copy_weights(networks.create("ResNet8", 4, seed=5))
    stored = {prefix + name: tensor for name, tensor in weights.items()}
    content = {"epoch": 119, "accuracy": np.float64(0.77), "model": stored, "optimizer": {}}
    torch.save(content, "old.pth", _use_new_zipfile_serialization=False)
    run(f"eval --checkpoint old.pth --data {sample} --input-size 16 --out a")
    assert summary(Path("a"))["weights_sha256"] == weight_loader.digest(weights)
    del stored[f"{prefix}bn1.bias"]
    torch.save(content, "old.pth")
    assert "every tensor" in run(f"eval --checkpoint old.pth --data {sample}", status=2)


def test_a_pickle_that_would_run_code_is_refused(run, sample, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Trap()}, "w.pth")
    assert "more than tensors" in run(f"eval --checkpoint w.pth --data {sample}", status=2)
    assert not (tmp_path / "ran").exists()


def test_an_export_runs_at_any_size_and_starts_a_run_on_other_classes(run, tiny, sample):
    run(f"train {tiny} --out a")
    network = weight_loader.require(Config(checkpoint=Path("a")), print).build_network().eval()
    images = torch.randn(3, 3, 40, 40)
    (logits,) = onnxruntime.InferenceSession("a/export/model.onnx").run(
        None, {"images": images.numpy()}
    )
    np.testing.assert_allclose(logits, network(images).detach(), atol=1e-4)
    shutil.copytree(sample / "val", "three", ignore=shutil.ignore_patterns("ring"))
    flags = "--pretrained a/export/model.safetensors --data three --input-size 16 --batch 4"
    assert "a new classifier for 3 classes" in run(f"finetune {flags}")


@pytest.mark.slow
def test_the_pretrained_resnet50_gets_the_known_answers(real_data, run):
    network = (
        weight_loader.require(Config(pretrained=known_logits.PRETRAINED), print)
        .build_network()
        .eval()
    )
    logits = network(torch.from_numpy(known_logits.tensor())).detach()
    np.testing.assert_allclose(logits, known_logits.logits(), rtol=0, atol=5e-4)
    Path("data").symlink_to(real_data / "imagenet-val-300")
    flags = "--data data --classes data/classes.txt --out a"
    run(f"eval --pretrained {known_logits.PRETRAINED} {flags}")
    metrics = summary(Path("a"))["metrics"]
    assert (metrics["top1"] * 300, metrics["top5"] * 300) == pytest.approx((256, 285), abs=1.01)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_the_benchmark_times_the_baseline_and_leaves_no_process(run, workers):
    flags = f"--architecture ResNet8 --input-size 16 --batch 4 --device cpu --workers {workers}"
    assert "times the baseline" in run(f"benchmark --baseline --benchmark-steps 1 {flags}")
    assert not multiprocessing.active_children()


def test_a_run_resumes_only_in_its_precision_and_may_have_any_name(run, tiny):
    line = f"train {tiny} --out efficientnet"
    run(f"{line} --precision float32")
    assert "--precision float32 (now bfloat16)" in run(f"{line} --precision bfloat16", status=2)


@pytest.mark.slow
def test_after_few_steps_the_statistics_are_those_of_the_final_weights(run, tiny, sample):
    run(f"train {tiny} --batch 60 --out a")  # one batch an epoch
    source = weight_loader.require(Config(checkpoint=Path("a")), print)
    config = Config(image_size=16, batch_size=60)
    train, plan = list_images(sample).train, sampler.order_batches(config, 20, 1, 0, 1)
    (batch,) = Loader(config, ProcessGroup(device.select("cpu")), train).batches(plan)
    with torch.no_grad():
        features = source.build_network().conv1(
            Augment(torch.contiguous_format)(batch.pixels, batch.draws)
        )
    for name, expected in (("mean", features.mean((0, 2, 3))), ("var", features.var((0, 2, 3)))):
        torch.testing.assert_close(
            source.weights[f"bn1.running_{name}"], expected, rtol=1e-3, atol=1e-4
        )


def test_fine_tuning_fits_a_new_classifier_where_a_few_steps_would_not(run, tiny, sample):
    run(f"train {tiny} --out first")
    shutil.copytree(sample, "other")
    for folder in Path("other").glob("*/*"):
        folder.rename(folder.with_name(f"new {folder.name}"))
    for _ in range(2):  # the second finds it finished
        run("finetune --checkpoint first --data other --input-size 24 --batch 4 --out second")
    assert checkpoints.find_manifest(Path("second")).history[0]["train.top1"] > 0.9


def test_adapting_changes_the_classifier_alone(run, tiny):
    run(f"train {tiny} --train-size 8 --adapt --save-interval 1 --out first")
    before, after = (torch.load(f"first/checkpoint_{epoch}.pth")["model"] for epoch in (0, 1))
    assert {n for n in before if not before[n].equal(after[n])} == {"fc.weight", "fc.bias"}
