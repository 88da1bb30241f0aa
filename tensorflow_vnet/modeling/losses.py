"""The reference's soft Dice, and the losses."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.modeling import partial_losses

_EPSILON = 1e-6
_VOXELS = (1, 2, 3)

Table = NDArray[Any] | None  # of the labels' states at each code; None if codes are labels


def soft_dice(logits: tf.Tensor, masks: tf.Tensor, table: Table = None) -> tf.Tensor:
    """Return the soft Dice of each case and label, which is NaN where the label is unknown."""
    if table is not None:
        terms = partial_losses.terms(logits, masks, table)
        dice = (2 * terms.both + _EPSILON) / (terms.sizes + _EPSILON)
        return tf.transpose(tf.where(terms.known > 0, dice, np.nan))
    predicted, truth = tf.nn.softmax(logits), tf.one_hot(masks, logits.shape[-1])
    both = tf.reduce_sum(predicted * truth, _VOXELS)
    return (2 * both + _EPSILON) / (tf.reduce_sum(predicted + truth, _VOXELS) + _EPSILON)


def _batch_dice_ce(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """Dice is pooled over the batch, since a single patch often lacks a label."""
    labels = logits.shape[-1]
    # With the labels first, each operation runs along the voxels, which is much faster on a CPU.
    scores = tf.transpose(tf.reshape(logits, [-1, labels]))
    truth = tf.one_hot(tf.reshape(masks, [-1]), labels, axis=0)
    scores -= tf.stop_gradient(tf.reduce_max(scores, 0))
    powers = tf.exp(scores)
    totals = tf.reduce_sum(powers, 0)
    predicted = powers * tf.math.reciprocal(totals)
    surprise = tf.reduce_mean(tf.math.log(totals) - tf.reduce_sum(truth * scores, 0))
    sizes = tf.reduce_sum(predicted, 1) + tf.reduce_sum(truth, 1)
    dice = (2 * tf.reduce_sum(predicted * truth, 1) + 1) / (sizes + 1)
    return surprise + 1 - tf.reduce_mean(dice[1:])


def _over_known(kind: str, terms: partial_losses.Terms) -> tf.Tensor:
    """Each loss, over what is known. A label that is unknown throughout has a Dice of 1."""
    if kind == "batch_dice_ce":
        both, sizes, _, surprise, labelled = (tf.reduce_sum(term, -1) for term in terms)
        dice = (2 * both + 1) / (sizes + 1)
        loss = surprise / tf.maximum(labelled, 1) + 1 - tf.reduce_mean(dice[1:])
        return tf.fill(tf.shape(terms.labelled), loss)
    dice = tf.reduce_sum(1 - (2 * terms.both + _EPSILON) / (terms.sizes + _EPSILON), 0)
    return dice if kind == "dice" else dice / 2 + terms.surprise / tf.maximum(terms.labelled, 1)


def case_losses(kind: str, logits: tf.Tensor, masks: tf.Tensor, table: Table = None) -> tf.Tensor:
    """The Dice loss is a sum over the labels, background included."""
    if table is not None:
        return _over_known(kind, partial_losses.terms(logits, masks, table))
    if kind == "batch_dice_ce":
        return tf.fill(tf.shape(masks)[:1], _batch_dice_ce(logits, masks))
    dice = tf.reduce_sum(1 - soft_dice(logits, masks), axis=-1)
    if kind == "dice":
        return dice
    surprise = -tf.reduce_sum(tf.one_hot(masks, logits.shape[-1]) * tf.nn.log_softmax(logits), -1)
    return dice / 2 + tf.reduce_mean(surprise, _VOXELS)
