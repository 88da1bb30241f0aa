"""The network and the training step, against formulas."""

import dataclasses
import itertools
import math
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from common.logging import Log
from common.run.steps import Steps
from common.run.training_state import TrainingState
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import optimizers, precision, profiler, program
from paddle_resnet.engine.epoch import train_one_epoch
from paddle_resnet.modeling import resnet
from tests import mixed_loss, parity

TINY = Config(model="ResNet8", image_shape=(3, 16, 16), batch_size=6, replicas=1)
IMAGES = np.random.default_rng(0).standard_normal((6, 3, 16, 16), dtype=np.float32)
LABELS = np.array([0, 1, 2, 6, 6, 3])


def batches(images=IMAGES):
    return itertools.repeat(Batch([], paddle.to_tensor(images), paddle.to_tensor(LABELS)))


def build(classes=7, **changes):
    config = dataclasses.replace(TINY, **changes)
    trainer = program.build(config, resnet.create(config, classes), ProcessGroup())
    trainer.optimizer.set_lr(0.1)
    return trainer


@pytest.mark.parametrize(("name", "count"), [("ResNet50", 25_557_032), ("ResNet18", 11_689_512)])
def test_the_networks_have_their_published_size(name, count):
    network = resnet.create(Config(model=name, image_shape=(3, 224, 224)), 1000)
    assert sum(int(p.size) for p in network.parameters() if not p.stop_gradient) == count
    weights = network.copy_weights()
    projection = weights["layer4.0.downsample.0.weight"]
    assert projection.std() == pytest.approx(math.sqrt(2 / projection.shape[1]), rel=0.02)
    bound = 1 / math.sqrt(len(weights["fc.weight"]))
    assert np.abs(weights["fc.weight"]).max() == pytest.approx(bound, rel=0.01)
    assert (weights["layer4.0.bn2.weight"] == 1).all()


def test_the_schedule_is_the_references():
    rates = [
        optimizers.compute_learning_rate(Config(replicas=8), s, 10) for s in (0, 25, 50, 475, 900)
    ]
    assert rates == pytest.approx([0, 1.024, 2.048, 1.024, 0])
    assert optimizers.compute_learning_rate(Config(epochs=2), 10, 10) == pytest.approx(0.128)


@pytest.mark.parametrize("classes", [7, 1500])
def test_the_loss_is_cross_entropy_against_smoothed_labels(classes):
    trainer = build(classes)
    logits = trainer.network(paddle.to_tensor(IMAGES)).numpy().astype(np.float64)
    log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    loss = -((0.9 * np.eye(classes)[LABELS] + 0.1 / classes) * log_p).sum(1).mean()
    place = (np.argsort(-logits) == LABELS[:, None]).argmax(1)
    expected = [loss, (place < 1).mean(), (place < 5).mean()]
    assert trainer.step(batches()).numpy() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bn_weight_decay", [False, True])
def test_momentum_and_the_decay_rule(bn_weight_decay):
    trainer = build(weight_decay=0.5, bn_weight_decay=bn_weight_decay)
    trained = {n: p for n, p in trainer.network.named_parameters() if not p.stop_gradient}
    expected = {name: parameter.numpy() for name, parameter in trained.items()}
    velocity = dict.fromkeys(trained, 0)
    for _ in range(2):
        sum(2 * parameter.sum() for parameter in trained.values()).backward()
        trainer.optimizer.step()
        trainer.optimizer.clear_grad()
        for name in trained:
            decay = 0 if ("bn" in name or "downsample.1" in name) and not bn_weight_decay else 0.5
            velocity[name] = 0.875 * velocity[name] + 2 + decay * expected[name]
            expected[name] = expected[name] - 0.1 * velocity[name]
    for name, parameter in trained.items():
        np.testing.assert_allclose(parameter.numpy(), expected[name], atol=1e-6, err_msg=name)


def test_static_eager_and_channels_last_train_alike():
    static, eager, last = build(), build(eager=True), build(data_layout="NHWC")
    assert static.objective.forward.__class__.__name__ == "ASTStaticFunction"
    for _ in range(2):
        static.step(batches())
        eager.step(batches())
        last.step(batches(IMAGES.transpose(0, 2, 3, 1).copy()))
    for name, values in static.network.copy_weights().items():
        np.testing.assert_allclose(eager.network.copy_weights()[name], values, atol=1e-5)
        np.testing.assert_allclose(last.network.copy_weights()[name], values, atol=1e-4)


def test_accumulating_a_batch_twice_equals_training_on_it_once():
    once, twice = build(eager=True), build(eager=True, replicas=2)
    once.step(batches())
    twice.step(batches())
    assert once.network.copy_weights()["bn1._mean"].any()
    for name, values in once.network.copy_weights().items():
        np.testing.assert_allclose(
            twice.network.copy_weights()[name], values, atol=1e-6, err_msg=name
        )


def test_a_frozen_backbone_keeps_its_weights_and_statistics():
    trainer = build(freeze_backbone=True)
    before = trainer.network.copy_weights()
    steps = Steps(trainer.config, trainer.group, Log(), TrainingState(next_epoch=1))
    train_one_epoch(trainer, batches(), 2, steps, save=pytest.fail)
    changed = {
        n for n, v in trainer.network.copy_weights().items() if not np.array_equal(v, before[n])
    }
    assert changed == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize(("dynamic", "scale"), [(True, 102.4), (False, 128)])
def test_the_loss_scaler_skips_and_counts_overflows(monkeypatch, dynamic, scale):
    """Paddle's real scaler on float32 CPU tensors; only its check for a GPU is bypassed."""
    config = dataclasses.replace(TINY, amp=True, scale_loss=128, use_dynamic_loss_scaling=dynamic)
    place = SimpleNamespace(_expected_place=SimpleNamespace(is_gpu_place=lambda: True))
    monkeypatch.setattr("paddle.amp.grad_scaler._dygraph_tracer", lambda: place)
    scaled, plain = build(eager=True), build(eager=True)
    scaled.scaler = precision.LossScaler(config)
    scaled.step(batches())
    plain.step(batches())
    for _ in range(2):
        scaled.scaler.backward(scaled.network.fc.weight.sum() * math.inf)
        assert not scaled.scaler.step(scaled.optimizer)
        scaled.optimizer.clear_grad()
    for name, values in plain.network.copy_weights().items():
        np.testing.assert_allclose(scaled.network.copy_weights()[name], values, atol=1e-6)
    restored = precision.LossScaler(config)
    restored.restore(scaled.scaler.get_state())
    assert restored.get_state().skipped == 2
    assert restored.get_state().scaler["scale"] == pytest.approx([scale])


def test_the_profiler_captures_the_named_steps(monkeypatch):
    calls = []

    class Recorder:
        def __getattr__(self, name):
            return lambda *words: calls.append(" ".join([name.removeprefix("nvprof_"), *words]))

    monkeypatch.setattr(profiler, "core", Recorder())
    for name, value in {
        "ENABLE_PROFILE": 1,
        "PROFILE_START_STEP": 2,
        "PROFILE_STOP_STEP": 3,
    }.items():
        monkeypatch.setenv(name, str(value))
    capture = profiler.Profiler(on_gpu=True)
    for index in range(capture.limit_steps(100)):
        with capture.mark_step(index, "Training"):
            pass
    assert calls == [
        "start",
        "enable_record_event",
        "nvtx_push Iter-2-Training",
        "nvtx_pop",
        "stop",
    ]


def test_the_loss_of_mixed_images_follows_its_definition():
    trainer, weights = build(), np.linspace(0, 1, 6, dtype=np.float32)
    inputs = [paddle.to_tensor(part) for part in (IMAGES, LABELS, LABELS[::-1].copy(), weights)]
    logits = trainer.network(inputs[0]).numpy()
    expected = mixed_loss.expected(logits, LABELS, LABELS[::-1], weights, smoothing=0.1)
    assert float(trainer.objective(*inputs)[0]) == pytest.approx(expected, rel=1e-5)


def test_adamws_first_step_is_the_rate_and_its_decay_spares_bn():
    trainer = build(optimizer="AdamW", weight_decay=0.5)
    before = trainer.network.copy_weights()
    trainer.step(batches())
    after = trainer.network.copy_weights()
    for name, decay_factor in (("conv1.weight", 1 - 0.1 * 0.5), ("bn1.weight", 1)):
        np.testing.assert_allclose(abs(after[name] - decay_factor * before[name]), 0.1, rtol=0.01)


def test_three_updates_are_those_of_the_other_frameworks():
    training = {
        "momentum": parity.MOMENTUM,
        "weight_decay": 0,
        "label_smoothing": 0,
        "batch_size": 8,
    }
    config = Config(model="ResNet18", image_shape=(3, 64, 64), replicas=1, **training)
    first = parity.first_weights()
    network = resnet.create(config, parity.CLASSES, first | {"fc.weight": first["fc.weight"].T})
    trainer, losses = program.build(config, network, ProcessGroup()), []
    trainer.optimizer.set_lr(parity.RATE)
    for images, labels in zip(parity.IMAGES.transpose(0, 1, 4, 2, 3), parity.LABELS, strict=True):
        batch = Batch([], paddle.to_tensor(images.copy()), paddle.to_tensor(labels))
        losses.append(float(trainer.step(iter([batch]))[0]))
    last = network.copy_weights()
    parity.check(losses, last | {"fc.weight": last["fc.weight"].T})
