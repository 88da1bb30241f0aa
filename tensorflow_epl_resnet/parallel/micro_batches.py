"""Dividing a batch into micro-batches."""

from typing import Any

import tensorflow as tf

from common.errors import UsageError


def check_divisible(inputs: Any, count: int) -> None:
    """Refuse a batch that cannot be divided into `count` micro-batches of one size."""
    batch_size = tf.nest.flatten(inputs)[0].shape[0]
    if not batch_size or batch_size % count:
        raise UsageError(f"a batch of {batch_size} cannot be divided into {count} micro-batches.")


def stack(batch: Any, count: int) -> Any:
    """Reshape each tensor of a batch from [batch, ...] to [count, batch / count, ...].

    `tf.split` would be plainer, but a GPU has no kernel of it for pixels or labels.
    """

    def reshape(x: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(x)
        return tf.reshape(x, tf.concat([[count, shape[0] // count], shape[1:]], 0))

    return tf.nest.map_structure(reshape, batch)


def select(stacked_batch: Any, index: int | tf.Tensor) -> Any:
    """Return one micro-batch of what `stack` returned."""
    return tf.nest.map_structure(lambda x: x[index], stacked_batch)
