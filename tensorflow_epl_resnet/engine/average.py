"""A moving average of the weights and of batch normalisation's statistics."""

import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.parallel import shards


class Average:
    """Between epochs the network holds the average, and `entries` the weights that are trained.

    So whatever evaluates, saves or exports the network gets the average.
    """

    def __init__(self, trainer: parallel.Trainer) -> None:
        moving = {id(v) for v in (*trainer.replicated, *trainer.split, *trainer.statistics)}
        self.entries, self._pairs = {}, []
        for name, entry in shards.own_weight_entries(trainer).items():
            if id(entry.variable) in moving:
                other = tf.Variable(entry.variable.value, trainable=False)
                self.entries[f"trained/{name}"] = entry._replace(variable=other)
                self._pairs.append((entry.variable.value, other))
        self.update = tf.function(self._update, autograph=False)

    def begin(self) -> None:
        for own, other in self._pairs:
            other.assign(own)

    def swap(self) -> None:
        for own, other in self._pairs:
            held = tf.identity(own)
            own.assign(other)
            other.assign(held)

    def _update(self, decay: tf.Tensor) -> None:
        for own, other in self._pairs:
            other.assign_add((1 - decay) * (own - other))
