"""V-Net as the reference has it, from tf.Module, which is the same under Keras 2 and 3.

The *reference* is NVIDIA's V-Net for TensorFlow.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.config import Config
from tensorflow_vnet.modeling import cpu_convolution

_EPSILON = 1e-3  # of batch normalisation
WEIGHT_STREAM = 2  # with the seed, it keeps the weights' random numbers apart from the data's
# How a convolution changes each side of its input.
HALVE = 0.5
DOUBLE = 2


class Convolution(tf.Module):
    """A 3-D convolution with a bias and Glorot-uniform weights.

    `scale` is 1 to keep each side of the input, HALVE to halve it or DOUBLE to double it.
    """

    def __init__(
        self, random: np.random.Generator, inputs: int, outputs: int, size: int, scale: float = 1
    ) -> None:
        super().__init__()
        self.scale = scale
        self.outputs = outputs
        limit = math.sqrt(6 / (size**3 * (inputs + outputs)))
        channels = (outputs, inputs) if scale > 1 else (inputs, outputs)  # as TensorFlow has them
        shape = (size, size, size, *channels)
        self.kernel = tf.Variable(random.uniform(-limit, limit, shape).astype(np.float32))
        self.bias = tf.Variable(tf.zeros(outputs))

    def __call__(self, x: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        """Convolve. Outside `training` that is one operation, which other engines can read."""
        kernel = tf.cast(self.kernel, x.dtype)
        if self.scale > 1:
            shape = tf.shape(x)
            doubled = [shape[0], 2 * shape[1], 2 * shape[2], 2 * shape[3], self.outputs]
            x = tf.nn.conv3d_transpose(x, kernel, tf.stack(doubled), 2, "VALID")
        elif self.scale < 1:
            x = tf.nn.conv3d(x, kernel, [1, 2, 2, 2, 1], "VALID")
        elif training:
            x = cpu_convolution.convolve(x, kernel)
        else:
            x = tf.nn.conv3d(x, kernel, [1] * 5, "SAME")
        return x + tf.cast(self.bias, x.dtype)


class Unit(tf.Module):
    """Convolution, batch normalisation, ReLU."""

    def __init__(self, convolution: tf.Module, decay: float) -> None:
        super().__init__()
        self.convolution = convolution
        self.decay = decay
        width = convolution.outputs
        self.gamma = tf.Variable(tf.ones(width))
        self.beta = tf.Variable(tf.zeros(width))
        self.mean = tf.Variable(tf.zeros(width), trainable=False)
        self.variance = tf.Variable(tf.ones(width), trainable=False)

    def __call__(self, x: tf.Tensor, *, training: bool) -> tf.Tensor:
        """Apply the unit. In `training`, use the batch's statistics and update the moving ones."""
        x = self.convolution(x, training=training)
        if not training:
            scale = self.gamma * tf.math.rsqrt(self.variance + _EPSILON)
            offset = self.beta - self.mean * scale
            return tf.nn.relu(x * tf.cast(scale, x.dtype) + tf.cast(offset, x.dtype))
        # The fused kernel takes four axes.
        shape = tf.shape(x)
        folded = tf.reshape(x, [shape[0], shape[1], -1, self.convolution.outputs])
        normalised, *statistics = tf.compat.v1.nn.fused_batch_norm(
            folded, self.gamma, self.beta, epsilon=_EPSILON
        )
        for moving, batch in zip((self.mean, self.variance), statistics, strict=True):
            change = (1 - self.decay) * (batch - moving)
            if x.dtype == tf.float16:  # a step that overflows is skipped, and must leave no trace
                change = tf.where(tf.math.is_finite(change), change, 0.0)
            moving.assign_add(change)
        return tf.reshape(tf.nn.relu(normalised), shape)


class Level(tf.Module):
    """A change of size, the join with a skip if there is one, then a residual block."""

    def __init__(self, entry: Unit, block: Sequence[Unit]) -> None:
        super().__init__()
        self.entry = entry
        self.block = list(block)

    def __call__(self, x: tf.Tensor, skip: tf.Tensor | None, *, training: bool) -> tf.Tensor:
        x = self.entry(x, training=training)
        if skip is not None:
            x = tf.concat([x, skip], axis=-1)
        residual = x
        for unit in self.block:
            x = unit(x, training=training)
        return x + residual


class VNet(tf.Module):
    """From volumes (batch, x, y, z, channel) to float32 logits (batch, x, y, z, label)."""

    def __init__(self, config: Config, channels: int, labels: int) -> None:
        """Build the network for that many input `channels` and output `labels`."""
        super().__init__()
        # NumPy's generator gives the same start on every TensorFlow version and device.
        random = np.random.default_rng([WEIGHT_STREAM, config.seed])
        size = config.convolution_size

        def build_unit(inputs: int, outputs: int, scale: float = 1) -> Unit:
            kernel = size if scale == 1 else 2
            return Unit(Convolution(random, inputs, outputs, kernel, scale), config.bn_decay)

        def build_level(entry: Unit, width: int, count: int) -> Level:
            """Return a level of `entry` and a block of `count` units with `width` channels."""
            return Level(entry, [build_unit(width, width) for _ in range(count)])

        width = config.base_width
        self.first = build_unit(channels, width)
        self.down = []
        self.up = []
        for count in config.downscale_blocks:
            self.down.append(build_level(build_unit(width, 2 * width, HALVE), 2 * width, count))
            width *= 2
        skip_width = width
        for count in config.upscale_blocks:
            skip_width //= 2
            self.up.append(
                build_level(build_unit(width, skip_width, DOUBLE), 2 * skip_width, count)
            )
            width = 2 * skip_width
        self.last = build_unit(width, config.base_width, DOUBLE)
        self.output = Convolution(random, config.base_width, labels, size)

    def __call__(self, volumes: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        # The reference adds its one channel to all; of several, the mean is added.
        x = self.first(volumes, training=training) + tf.reduce_mean(volumes, axis=-1, keepdims=True)
        skips = []
        for level in self.down:
            x = level(x, None, training=training)
            skips.append(x)
        for level, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = level(x, skip, training=training)
        x = self.last(x, training=training)
        return tf.cast(self.output(x, training=training), tf.float32)


def get_weights(network: tf.Module) -> dict[str, NDArray[Any]]:
    """Return the weights by their index in tf.Module's order, which follows attribute names."""
    return {f"{index:04}": variable.numpy() for index, variable in enumerate(network.variables)}
