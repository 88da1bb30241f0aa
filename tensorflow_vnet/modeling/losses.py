"""The reference's soft Dice, and the losses.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.modeling import partial_losses

_EPSILON = 1e-6
_SPATIAL_AXES = (1, 2, 3)
_LOG_DICE_WEIGHT = 0.5  # against the cross-entropy

# Where labels overlap or are unknown, a mask holds codes, and this table gives each label's state
# at each code. It is None if the mask simply holds the labels.
Table = NDArray[Any] | None


def compute_soft_dice(logits: tf.Tensor, masks: tf.Tensor, table: Table = None) -> tf.Tensor:
    """Return the soft Dice of each case and label, which is NaN where the label is unknown."""
    if table is not None:
        terms = partial_losses.compute_terms(logits, masks, table)
        dice = (2 * terms.intersection + _EPSILON) / (terms.sizes + _EPSILON)
        return tf.transpose(tf.where(terms.known > 0, dice, np.nan))
    predicted = tf.nn.softmax(logits)
    truth = tf.one_hot(masks, logits.shape[-1])
    intersection = tf.reduce_sum(predicted * truth, _SPATIAL_AXES)
    return (2 * intersection + _EPSILON) / (
        tf.reduce_sum(predicted + truth, _SPATIAL_AXES) + _EPSILON
    )


def _compute_batch_dice_ce(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """Return the cross-entropy plus the foreground's Dice loss, of the whole batch.

    Dice is pooled over the batch, since a single patch often lacks a label.
    """
    labels = logits.shape[-1]
    # With the labels first, each operation runs along the voxels, which is much faster on a CPU.
    scores = tf.transpose(tf.reshape(logits, [-1, labels]))
    truth = tf.one_hot(tf.reshape(masks, [-1]), labels, axis=0)
    # A softmax over the labels, spelt out so that the cross-entropy can share its totals.
    scores -= tf.stop_gradient(tf.reduce_max(scores, 0))
    powers = tf.exp(scores)
    totals = tf.reduce_sum(powers, 0)
    predicted = powers * tf.math.reciprocal(totals)
    cross_entropy = tf.reduce_mean(tf.math.log(totals) - tf.reduce_sum(truth * scores, 0))
    sizes = tf.reduce_sum(predicted, 1) + tf.reduce_sum(truth, 1)
    # The ones smooth the ratio, so that a label which the batch lacks does not give 0 / 0.
    dice = (2 * tf.reduce_sum(predicted * truth, 1) + 1) / (sizes + 1)
    return cross_entropy + 1 - tf.reduce_mean(dice[1:])


def _combine_terms(kind: str, terms: partial_losses.Terms) -> tf.Tensor:
    """Return each case's loss of that `kind`, from sums over the voxels whose labels are known.

    A label that is nowhere known has Dice 1, and so adds no loss.
    """
    if kind == "batch_dice_ce":
        # Each term has the cases on its last axis. They are pooled, and all get the batch's loss.
        batch = partial_losses.Terms(*(tf.reduce_sum(term, -1) for term in terms))
        dice = (2 * batch.intersection + 1) / (batch.sizes + 1)
        mean_cross_entropy = batch.cross_entropy / tf.maximum(batch.labelled, 1)
        loss = mean_cross_entropy + 1 - tf.reduce_mean(dice[1:])
        return tf.fill(tf.shape(terms.labelled), loss)
    dice_loss = tf.reduce_sum(1 - (2 * terms.intersection + _EPSILON) / (terms.sizes + _EPSILON), 0)
    if kind == "dice":
        return dice_loss
    return dice_loss / 2 + terms.cross_entropy / tf.maximum(terms.labelled, 1)


def _average(values: tf.Tensor, is_counted: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """Return the mean of the values at which `is_counted` is 1, or 0 if there are none."""
    count = tf.reduce_sum(is_counted, axis)
    return tf.reduce_sum(values * is_counted, axis) / tf.maximum(count, 1)


def compute_flat_loss(
    logits: tf.Tensor, masks: tf.Tensor, empty_patches: Sequence[float], table: Table = None
) -> tf.Tensor:
    """Return batch_dice_ce for a flat network, in which a patch's Dice stands for its image's.

    `empty_patches` says for each foreground label how many patches of an image lack it, for each
    patch that has it. A patch's Dice also counts the false pixels of that many patches, at the rate
    of those in the batch that lack the label. Without them, a network learns to take every blank
    area for the inside of a large structure.

    The loss is the logarithm of that Dice. A small defect's Dice starts near 0, and its gradient
    would otherwise be as small.
    """
    if table is None:
        table = np.eye(logits.shape[-1], dtype=np.int8)
    terms = partial_losses.compute_terms(logits, masks, table)
    intersections = terms.intersection[1:]  # by foreground label and patch
    sizes = terms.sizes[1:]
    has_label = tf.cast(intersections > 0, tf.float32)
    lacks_label = tf.cast(terms.known[1:] > 0, tf.float32) - has_label
    false_pixels = _average(sizes, lacks_label, axis=1) * empty_patches  # by label
    dice = (2 * intersections + 1) / (sizes + false_pixels[:, None] + 1)
    dice_loss = _average(-tf.math.log(dice), has_label)
    labelled_pixels = tf.maximum(tf.reduce_sum(terms.labelled), 1)
    return tf.reduce_sum(terms.cross_entropy) / labelled_pixels + _LOG_DICE_WEIGHT * dice_loss


def compute_case_losses(
    kind: str, logits: tf.Tensor, masks: tf.Tensor, table: Table = None
) -> tf.Tensor:
    """Return each case's loss. `kind` is a choice of --loss.

    The reference's Dice loss is a sum over the labels, background included.
    """
    if table is not None:
        return _combine_terms(kind, partial_losses.compute_terms(logits, masks, table))
    if kind == "batch_dice_ce":
        return tf.fill(tf.shape(masks)[:1], _compute_batch_dice_ce(logits, masks))
    dice = tf.reduce_sum(1 - compute_soft_dice(logits, masks), axis=-1)
    if kind == "dice":
        return dice
    cross_entropy = -tf.reduce_sum(
        tf.one_hot(masks, logits.shape[-1]) * tf.nn.log_softmax(logits), -1
    )
    return dice / 2 + tf.reduce_mean(cross_entropy, _SPATIAL_AXES)
