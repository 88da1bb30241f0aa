"""A V-Net that is cheap for its accuracy, with strides and kernels by axis."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.modeling.vnet import Unit

_BACKGROUND_LOGIT = 3.0  # most voxels are background, which then takes no steps to learn


class Convolution(tf.Module):
    """With He-normal weights and no bias. `scale` is as in the reference's convolution."""

    def __init__(
        self,
        random: np.random.Generator,
        inputs: int,
        outputs: int,
        size: Sequence[int],
        scale: float = 1,
    ) -> None:
        super().__init__()
        self.scale, self.outputs = scale, outputs
        shape = (*size, *((outputs, inputs) if scale > 1 else (inputs, outputs)))
        deviation = math.sqrt(2 / (inputs * (1 if scale > 1 else math.prod(size))))
        self.kernel = tf.Variable(random.normal(0, deviation, shape).astype(np.float32))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        kernel, strides = tf.cast(self.kernel, x.dtype), [1, *self.kernel.shape[:3], 1]
        if self.scale > 1:
            sides = [tf.shape(x)[axis] * strides[axis] for axis in range(4)]
            shape = tf.stack([*sides, self.outputs])
            return tf.nn.conv3d_transpose(x, kernel, shape, strides, "VALID")
        if self.scale < 1:
            return tf.nn.conv3d(x, kernel, strides, "VALID")
        return tf.nn.conv3d(x, kernel, [1] * 5, "SAME")


class Level(tf.Module):
    """A change of size, then a residual block that also reads the skip, if there is one."""

    def __init__(self, entry: Unit, first: Unit, second: Unit) -> None:
        super().__init__()
        self.entry, self.first, self.second = entry, first, second

    def __call__(self, x: tf.Tensor, skip: tf.Tensor | None, training: bool) -> tf.Tensor:
        x = self.entry(x, training)
        joined = x if skip is None else tf.concat([x, skip], axis=-1)
        return x + self.second(self.first(joined, training), training)


class Head(tf.Module):
    def __init__(self, random: np.random.Generator, inputs: int, labels: Labels) -> None:
        super().__init__()
        self.convolution = Convolution(random, inputs, labels.outputs, (1, 1, 1))
        leaning = -tf.ones(labels.outputs) if labels.are_regions else tf.one_hot(0, len(labels))
        self.bias = tf.Variable(leaning * _BACKGROUND_LOGIT)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.cast(self.convolution(x), tf.float32), self.bias)


class LightVNet(tf.Module):
    """From volumes (batch, x, y, z, channel) to float32 logits (batch, x, y, z, label).

    Full resolution costs the most, so it has one convolution each way and adds its skip.
    """

    def __init__(self, config: Config, channels: int, labels: Labels) -> None:
        super().__init__()
        random, widths = np.random.default_rng([2, config.seed]), config.widths
        # Thick slices go first: oneDNN is over twice as fast when the last axis is a long one.
        self.axes = order = tuple(np.argsort(config.multiples, kind="stable").tolist())
        strides, kernels = (
            [[int(sides[axis]) for axis in order] for sides in by_level]
            for by_level in (config.strides, config.kernels)
        )

        def unit(inputs: int, outputs: int, size: Sequence[int], scale: float = 1) -> Unit:
            return Unit(Convolution(random, inputs, outputs, size, scale), config.bn_decay)

        def level(index: int, entry: Unit, joined: int) -> Level:
            width, size = widths[index], kernels[index]
            return Level(entry, unit(joined * width, width, size), unit(width, width, size))

        self.first = unit(channels, widths[0], kernels[0])
        self.down = [
            level(i, unit(widths[i - 1], widths[i], strides[i - 1], 0.5), 1)
            for i in range(1, len(widths))
        ]
        self.up = [
            level(i, unit(widths[i + 1], widths[i], strides[i], 2), 2)
            for i in range(len(widths) - 2, 0, -1)
        ]
        self.enlarge = unit(widths[1], widths[0], strides[0], 2)
        self.last = unit(widths[0], widths[0], kernels[0])
        self.output = Head(random, widths[0], labels)

    def __call__(self, volumes: tf.Tensor, training: bool = False) -> tf.Tensor:
        order = [0, *(axis + 1 for axis in self.axes), 4]
        skips = [self.first(tf.transpose(volumes, order), training)]
        for level in self.down:
            skips.append(level(skips[-1], None, training))
        x = skips.pop()
        for level in self.up:
            x = level(x, skips.pop(), training)
        x = self.last(self.enlarge(x, training) + skips.pop(), training)
        return tf.transpose(self.output(x), np.argsort(order).tolist())
