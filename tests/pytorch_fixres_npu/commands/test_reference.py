"""The reference's entry scripts, console lines, Python interface and test cases."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from pytorch_fixres_npu import FOLDER, arguments
from pytorch_fixres_npu.modeling import networks
from tests.contract.driver import free_master, summary


@pytest.mark.slow
def test_the_five_scripts_chain_with_their_flags_files_and_lines(run, sample):
    common = f"--imnet_path {sample} --batch 4 --device cpu --job-id 7 --shared_folder_path cache"
    small = "--architecture ResNet8 --input_size 16 --learning_rate 0.02 --epochs 2"
    printed = run(f"main_resnet50_scratch.py {common} {small}")
    top1 = summary(Path("cache/7"))["metrics"]["top1"]
    for line in (
        "Start epoch 1",
        r"\[01, 00009] loss: \d\.\d{3} time: \d\.\d{3}",
        r"Epoch 1: \d+\.\d fps",
        rf"Accuracy of the network on the 12 test images: {100 * top1:.1f}%",
        r"Loss of the network on the 12 test images: \d+\.\d{3}",
        f"accuracy val epoch 1 acc= {top1}",
    ):
        assert re.search(f"^{line}$", printed, re.MULTILINE), line
    assert printed.endswith(f"\nValidation accuracy: {top1}\n")
    stored = torch.load("cache/7/checkpoint.pth", weights_only=True)
    assert (stored["epoch"], stored["accuracy"]) == (1, top1)
    assert {"model", "optimizer", "lr_scheduler"} <= stored.keys()
    assert Path("cache/7/checkpoint_0.pth").is_file()

    run(f"main_finetune.py {common} --input-size 32 --resnet-weight-path cache/7/checkpoint.pth")
    tuned = summary(Path("cache/finetune/7"))["metrics"]["top1"]
    weights = "--weight-path cache/finetune/7/checkpoint_0.pth --input-size 32 --device cpu"
    percent = round(100 * tuned, 4)
    *_, scores, last = run(f"main_evaluate_imnet.py --imnet-path {sample} {weights}").splitlines()
    assert scores.startswith(f"{{'val_top1': {percent}, 'val_top5': ")
    assert last == f"Validation accuracy: ({percent}, 100.0)"

    extract = f"main_extract.py --dataset-path {sample}/val {weights} --save-path arrays"
    run(extract)
    assert np.load("arrays/ResNet8_embedding.npy").shape == (12, 64)
    assert np.load("arrays/ResNet8_softmax.npy").sum(axis=1) == pytest.approx(1)
    scoring = "main_evaluate_softmax.py --architecture ResNet8 --save-path arrays"
    assert run(scoring) == f"Top-1 Accuracy: {100 * tuned:.1f}\n"
    assert "exists" in run(extract, status=2)
    assert "softmax_v2.npy" in run(f"{scoring} --version v2", status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("main_finetune.py --EfficientNet-models b0", "is for --architecture EfficientNet"),
        ("main_finetune.py --architecture ResNet50", "needs --checkpoint"),
        ("main_finetune.py --resnet_weight_path model_best.pth", "model_best.pth does not exist"),
        ("main_resnet50_scratch.py --imnet_path nowhere", "nowhere is not a folder"),
        ("main_resnet50_scratch.py --num_tasks 2 --global_rank 2", "--num-tasks"),
    ],
)
def test_a_failure_exits_with_its_cause(run, line, message):
    printed = run(f"{line} --device cpu", status=2)
    assert message in printed and printed.endswith("Job failed\n")


@pytest.mark.slow
def test_the_trainer_works_under_the_references_name(sample, tmp_path):
    program = f"""
from imnet_resnet50_scratch import ClusterConfig, Trainer, TrainerConfig
config = TrainerConfig(
    data_folder="", epochs=1, lr=0.02, input_size=16, batch_per_gpu=4, save_folder="{tmp_path}",
    workers=2, imnet_path="{sample}", local_rank=0, global_rank=0, num_tasks=1, job_id="j")
print(Trainer(config, ClusterConfig("gloo", "env://"), architecture="ResNet8")())
from setproctitle import getproctitle
print(getproctitle())
"""
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=FOLDER, text=True)
    assert lines.splitlines()[-2:] == [
        str(summary(tmp_path / "j")["metrics"]["top1"]),
        "FIXRES - train",
    ]


def by_hand(tiny, out, size, ranks, program=(FOLDER / "main_resnet50_scratch.py",)):
    script = [sys.executable, *program, *tiny.split(), "--out", out]
    script += ["--num_tasks", str(size), "--addr", free_master(), "--rank-timeout", "60"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = [subprocess.Popen([*script, *rank.split()], **options) for rank in ranks]
    try:
        return [(process.communicate(timeout=120)[0], process.returncode) for process in started]
    finally:
        for process in started:
            process.kill()


@pytest.mark.slow
def test_ranks_started_by_hand_get_their_own_data(run, tiny, tmp_path):
    """As in the port's scripts, only --local_rank tells them apart."""
    flags = f"{tiny} --precision float32 --epochs 1"
    results = by_hand(flags, tmp_path / "two", 2, ["--local_rank 0", "--local_rank 1"])
    assert [status for _, status in results] == [0, 0], results
    run(f"main_resnet50_scratch.py {flags} --replicas 2 --out one")
    two, one = (torch.load(f"{name}/checkpoint.pth")["model"] for name in ("two", "one"))
    for name in ("fc.weight", "conv1.weight", "bn1.running_mean"):
        torch.testing.assert_close(two[name], one[name], atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names in /proc")
def test_no_thread_of_gloo_outlives_a_command(tiny, tmp_path):
    """One that wakes while Python exits aborts the process."""
    program = f"""
import pathlib, sys
sys.path.insert(0, {str(FOLDER.parent)!r})
from pytorch_fixres_npu import cli
status = cli.main(script="main_resnet50_scratch.py")
print("threads:", [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")])
sys.exit(status)
"""
    ranks = ["--local_rank 0", "--local_rank 1"]
    for text, status in by_hand(f"{tiny} --device cpu", tmp_path, 2, ranks, ("-c", program)):
        assert status == 0 and "gloo" not in text.split("threads:")[1], text


@pytest.mark.release
def test_a_rank_started_twice_by_hand_ends_them_all(tiny, tmp_path):
    results = by_hand(tiny, tmp_path, 3, ["", "--global_rank 1", "--global_rank 1"])
    assert all(status and "Traceback" not in text for text, status in results), results
    assert "started twice" in results[0][0]


def case(name, folder, *words):
    env = os.environ | {"PYTHON": sys.executable}
    command = ["bash", FOLDER / "test" / f"{name}.sh", f"--output_path={folder}/out", *words]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.release
def test_the_ports_cases_chain_from_training_to_evaluation(sample, tmp_path):
    flags = (f"--data_path={sample}", "--device=cpu", "--batch=4")
    train = case(
        "train_performance_1p", tmp_path, *flags, "--architecture=ResNet8", "--input_size=16"
    )
    flags += ("--input_size=32",)
    tune = case("finetune_full_8p", tmp_path, *flags, "--nproc=2", "--epochs=1", "--workers=1")
    score = case("train_eval_8p", tmp_path, *flags, "--nproc=1")
    for result in (train, tune, score):
        assert result.returncode == 0, result.stdout + result.stderr
        assert re.search(r"^Final Performance images/sec : \d+\.\d$", result.stdout, re.MULTILINE)
    top1 = summary(tmp_path / "train_cache/finetune/full_2p")["metrics"]["top1"]
    assert f"Final Finetune Accuracy : {top1}\nE2E Finetuning Duration sec : " in tune.stdout
    assert f"Final Train Accuracy : {top1}\n" in score.stdout
    logs = tmp_path / "out" / "0"
    assert {"train_0.log", "finetune_0.log", "evaluation_0.log"} <= set(os.listdir(logs))
    name = "FixRes_for_PyTorch_bs4_1p_perf"
    facts = dict(line.split(" = ") for line in (logs / f"{name}.log").read_text().splitlines())
    assert float(facts["TrainingTime"]) == pytest.approx(4000 / float(facts["ActualFPS"]), abs=0.01)
    assert (facts["RankSize"], facts["CaseName"]) == ("1", name) and float(facts["ActualLoss"]) > 0
    assert float((logs / f"train_{name}_loss.txt").read_text()) > 0


def test_a_case_fails_when_its_program_does(tmp_path):
    result = case("train_full_1p", tmp_path, "--data_path=x", "--device=cpu", "--epochs=0")
    assert result.returncode == 2 and "Final" not in result.stdout


@pytest.mark.parametrize(
    ("recipe", "size", "epochs", "top1"),
    [("", 224, 120, 0.77), ("-finetune-v1", 384, 56, 0.79), ("-finetune-v2", 384, 31, 0.791)],
)
def test_the_published_recipes(recipe, size, epochs, top1):
    _, config, _ = arguments.read(["train", "--recipe", f"imagenet{recipe}", "--data", "x"])
    assert (config.image_size, config.epochs, config.resize) == (size, epochs, "height")
    assert (config.replicas, config.batch_size, config.expected.metrics) == (8, 64, {"top1": top1})


@pytest.mark.slow
def test_a_vendors_checkpoint_is_held_against_its_recipes_figure(run, sample):
    tensors = networks.create("ResNet8", 4).state_dict()
    torch.save({"model": {f"module.{name}": t for name, t in tensors.items()}}, "theirs.pth")

    def verdict(top1, flags=""):
        figure = {"metrics": {"top1": top1}, "tolerance": 0, "source": "their paper"}
        expected = figure | {"examples": {"train": 1281167, "val": 12}}
        recipe = {"model": "ResNet8", "image_size": 16, "epochs": 120, "expected": expected}
        Path("theirs.yaml").write_text(yaml.safe_dump(recipe))
        printed = run(f"eval --checkpoint theirs.pth --recipe theirs.yaml --data {sample} {flags}")
        assert "their paper" in printed
        return printed.partition("Verdict: ")[2].splitlines()[0]

    assert (verdict(0.05), verdict(0.99)) == ("reproduced", "below")
    assert verdict(0.05, "--image-size 32") == "not comparable"
