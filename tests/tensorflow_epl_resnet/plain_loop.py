"""The problem's training in one process, with no strategy."""

from functools import cache

import keras
import numpy as np
import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tests.tensorflow_epl_resnet import problem


def plain_network(make=problem.network):
    parallel.init()
    network, dense = make(), keras.layers.Dense(problem.CLASSES)
    dense.build((None, problem.FEATURES))
    dense.kernel.assign(parallel.Classifier(problem.FEATURES, problem.CLASSES).kernel.numpy().T)
    return network, dense


def by_name(network, dense):
    named = {f"network/{variable.path}": variable.numpy() for variable in network.weights}
    return named | {
        "network/logits/kernel": dense.kernel.numpy().T,
        "network/logits/bias": dense.bias.numpy(),
    }


def losses_of(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


@cache
def plain_training(workers, parts, is_summed, make=problem.network):
    (network, dense), optimizer, losses = plain_network(make), problem.sgd(), []
    variables = network.trainable_variables + dense.trainable_variables
    for step in range(problem.STEPS):
        images, labels = map(
            np.concatenate, zip(*(problem.batch(step, w) for w in range(workers)), strict=True)
        )
        before, after, total = [v.numpy() for v in network.non_trainable_variables], [], 0
        with tf.GradientTape() as tape:
            for chosen in np.split(np.arange(len(labels)), workers * parts):
                for variable, values in zip(network.non_trainable_variables, before, strict=True):
                    variable.assign(values)
                logits = dense(network(images[chosen], training=True))
                total += tf.reduce_mean(losses_of(labels[chosen], logits)) / (workers * parts)
                total += sum(network.losses) / (workers * parts)
                after.append([v.numpy() for v in network.non_trainable_variables])
            objective = total * (workers * parts if is_summed else 1)
        optimizer.apply(tape.gradient(objective, variables), variables)
        for variable, values in zip(
            network.non_trainable_variables, np.mean(after, 0), strict=True
        ):
            variable.assign(values)
        losses.append(float(total))
    return network, dense, losses
