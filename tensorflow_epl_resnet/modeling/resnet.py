"""A ResNet up to its features, in Keras: TF-slim's v1, or torchvision's for pretrained weights.

As in TF-slim, a unit is one residual block. A stage here is a run of units of one width.
"""

from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import ARCHITECTURES, Config

# Of ImageNet's red, green and blue, from 0 to 255.
PIXEL_MEAN = (123.675, 116.28, 103.53)
PIXEL_STD = (58.395, 57.12, 57.375)
BN_EPSILON = 1e-5
_BOTTLENECK_EXPANSION = 4


def _pad_symmetrically(x: tf.Tensor, margin: int, *, training: bool) -> tuple[tf.Tensor, Any]:
    """Prepare a convolution or a pooling to see `margin` zeros on each side of `x`.

    It returns the input and the `padding` argument to give that op. In training the tensor itself
    is padded, since oneDNN, the CPU's library, has no backward pass for an op's explicit padding.
    """
    paddings = [[0, 0], [margin, margin], [margin, margin], [0, 0]]
    if not training:
        return x, paddings
    if margin:
        x = tf.pad(x, paddings)
    return x, "VALID"


class ConvBn(keras.layers.Layer):
    """A convolution and TensorFlow's fused batch normalisation, which Keras 3 does not use."""

    def __init__(
        self, filters: int, kernel_size: int, stride: int, bn_decay: float, name: str
    ) -> None:
        super().__init__(name=name)
        self.filters = filters
        self.kernel_size = kernel_size
        self.stride = stride
        self.bn_decay = bn_decay
        self.has_frozen_statistics = False  # if set, training uses the stored ones too

    def build(self, input_shape: Any) -> None:
        kernel_shape = (self.kernel_size, self.kernel_size, input_shape[-1], self.filters)
        self.kernel = self.add_weight(kernel_shape, "he_normal", name="kernel")
        self.gamma = self._add_bn_weight("gamma", "ones", trainable=True)
        self.beta = self._add_bn_weight("beta", "zeros", trainable=True)
        self.mean = self._add_bn_weight("moving_mean", "zeros", trainable=False)
        self.variance = self._add_bn_weight("moving_variance", "ones", trainable=False)

    def _add_bn_weight(self, name: str, initializer: str, *, trainable: bool) -> Any:
        """Add a weight with one value for each filter, which stays float32 under AMP."""
        return self.add_weight(
            [self.filters], initializer, trainable=trainable, autocast=False, name=name
        )

    def call(self, x: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        """Convolve and normalise. Training also updates the running statistics, unless frozen."""
        padding = "SAME"
        # With a stride, SAME's padding depends on the input's size, and TF-slim's does not.
        if self.stride > 1:
            x, padding = _pad_symmetrically(x, self.kernel_size // 2, training=training)
        x = tf.nn.conv2d(x, self.kernel, self.stride, padding)

        if not training or self.has_frozen_statistics:
            x, _, _ = tf.compat.v1.nn.fused_batch_norm(
                x, self.gamma, self.beta, self.mean, self.variance, BN_EPSILON, is_training=False
            )
            return x
        x, batch_mean, batch_variance = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma, self.beta, epsilon=BN_EPSILON, is_training=True
        )
        self.mean.assign(self.bn_decay * self.mean + (1 - self.bn_decay) * batch_mean)
        self.variance.assign(self.bn_decay * self.variance + (1 - self.bn_decay) * batch_variance)
        return x


class Stem(keras.layers.Layer):
    """ImageNet's 7x7 convolution with max pooling, or for small images one 3x3 convolution."""

    def __init__(self, config: Config) -> None:
        super().__init__(name="stem")
        architecture = ARCHITECTURES[config.model]
        self.is_large = architecture.has_large_stem
        self.is_slim = config.resnet_version == "slim"
        self.conv = ConvBn(
            architecture.width,
            kernel_size=7 if self.is_large else 3,
            stride=2 if self.is_large else 1,
            bn_decay=config.bn_decay,
            name="conv1",
        )

    def call(self, x: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        x = self.conv(x, training=training)
        if self.is_large:
            padding = "SAME"
            # torchvision pads every side. Zeros will do, since the ReLU comes after the maximum.
            if not self.is_slim:
                x, padding = _pad_symmetrically(x, 1, training=training)
            x = tf.nn.max_pool2d(x, ksize=3, strides=2, padding=padding)
        return tf.nn.relu(x)


class Unit(keras.layers.Layer):
    """A residual block: a bottleneck of three convolutions, or a basic one of two."""

    def __init__(
        self, config: Config, input_channels: int, width: int, stride: int, name: str
    ) -> None:
        super().__init__(name=name)
        decay = config.bn_decay
        if ARCHITECTURES[config.model].is_bottleneck:
            self.output_channels = _BOTTLENECK_EXPANSION * width
            self.convs = [
                ConvBn(width, kernel_size=1, stride=1, bn_decay=decay, name="conv1"),
                ConvBn(width, kernel_size=3, stride=stride, bn_decay=decay, name="conv2"),
                ConvBn(self.output_channels, kernel_size=1, stride=1, bn_decay=decay, name="conv3"),
            ]
        else:
            self.output_channels = width
            self.convs = [
                ConvBn(width, kernel_size=3, stride=stride, bn_decay=decay, name="conv1"),
                ConvBn(width, kernel_size=3, stride=1, bn_decay=decay, name="conv2"),
            ]
        self.stride = stride
        self.shortcut = None
        if input_channels != self.output_channels:
            self.shortcut = ConvBn(
                self.output_channels, kernel_size=1, stride=stride, bn_decay=decay, name="shortcut"
            )

    def call(self, x: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        branch = x
        for conv in self.convs[:-1]:
            branch = tf.nn.relu(conv(branch, training=training))
        if self.shortcut is not None:
            x = self.shortcut(x, training=training)
        elif self.stride > 1:
            # With no convolution in the shortcut, subsampling gives it the branch's size.
            x = x[:, :: self.stride, :: self.stride]
        branch = self.convs[-1](branch, training=training)
        return tf.nn.relu(x + branch)


class Normalisation(keras.layers.Layer):
    def call(self, images: tf.Tensor) -> tf.Tensor:
        return (tf.cast(images, self.compute_dtype) - PIXEL_MEAN) / PIXEL_STD


class Pooling(keras.layers.Layer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, (1, 2))


class Backbone(keras.Model):
    """From pixels of 0 to 255, [batch, height, width, 3], to [batch, features]."""

    def __init__(self, config: Config) -> None:
        super().__init__(name="resnet")
        architecture = ARCHITECTURES[config.model]
        # These two are layers, so that the network can be traced and cut for a pipeline.
        self.normalisation = Normalisation()
        self.pooling = Pooling()
        # Gradient checkpointing, if it is on, recomputes marked layers in the backward pass.
        self.stem = parallel.mark_for_recomputation(Stem(config))

        self.units = []
        channels = architecture.width
        for stage, unit_count in enumerate(architecture.units):
            width = architecture.width * 2**stage
            for index in range(unit_count):
                stride = _choose_stride(config, stage, index)
                unit = Unit(config, channels, width, stride, f"block{stage + 1}_unit{index + 1}")
                if stage == 0:  # like the stem, it has the largest activations
                    parallel.mark_for_recomputation(unit)
                self.units.append(unit)
                channels = unit.output_channels
        self.features = channels

        self(tf.zeros((1, 8, 8, 3)))  # creates the weights
        self._freeze(config)

    def _freeze(self, config: Config) -> None:
        """Freeze the weights that --frozen-stages names, and the statistics of --freeze-bn.

        The stem is frozen with the first stage, and a frozen layer's statistics are frozen too.
        """
        if config.frozen_stages:
            frozen_unit_count = sum(ARCHITECTURES[config.model].units[: config.frozen_stages])
            for layer in (self.stem, *self.units[:frozen_unit_count]):
                layer.trainable = False
        for conv in self.list_convolutions():
            conv.has_frozen_statistics = config.freeze_bn or not conv.trainable

    def list_convolutions(self) -> list[ConvBn]:
        return [layer for layer in self._flatten_layers() if isinstance(layer, ConvBn)]

    def list_moving_statistics(self) -> list[Any]:
        """Return the means and variances of batch normalisation that training updates."""
        statistics = []
        for conv in self.list_convolutions():
            if not conv.has_frozen_statistics:
                statistics += [conv.mean, conv.variance]
        return statistics

    def call(self, images: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        x = self.stem(self.normalisation(images), training=training)
        for unit in self.units:
            x = unit(x, training=training)
        return self.pooling(x)


def _choose_stride(config: Config, stage: int, index: int) -> int:
    """Return the stride of unit number `index` in a stage, both counted from 0.

    TF-slim halves the image's size in the last unit of each stage but the last. torchvision does so
    in the first unit of each stage but the first.
    """
    unit_counts = ARCHITECTURES[config.model].units
    if config.resnet_version == "slim":
        is_strided = index == unit_counts[stage] - 1 and stage < len(unit_counts) - 1
    else:
        is_strided = index == 0 and stage > 0
    return 2 if is_strided else 1


def create(config: Config, classes: int) -> tuple[Backbone, parallel.Classifier]:
    """Create the backbone and the classifier, with initial weights that depend only on the seed."""
    keras.utils.set_random_seed(config.seed)
    backbone = Backbone(config)
    # Under `split`, each worker creates only its own slice of the classes.
    with parallel.split() if config.split else nullcontext():
        classifier = parallel.Classifier(
            backbone.features, classes, config.seed, smoothing=config.label_smoothing
        )
    return backbone, classifier


def create_float32_backbone(config: Config) -> Backbone:
    """Create a float32 backbone, which evaluation and export use even after a training with AMP."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        return Backbone(config)
    finally:
        keras.config.set_dtype_policy(policy)
