"""The reference's soft Dice, and the losses made from it."""

import tensorflow as tf

_EPSILON = 1e-6
_VOXELS = (1, 2, 3)


def soft_dice(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """Return the soft Dice of each case and label, from the softmax probabilities."""
    predicted, truth = tf.nn.softmax(logits), tf.one_hot(masks, logits.shape[-1])
    both = tf.reduce_sum(predicted * truth, _VOXELS)
    return (2 * both + _EPSILON) / (tf.reduce_sum(predicted + truth, _VOXELS) + _EPSILON)


def case_losses(kind: str, logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """The Dice loss is a sum over the labels, background included."""
    dice = tf.reduce_sum(1 - soft_dice(logits, masks), axis=-1)
    if kind == "dice":
        return dice
    surprise = -tf.reduce_sum(tf.one_hot(masks, logits.shape[-1]) * tf.nn.log_softmax(logits), -1)
    return dice / 2 + tf.reduce_mean(surprise, _VOXELS)
