"""A small training that workers and the plain loop both do. It uses stock Keras layers alone."""

import keras
import numpy as np

from tensorflow_epl_resnet import parallel

CLASSES, FEATURES, STEPS, BATCH = 7, 6, 3, 4  # neither two nor three workers divide the classes


class Block(keras.layers.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.conv = keras.layers.Conv2D(FEATURES, 3, padding="same", use_bias=False, name="conv")
        self.norm = keras.layers.BatchNormalization(momentum=0.5, name="norm")

    def call(self, x):
        return keras.ops.tanh(x + self.norm(self.conv(x)))


def network(seed=0):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input((5, 5, 3)), keras.layers.Conv2D(FEATURES, 1, name="stem")]
    layers += [Block("first"), Block("second"), keras.layers.GlobalAveragePooling2D()]
    return keras.Sequential(layers, name="network")


def network_in_scopes(seed=0):
    """Two stages, with a connection that passes the block between them, and a penalty in each."""
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((5, 5, 3))
    with parallel.replicate(1, name="early"):
        stem = keras.layers.Conv2D(FEATURES, 1, name="stem", kernel_regularizer="l2")(inputs)
        x = Block("first")(stem)
    with parallel.replicate(1, name="late"):
        x = keras.layers.Conv2D(FEATURES, 1, name="last", kernel_regularizer="l2")(x + stem)
    return keras.Model(inputs, keras.layers.GlobalAveragePooling2D()(x), name="network")


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.9)


def batch(step, worker):
    random = np.random.default_rng([step, worker])
    return random.standard_normal((BATCH, 5, 5, 3), np.float32), random.integers(
        CLASSES, size=BATCH
    )


def given_gradient(step, worker, shape):
    return np.random.default_rng([step, worker, *shape]).standard_normal(shape, np.float32)
