"""Endless training loops on one batch, for benchmarks. Each yields the loss after every step."""

import itertools
from collections.abc import Callable

import keras
import tensorflow as tf

from common.cli import timing
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading.loader import Batch
from tensorflow_epl_resnet.engine import optimizers
from tensorflow_epl_resnet.modeling import resnet


def wait_for_device() -> None:
    """Do nothing: each step reads its loss, and so has waited for the device already."""


def make_loop(step: Callable[..., tf.Tensor], batch: Batch) -> timing.Loop:
    """Return a loop that calls `step(pixels, labels)` on the same batch again and again."""
    pixels, labels = batch
    return lambda: (float(step(pixels, labels)) for _ in itertools.count())


def make_bare_loop(config: Config, classes: int, batch: Batch) -> timing.Loop:
    """Return a textbook Keras loop in float32, without any strategy, to compare with."""
    backbone = resnet.create_float32_backbone(config)
    dense = keras.layers.Dense(classes, dtype="float32")
    dense.build((None, backbone.features))
    variables = [*backbone.trainable_variables, *dense.trainable_variables]
    optimizer = optimizers.create_optimizer(config)
    optimizer.build(variables)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        first_labels = tf.nest.flatten(labels)[0]  # mixed images have second ones too
        with tf.GradientTape() as tape:
            logits = dense(backbone(images, training=True))
            loss = cross_entropy(first_labels, logits)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    return make_loop(tf.function(step, autograph=False), batch)
