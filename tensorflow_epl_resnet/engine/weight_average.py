"""An exponential moving average of the weights and of batch normalisation's statistics."""

import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.parallel import shards

_SHADOW_PREFIX = "trained/"  # of the shadows' names in a checkpoint


class WeightAverage:
    """Gives each variable that training changes a second one, its shadow.

    While an epoch trains, the network holds the trained values and the shadows their average.
    At all other times the two are swapped, so whatever evaluates, saves or exports the network
    gets the average.
    """

    def __init__(self, trainer: parallel.Trainer) -> None:
        # The trained weights, whether every worker has them or only a slice, and BN's statistics.
        changing = (*trainer.replicated_variables, *trainer.split_variables, *trainer.statistics)
        changing_ids = {id(variable) for variable in changing}
        self.entries: dict[str, shards.Entry] = {}  # the shadows, for a checkpoint
        self._pairs: list[tuple[tf.Variable, tf.Variable]] = []
        # An entry is a Keras variable, whose `value` is TensorFlow's, and how it is saved.
        for name, entry in shards.collect_local_weight_entries(trainer).items():
            if id(entry.variable) in changing_ids:
                shadow = tf.Variable(entry.variable.value, trainable=False)
                self.entries[_SHADOW_PREFIX + name] = entry._replace(variable=shadow)
                self._pairs.append((entry.variable.value, shadow))
        self.update = tf.function(self._update, autograph=False)

    def get_shadow(self, variable_path: str) -> tf.Variable:
        """Return the shadow of the network's variable that has this Keras path."""
        return self.entries[_SHADOW_PREFIX + shards.WEIGHTS_PREFIX + variable_path].variable

    def start_from_network(self) -> None:
        """Begin the average at the network's current values."""
        for variable, shadow in self._pairs:
            shadow.assign(variable)

    def swap(self) -> None:
        """Exchange the values of the network and of the shadows."""
        for variable, shadow in self._pairs:
            network_value = tf.identity(variable)
            variable.assign(shadow)
            shadow.assign(network_value)

    def _update(self, decay: tf.Tensor) -> None:
        """Move each shadow towards its variable, keeping the share `decay` of its old value."""
        for variable, shadow in self._pairs:
            shadow.assign_add((1 - decay) * (variable - shadow))
