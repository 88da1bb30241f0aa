"""Which back end a run takes, and which it refuses."""

import json
import shutil
from pathlib import Path

import paddle
import pytest

from common.errors import UsageError
from paddle_resnet import arguments
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import backends, step_check
from tools.device_report import figures

PUBLISHED = "--recipe imagenet-amp"
GPU = ProcessGroup(gpu=0)


def read(flags):
    return arguments.read(["benchmark", *flags.split()]).config


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("", "static"),
        ("--amp", "static"),
        ("--data-layout NHWC", "static"),
        (PUBLISHED, "fused"),
        ("--recipe imagenet-amp-asp", "fused"),
        ("--recipe imagenet-amp-qat", "static"),
        ("--recipe own-data --amp --data-layout NHWC", "static"),
        (f"{PUBLISHED} --fuse-resunit", "resunit"),
        (f"{PUBLISHED} --backend cinn", "cinn"),
        (f"{PUBLISHED} --eager", "eager"),
    ],
)
def test_the_settings_choose_the_back_end(flags, backend):
    assert backends.choose(read(flags)) == backend


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--eager --backend cinn", "exclude each other"),
        ("--eager --fuse-resunit", "exclude each other"),
        ("--backend static --fuse-resunit", "exclude each other"),
        ("--compare --backend cinn", "leave out --backend"),
        ("--backend fused --amp", "--backend fused needs a GPU with --amp and --data-layout NHWC"),
        ("--recipe imagenet-amp-qat --fuse-resunit", "--fuse-resunit cannot be used with --qat"),
        ("--recipe transfer --amp --data-layout NHWC --backend fused", "all of it is frozen"),
    ],
)
def test_a_back_end_that_cannot_take_effect_is_refused(flags, words):
    with pytest.raises(UsageError, match=words):
        backends.require(read(flags), GPU)


@pytest.mark.parametrize(
    ("capability", "is_supported"),
    [((7, 0), False), ((7, 5), True), ((8, 0), True), ((8, 9), True), ((9, 0), False)],
)
def test_residual_units_are_for_turing_to_ada(monkeypatch, capability, is_supported):
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda _: capability)
    assert (backends.find_obstacle("resunit", read(PUBLISHED), GPU) == "") == is_supported


def test_cinn_is_never_left_out_in_silence(monkeypatch):
    config = read("--backend cinn")
    assert backends.find_obstacle("cinn", config, ProcessGroup()) == "needs a GPU"
    monkeypatch.setattr(paddle, "is_compiled_with_cinn", lambda: False)
    assert "build of Paddle" in backends.find_obstacle("cinn", config, GPU)
    monkeypatch.setattr(paddle, "is_compiled_with_cinn", lambda: True)
    assert backends.find_obstacle("cinn", config, GPU) == ""
    monkeypatch.setenv("ENABLE_CINN_IN_DY2ST", "0")
    assert "ENABLE_CINN_IN_DY2ST" in backends.find_obstacle("cinn", config, GPU)


@pytest.mark.release
def test_a_new_run_refuses_unusable_units_and_a_resumed_one_goes_on(run, tiny):
    train = f"train {tiny} --out run"
    assert "--fuse-resunit needs a GPU" in run(f"{train} --fuse-resunit", status=2)
    run(f"{train} --eager")
    shutil.rmtree("run/ResNet8/1")
    shutil.rmtree("run/export")
    printed = run(f"{train} --fuse-resunit")
    assert "Unused: --fuse-resunit" in printed
    assert "Resuming from" in printed


@pytest.mark.slow
def test_the_comparison_fails_if_a_back_end_is_wrong(run, monkeypatch):
    monkeypatch.setattr(step_check, "is_needed", lambda trainer: trainer.backend == "static")
    monkeypatch.setattr(step_check, "find_problem", lambda *_: "has a wrong loss.")
    sizes = "--model ResNet8 --image-size 16 --benchmark-steps 2 --batch-size 4"
    printed = run(f"benchmark --compare --device cpu {sizes}", status=1)
    assert "has a wrong loss" in printed
    assert "do not train with --backend static here" in printed


@pytest.mark.slow
def test_the_comparison_has_a_speed_or_a_reason_for_each_back_end(run):
    sizes = "--model ResNet8 --image-size 16 --benchmark-steps 2 --batch-size 4"
    printed = run(f"benchmark --compare --device cpu {sizes} --report-file log.json")
    record = json.loads(Path("log.json").read_text().splitlines()[-1][5:])["data"]
    assert record["eager.ips"] > 0
    assert record["static.ips"] > 0
    for backend in ("fused", "resunit", "cinn"):
        assert "needs a GPU" in record[f"{backend}.problem"]
    assert "a training takes --backend static" in printed

    reported = figures.COMMANDS["benchmark"].read(Path(), printed)
    speeds = {"--backend eager": record["eager.ips"], "--backend static": record["static.ips"]}
    assert reported.device == "cpu"
    assert reported.figures["samples_per_second"] == pytest.approx(speeds, abs=0.1)
