"""The quicker convolutions of a CPU give the values and gradients of TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf

from tensorflow_vnet.config import Config
from tensorflow_vnet.modeling import cpu_convolution
from tensorflow_vnet.modeling.vnet import Convolution, VNet


def convolve_plainly(volumes, kernel):
    return tf.nn.conv3d(volumes, kernel, [1] * 5, "SAME")


def differentiate(convolve, volumes, kernel):
    with tf.GradientTape() as tape:
        tape.watch([volumes, kernel])
        result = convolve(volumes, kernel)
        loss = tf.reduce_sum(tf.square(result))
    return [result, *tape.gradient(loss, [volumes, kernel])]


@pytest.mark.parametrize(
    ("convolve", "kernel_size"),
    [
        (cpu_convolution.convolve_by_winograd, 3),
        (cpu_convolution.convolve_as_transposed, 3),
        (cpu_convolution.convolve_as_transposed, 5),
    ],
)
@pytest.mark.parametrize("sizes", [(8, 8, 8), (5, 12, 2), (1, 3, 9)])
def test_values_and_gradients_are_those_of_conv3d(convolve, kernel_size, sizes):
    random = np.random.default_rng(0)
    volumes = tf.constant(random.normal(size=(2, *sizes, 5)), tf.float32)
    kernel = tf.constant(random.normal(size=(*[kernel_size] * 3, 5, 3)), tf.float32)
    expected = differentiate(convolve_plainly, volumes, kernel)
    for ours, theirs in zip(differentiate(convolve, volumes, kernel), expected, strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) < 5e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize("kernel_size", [1, 2, 3, 4])
def test_a_narrow_layer_trains_as_it_predicts_with_any_kernel(kernel_size, monkeypatch):
    monkeypatch.setattr(cpu_convolution, "_FEWEST_MULTIPLICATIONS", 0)
    random = np.random.default_rng(0)
    layer = Convolution(random, 16, 3, kernel_size)
    volumes = tf.constant(random.normal(size=(1, 4, 5, 6, 16)), tf.float32)
    np.testing.assert_allclose(layer(volumes, training=True), layer(volumes), atol=1e-2)


def count_plain_convolutions(*, training, dtype=tf.float32):
    network = VNet(Config(), channels=1, labels=3)
    traced = tf.function(lambda volumes: network(volumes, training=training), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((2, 32, 32, 32, 1), dtype)).graph
    return [operation.type for operation in graph.get_operations()].count("Conv3D")


def test_only_training_in_float32_on_a_cpu_replaces_convolutions(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _kind: [])
    all_convolutions = 20
    assert count_plain_convolutions(training=False) == all_convolutions
    assert count_plain_convolutions(training=True, dtype=tf.float16) == all_convolutions
    # The first layer, the three that halve, and the three on 4 x 4 x 4 voxels would not gain.
    assert count_plain_convolutions(training=True) == 7
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _kind: ["a GPU"])
    assert count_plain_convolutions(training=True) == all_convolutions
