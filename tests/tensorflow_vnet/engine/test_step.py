"""The network, the losses and the update rules, against formulas in NumPy."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tensorflow_vnet.config import Config
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import optimizers
from tensorflow_vnet.engine.step import TrainStep
from tensorflow_vnet.modeling import losses
from tensorflow_vnet.modeling.vnet import Convolution, Unit, VNet
from tests.numpy_networks import Tape

RANDOM = np.random.default_rng(0)
VOLUMES = RANDOM.standard_normal((2, 8, 8, 8, 1), np.float32)
MASKS = (VOLUMES[..., 0] > 0).astype(np.uint8)


def small_step(**settings):
    config = Config(downscale_blocks=(1,), upscale_blocks=(), base_width=4, **settings)
    return TrainStep(config, ProcessGroup(), VNet(config, channels=1, labels=2))


def values(variables):
    return np.concatenate([variable.numpy().ravel() for variable in variables])


def test_the_default_network_is_the_references():
    network = VNet(Config(), channels=1, labels=3)
    assert values(network.trainable_variables).size == 3_599_747


@pytest.mark.parametrize(
    ("down", "up", "size", "shape"),
    [((2,), (), 5, (2, 6, 4)), ((1, 2, 1, 1), (2, 1, 1), 3, (16, 32, 16))],
)
def test_any_blocks_kernel_and_shape_that_divide(down, up, size, shape):
    config = Config(downscale_blocks=down, upscale_blocks=up, convolution_size=size, base_width=2)
    assert VNet(config, 2, 4)(tf.zeros((1, *shape, 2)), training=True).shape == (1, *shape, 4)


def test_batch_normalisation_and_its_moving_statistics():
    unit = Unit(Convolution(RANDOM, 1, 3, 3), decay=0.9)
    x, axes = unit.convolution(tf.constant(VOLUMES)).numpy(), (0, 1, 2, 3)
    expected = np.maximum((x - x.mean(axes)) / np.sqrt(x.var(axes) + 1e-3), 0)
    np.testing.assert_allclose(unit(tf.constant(VOLUMES), training=True), expected, atol=1e-4)
    mean, variance = 0.1 * x.mean(axes), 0.9 + 0.1 * x.var(axes, ddof=1)
    expected = np.maximum((x - mean) / np.sqrt(variance + 1e-3), 0)
    np.testing.assert_allclose(unit(tf.constant(VOLUMES), training=False), expected, atol=1e-4)


def test_the_losses():
    logits = RANDOM.standard_normal((2, 3, 4, 5, 3), np.float32)
    masks = RANDOM.integers(2, size=(2, 3, 4, 5), dtype=np.uint8)  # the last label is absent
    p, t, axes = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), np.eye(3)[masks], (1, 2, 3)
    dice = (1 - (2 * (p * t).sum(axes) + 1e-6) / (p.sum(axes) + t.sum(axes) + 1e-6)).sum(-1)
    entropy = -np.log((p * t).sum(-1)).mean(axes)
    for kind, expected in {"dice": dice, "dice_ce": dice / 2 + entropy}.items():
        np.testing.assert_allclose(
            losses.compute_case_losses(kind, logits, masks), expected, rtol=1e-5
        )


def test_rmsprop_is_centred_and_its_mean_square_starts_at_one():
    variable = tf.Variable(np.ones(5, np.float32))
    optimizer = optimizers.CentredRMSProp(Config(momentum=0.5), [variable])
    weights, square, mean, velocity = np.ones(5), 1.0, 0.0, 0.0
    for gradient in RANDOM.standard_normal((4, 5), np.float32):
        optimizer.apply([variable], [tf.constant(gradient)], tf.constant(0.1))
        square, mean = 0.9 * square + 0.1 * gradient**2, 0.9 * mean + 0.1 * gradient
        velocity = 0.5 * velocity + 0.1 * gradient / np.sqrt(square - mean**2 + 1e-10)
        weights -= velocity
    np.testing.assert_allclose(variable, weights, atol=1e-6)


@pytest.mark.parametrize(("shape", "decay"), [((2, 3), 0.5), ((6,), 0)])
def test_adamw_decays_only_kernels(shape, decay):
    variable = tf.Variable(np.ones(shape, np.float32))
    optimizer = optimizers.AdamW(Config(weight_decay=0.5), [variable])
    weights, mean, square = np.ones(shape), 0.0, 0.0
    for n, gradient in enumerate(RANDOM.standard_normal((4, *shape), np.float32), start=1):
        optimizer.apply([variable], [tf.constant(gradient)], tf.constant(0.1))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        change = mean / (1 - 0.9**n) / np.sqrt(square / (1 - 0.999**n))
        weights -= 0.1 * (change + decay * weights)
    np.testing.assert_allclose(variable, weights, atol=1e-4)


def test_the_rate_rises_then_falls():
    config = Config(base_lr=2.0, schedule="cosine", lr_warmup_steps=4)
    rates = [optimizers.compute_learning_rate(config, step, 100) for step in (0, 50, 100)]
    assert rates == pytest.approx([0.5, 1, 0])
    assert optimizers.compute_learning_rate(Config(), 99, 100) == 1e-4


@pytest.mark.parametrize(("clipping", "norm"), [("global_norm", 1), ("none", 30)])
def test_clipping_reaches_the_optimiser(clipping, norm):
    step = small_step(gradient_clipping=clipping)
    size = values(step.variables).size
    step._apply([tf.fill(v.shape, 30 / size**0.5) for v in step.variables], tf.constant(0.0))
    assert np.linalg.norm(values(step.optimizer.mean)) == pytest.approx(0.1 * norm, rel=1e-4)


@pytest.mark.parametrize(("switch", "tolerance"), [("use_xla", 1e-4), ("use_amp", 5e-2)])
def test_xla_and_amp_take_the_plain_step(switch, tolerance):
    changes = []
    for step in (small_step(), small_step(**{switch: True})):
        before = values(step.variables)
        step(VOLUMES, MASKS, 0.1)
        changes.append(values(step.variables) - before)
    assert np.linalg.norm(changes[0] - changes[1]) < tolerance * np.linalg.norm(changes[0])


def test_an_overflow_skips_the_step_and_halves_the_scale():
    step = small_step(use_amp=True)
    before = values(step.network.variables)
    step(VOLUMES * np.float32(1e30), MASKS, 0.1)
    np.testing.assert_array_equal(values(step.network.variables), before)
    assert (int(step.loss_scale.value), int(step.loss_scale.skipped_steps)) == (2**14, 1)


def test_the_forward_and_backward_pass_are_those_of_a_vnet_in_numpy():
    config = Config(downscale_blocks=(1, 2), upscale_blocks=(1,), base_width=4)
    network, tape = VNet(config, channels=1, labels=2), Tape()
    own = {id(variable): variable.numpy().astype("f8") for variable in network.trainable_variables}

    def convolve(x, layer, stride=1):
        kernel = own[id(layer.kernel)]
        x = tape.upsample(x, kernel) if stride == "up" else tape.convolve(x, kernel, stride)
        return tape.add(x, own[id(layer.bias)])

    def unit(x, layer, stride=1):
        x = convolve(x, layer.convolution, stride)
        return tape.relu(tape.normalise(x, own[id(layer.gamma)], own[id(layer.beta)], 1e-3))

    def residual(x, level):
        return tape.add(x, functools.reduce(unit, level.block, x))

    x = tape.add(unit(VOLUMES.astype("f8"), network.first), VOLUMES.repeat(4, -1))
    skip = residual(unit(x, network.down[0].entry, 2), network.down[0])
    x = residual(unit(skip, network.down[1].entry, 2), network.down[1])
    x = residual(tape.join(unit(x, network.up[0].entry, "up"), skip), network.up[0])
    expected = convolve(unit(x, network.last, "up"), network.output)
    pull = RANDOM.standard_normal(expected.shape, np.float32)
    with tf.GradientTape() as theirs:
        logits = network(tf.constant(VOLUMES), training=True)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    gradients = values(theirs.gradient(logits, network.trainable_variables, tf.constant(pull)))
    wanted = np.concatenate([one.ravel() for one in tape.gradients(pull, own.values())])
    np.testing.assert_allclose(gradients, wanted, atol=1e-4 * np.abs(wanted).max())


def test_only_an_added_output_moves_ten_times_as_far():
    config = Config(downscale_blocks=(1,), upscale_blocks=(), base_width=4, optimizer="adamw")
    step = TrainStep(config, ProcessGroup(), VNet(config, 1, 2), added_outputs=[1])
    step(VOLUMES, MASKS, 0.01)  # Adam's first step is as long as the rate
    np.testing.assert_allclose(np.abs(step.network.output.bias), [0.01, 0.1], rtol=1e-3)
