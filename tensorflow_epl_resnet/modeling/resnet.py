"""A ResNet up to its features, in Keras: TF-slim's v1, or torchvision's for the hub's weights."""

from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import ARCHITECTURES, Config

MEAN, DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # of ImageNet's pixels
EPSILON = 1e-5


def _padded(x: tf.Tensor, margin: int, training: bool) -> tuple[tf.Tensor, Any]:
    """Return an op's input and its `padding`. oneDNN has no backward pass for an explicit one."""
    sides = [[0, 0], [margin, margin], [margin, margin], [0, 0]]
    if not training:
        return x, sides
    return tf.pad(x, sides) if margin else x, "VALID"


class ConvBn(keras.layers.Layer):
    """With TensorFlow's fused batch normalisation, which Keras 3's own layer does not use."""

    def __init__(self, width: int, size: int, stride: int, bn_decay: float, name: str) -> None:
        super().__init__(name=name)
        self.width, self.size, self.stride, self.bn_decay = width, size, stride, bn_decay
        self.keeps_statistics = False

    def build(self, shape: Any) -> None:
        kernel = (self.size, self.size, shape[-1], self.width)
        self.kernel = self.add_weight(kernel, "he_normal", name="kernel")
        self.gamma, self.beta, self.mean, self.variance = (
            self.add_weight([self.width], first, trainable=learns, autocast=False, name=name)
            for name, first, learns in (
                ("gamma", "ones", True),
                ("beta", "zeros", True),
                ("moving_mean", "zeros", False),
                ("moving_variance", "ones", False),
            )
        )

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        # With a stride, as slim pads, whatever the input's size.
        x, padding = (x, "SAME") if self.stride == 1 else _padded(x, self.size // 2, training)
        x = tf.nn.conv2d(x, self.kernel, self.stride, padding)
        training = training and not self.keeps_statistics
        stored = (None, None) if training else (self.mean, self.variance)
        x, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma, self.beta, *stored, EPSILON, is_training=bool(training)
        )
        for moving, now in ((self.mean, mean), (self.variance, variance)) if training else ():
            moving.assign(self.bn_decay * moving + (1 - self.bn_decay) * now)
        return x


class Stem(keras.layers.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__(name="stem")
        _, width, _, self.is_large = ARCHITECTURES[config.model]
        self.conv = ConvBn(width, *((7, 2) if self.is_large else (3, 1)), config.bn_decay, "conv1")
        self.is_slim = config.resnet_version == "slim"

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.conv(x, training=training)
        if self.is_large:  # the ReLU makes a margin of zeros as good as none
            x, padding = (x, "SAME") if self.is_slim else _padded(x, 1, training)
            x = tf.nn.max_pool2d(x, 3, 2, padding)
        return tf.nn.relu(x)


class Unit(keras.layers.Layer):
    def __init__(self, config: Config, inputs: int, width: int, stride: int, name: str) -> None:
        super().__init__(name=name)
        shapes = [(width, 3, stride), (width, 3, 1)]
        if ARCHITECTURES[config.model].is_bottleneck:
            shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.convs = [ConvBn(*s, config.bn_decay, f"conv{n}") for n, s in enumerate(shapes, 1)]
        self.stride, self.outputs, self.shortcut = stride, shapes[-1][0], None
        if inputs != self.outputs:
            self.shortcut = ConvBn(self.outputs, 1, stride, config.bn_decay, "shortcut")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        branch = x
        for conv in self.convs[:-1]:
            branch = tf.nn.relu(conv(branch, training=training))
        if self.shortcut is not None:
            x = self.shortcut(x, training=training)
        elif self.stride > 1:
            x = x[:, :: self.stride, :: self.stride]
        return tf.nn.relu(x + self.convs[-1](branch, training=training))


class Normalisation(keras.layers.Layer):
    def call(self, images: tf.Tensor) -> tf.Tensor:
        return (tf.cast(images, self.compute_dtype) - MEAN) / DEVIATION


class Pooling(keras.layers.Layer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, (1, 2))


class Backbone(keras.Model):
    """From pixels of 0 to 255, [batch, height, width, 3], to [batch, features]."""

    def __init__(self, config: Config) -> None:
        super().__init__(name="resnet")
        counts, width, *_ = ARCHITECTURES[config.model]
        # Layers, so that the network can be traced and cut into stages.
        self.normalisation, self.pooling = Normalisation(), Pooling()
        self.stem = parallel.mark_for_recomputation(Stem(config))
        self.features, self.units = width, []
        for stage, count in enumerate(counts):
            for number in range(1, count + 1):
                if config.resnet_version == "slim":
                    stride = 2 if number == count and stage < len(counts) - 1 else 1
                else:
                    stride = 2 if number == 1 and stage > 0 else 1
                name = f"block{stage + 1}_unit{number}"
                unit = Unit(config, self.features, width << stage, stride, name)
                # For the type collection: the first stage has the largest activations.
                self.units.append(parallel.mark_for_recomputation(unit) if stage == 0 else unit)
                self.features = unit.outputs
        self(tf.zeros((1, 8, 8, 3)))
        frozen = self.units[: sum(counts[: config.frozen_stages])]
        for part in [self.stem, *frozen] if frozen else ():
            part.trainable = False
        for layer in self.convolutions():
            layer.keeps_statistics = config.freeze_bn or not layer.trainable

    def convolutions(self) -> list[ConvBn]:
        return [layer for layer in self._flatten_layers() if isinstance(layer, ConvBn)]

    def statistics(self) -> list[Any]:
        """Return the running statistics that training moves."""
        moving = [layer for layer in self.convolutions() if not layer.keeps_statistics]
        return [variable for layer in moving for variable in (layer.mean, layer.variance)]

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.stem(self.normalisation(images), training=training)
        for unit in self.units:
            x = unit(x, training=training)
        return self.pooling(x)


def create(config: Config, classes: int) -> tuple[Backbone, parallel.Classifier]:
    """Create the backbone and the classifier, with initial weights that depend only on the seed."""
    keras.utils.set_random_seed(config.seed)
    backbone = Backbone(config)
    with parallel.split() if config.split else nullcontext():
        return backbone, parallel.Classifier(
            backbone.features, classes, config.seed, smoothing=config.label_smoothing
        )


def in_float32(config: Config) -> Backbone:
    """Create a float32 backbone, which evaluation and export use even after a training with AMP."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        return Backbone(config)
    finally:
        keras.config.set_dtype_policy(policy)
