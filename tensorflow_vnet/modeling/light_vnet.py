"""A V-Net that is cheap for its accuracy, with strides and kernels by axis."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tensorflow_vnet.config import FLAT_AXIS, Config
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.modeling.vnet import DOUBLE, HALVE, WEIGHT_STREAM, Unit

_BACKGROUND_LOGIT = 3.0  # most voxels are background, which then takes no steps to learn
_SLICES_RANK = 4  # batch, x, y, channel


class Convolution(tf.Module):
    """A 3-D convolution with He-normal weights and no bias.

    `scale` is 1 to keep the input's size, HALVE to shrink it or DOUBLE to enlarge it. The last two
    take the kernel's size as their stride, so an axis with a size of 1 stays as it is.

    Slices (batch, x, y, channel) get a 2-D convolution, for which the first size must be 1.
    """

    def __init__(
        self,
        random: np.random.Generator,
        inputs: int,
        outputs: int,
        size: Sequence[int],
        scale: float = 1,
    ) -> None:
        super().__init__()
        self.scale = scale
        self.outputs = outputs
        if scale > 1:  # transposed, so each output voxel reads one input voxel
            shape = (*size, outputs, inputs)
            fan_in = inputs
        else:
            shape = (*size, inputs, outputs)
            fan_in = inputs * math.prod(size)
        deviation = math.sqrt(2 / fan_in)
        self.kernel = tf.Variable(random.normal(0, deviation, shape).astype(np.float32))

    def __call__(self, x: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        """Convolve. `Unit` passes `training`, which makes no difference here."""
        kernel = tf.cast(self.kernel, x.dtype)
        convolve = tf.nn.conv3d
        convolve_transposed = tf.nn.conv3d_transpose
        if x.shape.rank == _SLICES_RANK:
            kernel = tf.squeeze(kernel, 0)
            convolve = tf.nn.conv2d
            convolve_transposed = tf.nn.conv2d_transpose
        strides = [1, *kernel.shape[:-2], 1]
        if self.scale > 1:
            enlarged = [tf.shape(x)[axis] * stride for axis, stride in enumerate(strides[:-1])]
            shape = tf.stack([*enlarged, self.outputs])
            return convolve_transposed(x, kernel, shape, strides, "VALID")
        if self.scale < 1:
            return convolve(x, kernel, strides, "VALID")
        return convolve(x, kernel, [1] * len(strides), "SAME")


class Level(tf.Module):
    """A change of size, then a residual block that also reads the skip, if there is one."""

    def __init__(self, entry: Unit, first: Unit, second: Unit) -> None:
        super().__init__()
        self.entry = entry
        self.first = first
        self.second = second

    def __call__(self, x: tf.Tensor, skip: tf.Tensor | None, *, training: bool) -> tf.Tensor:
        x = self.entry(x, training=training)
        joined = x if skip is None else tf.concat([x, skip], axis=-1)
        return x + self.second(self.first(joined, training=training), training=training)


class Head(tf.Module):
    """The last layer, whose bias starts by predicting the background."""

    def __init__(self, random: np.random.Generator, inputs: int, labels: Labels) -> None:
        super().__init__()
        self.convolution = Convolution(random, inputs, labels.outputs, (1, 1, 1))
        # Labels that may overlap have no background output, so each of them starts low instead.
        direction = -tf.ones(labels.outputs) if labels.are_regions else tf.one_hot(0, len(labels))
        self.bias = tf.Variable(direction * _BACKGROUND_LOGIT)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.cast(self.convolution(x), tf.float32), self.bias)


class LightVNet(tf.Module):
    """From volumes (batch, x, y, z, channel) to float32 logits (batch, x, y, z, label).

    Full resolution costs the most, so it has one convolution each way and adds its skip.
    """

    def __init__(self, config: Config, channels: int, labels: Labels) -> None:
        """Build the levels of `config.widths`, for scans with that many `channels`."""
        super().__init__()
        random = np.random.default_rng([WEIGHT_STREAM, config.seed])
        widths = config.widths
        # Thick slices go first: oneDNN is over twice as fast when the last axis is a long one.
        # `config.multiples` has each axis's total stride, which is smallest across thick slices.
        self.axes = tuple(np.argsort(config.multiples, kind="stable").tolist())
        self.is_flat = config.flat
        if self.is_flat:
            self.axes = (FLAT_AXIS, 0, 1)
        strides = [self._parse_sizes(digits) for digits in config.strides]
        kernels = [self._parse_sizes(digits) for digits in config.kernels]

        def build_unit(inputs: int, outputs: int, size: Sequence[int], scale: float = 1) -> Unit:
            return Unit(Convolution(random, inputs, outputs, size, scale), config.bn_decay)

        def build_level(depth: int, entry: Unit, *, has_skip: bool) -> Level:
            """Return a level that starts with `entry`. `has_skip` makes room for a skip's input."""
            width = widths[depth]
            first = build_unit(2 * width if has_skip else width, width, kernels[depth])
            return Level(entry, first, build_unit(width, width, kernels[depth]))

        self.first = build_unit(channels, widths[0], kernels[0])
        self.down = []
        for depth in range(1, len(widths)):
            entry = build_unit(widths[depth - 1], widths[depth], strides[depth - 1], HALVE)
            self.down.append(build_level(depth, entry, has_skip=False))
        self.up = []
        for depth in range(len(widths) - 2, 0, -1):
            entry = build_unit(widths[depth + 1], widths[depth], strides[depth], DOUBLE)
            self.up.append(build_level(depth, entry, has_skip=True))
        self.enlarge = build_unit(widths[1], widths[0], strides[0], DOUBLE)
        self.last = build_unit(widths[0], widths[0], kernels[0])
        self.output = Head(random, widths[0], labels)

    def _parse_sizes(self, digits: str) -> list[int]:
        """Turn a digit for each of x, y and z, such as "221", into sizes along `self.axes`."""
        return [int(digits[axis]) for axis in self.axes]

    def _run_levels(self, x: tf.Tensor, *, training: bool) -> tf.Tensor:
        skips = [self.first(x, training=training)]
        for level in self.down:
            skips.append(level(skips[-1], None, training=training))
        x = skips.pop()
        for level in self.up:
            x = level(x, skips.pop(), training=training)
        x = self.enlarge(x, training=training) + skips.pop()
        return self.output(self.last(x, training=training))

    def _run_on_slices(self, volumes: tf.Tensor, *, training: bool) -> tf.Tensor:
        """Run the levels on (batch, z, x, y, channel), with each slice as an image of a batch."""
        batch, slices, x, y = (tf.shape(volumes)[axis] for axis in range(4))
        images = tf.reshape(volumes, [batch * slices, x, y, volumes.shape[-1]])
        logits = self._run_levels(images, training=training)
        return tf.reshape(logits, [batch, slices, x, y, self.output.convolution.outputs])

    def __call__(self, volumes: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        order = [0, *(axis + 1 for axis in self.axes), 4]  # the batch and the channels stay
        run = self._run_on_slices if self.is_flat else self._run_levels
        logits = run(tf.transpose(volumes, order), training=training)
        # Undo the first transposition.
        return tf.transpose(logits, np.argsort(order).tolist())
