"""The check of a back end's step: what it catches, what it passes and what it leaves alone."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from common.errors import RunError
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import backends, program, step_check
from paddle_resnet.modeling import resnet

IMAGES = np.random.default_rng(0).standard_normal((8, 3, 32, 32), dtype=np.float32)
LABELS = np.arange(8) % 3


class RoundToFloat16(paddle.autograd.PyLayer):
    @staticmethod
    def forward(_, x):
        return x.astype("float16").astype("float32")

    @staticmethod
    def backward(_, gradient):
        return gradient.astype("float16").astype("float32")


def create_batch():
    return Batch([], paddle.to_tensor(IMAGES), paddle.to_tensor(LABELS))


def build(change=None, model="ResNet8", **settings):
    """Build a trainer whose back end is the eager step, with the hooks that `change` registers."""
    config = Config(model=model, image_shape=(3, 32, 32), replicas=1, **settings)
    network = resnet.create(config, 3)
    trainer = program.build(dataclasses.replace(config, eager=True), network, ProcessGroup())
    eager = trainer.local_objective

    def run_changed(*inputs):
        hooks = change(network) if change else []
        try:
            return eager(*inputs)
        finally:
            for hook in hooks:
                hook.remove()

    return dataclasses.replace(trainer, config=config, local_objective=run_changed)


def round_every_layer(network):
    kinds = (paddle.nn.Conv2D, paddle.nn.BatchNorm2D)
    return [
        layer.register_forward_post_hook(lambda _, __, output: RoundToFloat16.apply(output))
        for layer in network.sublayers()
        if isinstance(layer, kinds)
    ]


def halve_a_gradient(network):
    def halve(_, __, output):
        return (output + output.detach()) / 2

    return [network.layer2[0].conv2.register_forward_post_hook(halve)]


def drop_a_gradient(network):
    return [network.conv1.register_forward_post_hook(lambda _, __, output: output.detach())]


def overflow(network):
    return [network.fc.register_forward_post_hook(lambda _, __, output: output * np.inf)]


def forget_a_statistic(network):
    bn = network.layer3[0].bn1
    before = bn._variance.numpy()
    return [bn.register_forward_post_hook(lambda *_: bn._variance.set_value(before))]


def train_a_frozen_layer(network):
    network.layer1[0].bn2.train()
    return []


def fail_to_compile(_):
    raise OSError("(External) NVRTC error:\n cannot open source file")


@pytest.mark.parametrize("settings", [{}, {"freeze_bn": True}, {"qat": True}])
def test_a_step_that_only_rounds_differently_passes(settings):
    assert step_check.find_problem(build(round_every_layer, **settings), create_batch()) == ""


@pytest.mark.release
def test_a_new_resnet50s_rounding_passes_and_its_wrong_gradient_does_not():
    assert step_check.find_problem(build(round_every_layer, "ResNet50"), create_batch()) == ""
    assert "gradient" in step_check.find_problem(
        build(halve_a_gradient, "ResNet50"), create_batch()
    )


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (halve_a_gradient, {}, "the gradient of"),
        (drop_a_gradient, {}, "the gradient of conv1.weight"),
        (overflow, {}, "the loss"),
        (forget_a_statistic, {}, "the statistic layer3.0.bn1._variance"),
        (train_a_frozen_layer, {"freeze_bn": True}, "disagrees"),
        (fail_to_compile, {"backend": "cinn"}, "NVRTC error: cannot open source file"),
    ],
)
def test_a_wrong_step_is_caught_and_changes_nothing(change, settings, words):
    trainer = build(change, **settings)
    before = trainer.network.copy_weights()
    assert words in step_check.find_problem(trainer, create_batch())
    np.testing.assert_equal(trainer.network.copy_weights(), before)
    assert all(parameter.grad is None for parameter in trainer.network.parameters())


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"fuse_resunit": True}, "--fuse-resunit false"),
        ({"amp": True, "data_layout": "NHWC"}, "--backend static"),
        ({"backend": "cinn"}, "--backend static"),
        ({}, "--backend eager"),
    ],
)
def test_the_error_names_the_next_plainer_back_end(monkeypatch, settings, flag):
    monkeypatch.setattr(step_check, "find_problem", lambda *_: "disagrees.")
    with pytest.raises(RunError, match=f"again with {flag}"):
        step_check.require_agreement(build(**settings), create_batch())


def test_a_rank_with_a_right_step_stops_if_another_has_a_wrong_one(monkeypatch):
    trainer = build()
    trainer.group = ProcessGroup(rank=0, size=3)
    monkeypatch.setattr(ProcessGroup, "all_reduce_sum", lambda _, row: row + np.array([0, 0, 1]))
    assert "on rank 2" in step_check.find_problem(trainer, create_batch())


def test_it_draws_none_of_paddles_random_numbers():
    trainer = build()
    paddle.seed(1)
    expected = paddle.rand([4]).numpy()
    paddle.seed(1)
    step_check.find_problem(trainer, create_batch())
    np.testing.assert_equal(paddle.rand([4]).numpy(), expected)


def read_digest(out):
    return json.loads(Path(out, "summary.json").read_text())["weights_sha256"]


@pytest.mark.slow
def test_a_run_stops_at_a_wrong_step_and_a_checked_one_trains_as_before(run, tiny, monkeypatch):
    train = f"train {tiny} --device cpu --epochs 1 --mixup 0.2 --ema-decay 0.9"
    run(f"{train} --out unchecked")
    monkeypatch.setattr(step_check, "is_needed", lambda trainer: trainer.backend != "eager")
    assert "agrees with the eager step" in run(f"{train} --out checked")
    assert read_digest("checked") == read_digest("unchecked")

    create_objective = backends.create_objective

    def smooth_wrongly(backend, network, smoothing):
        return create_objective("eager", network, smoothing if backend == "eager" else 0.9)

    monkeypatch.setattr(backends, "create_objective", smooth_wrongly)
    assert "again with --backend eager" in run(f"{train} --out stopped", status=1)
    assert not list(Path("stopped").rglob("*.pdparams"))
