"""The losses where labels overlap or are unknown. A mask's codes are rows of a table of states.

A label's *state* at a voxel is inside, outside or unknown. *Regions* are labels that may overlap.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE, UNKNOWN

_REACH = (1, 3, 5)  # voxels between the neighbours that `compute_roughness` compares
_EXCLUDED_LOGIT_OFFSET = 1e4  # subtracting it takes a label out of a softmax
_EDGE = 0.5  # a difference of normalised intensities that starts to count as an edge


class Terms(NamedTuple):
    """The first three are by label and case, and the others by case. All are sums over voxels."""

    intersection: tf.Tensor  # the true voxels' probabilities
    sizes: tf.Tensor  # the true voxels, and the known voxels' probabilities
    known: tf.Tensor  # the voxels at which the label is known
    cross_entropy: tf.Tensor
    labelled: tf.Tensor  # the voxels of which anything is known


def _put_labels_first(logits: tf.Tensor) -> tf.Tensor:
    """Return logits as (label, case, voxel). Operations along the voxels are faster on a CPU."""
    flat = tf.transpose(tf.reshape(logits, [-1, logits.shape[-1]]))
    return tf.reshape(flat, [logits.shape[-1], tf.shape(logits)[0], -1])


def _softmax(scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the softmax along the first axis, and the logarithm of its denominator."""
    peak = tf.stop_gradient(tf.reduce_max(scores, 0))
    powers = tf.exp(scores - peak)
    totals = tf.reduce_sum(powers, 0)
    return powers * tf.math.reciprocal(totals), peak + tf.math.log(totals)


def compute_terms(logits: tf.Tensor, masks: tf.Tensor, table: NDArray[Any]) -> Terms:
    """Return the sums that the losses are made of. `table` has a state by code and label.

    A network for regions has a sigmoid for each label but the background, and each counts where
    its label is known. Any other has a softmax, and its cross-entropy is that of the summed
    probability of the labels that a voxel may have.
    """
    scores = _put_labels_first(logits)
    codes = tf.reshape(tf.cast(masks, tf.int32), [tf.shape(masks)[0], -1])

    def look_up(by_code: NDArray[Any]) -> tf.Tensor:
        """Turn an array (code[, label]) into each voxel's entry, as ([label,] case, voxel)."""
        return tf.gather(by_code.T.astype(np.float32), codes, axis=by_code.ndim - 1)

    truth = look_up(table == INSIDE)
    known = look_up(table != UNKNOWN)
    # The table has a column for the background, for which a network for regions has no output.
    are_regions = logits.shape[-1] < table.shape[1]
    if are_regions:
        binary_cross_entropy = tf.nn.softplus(scores) - scores * truth[1:]
        cross_entropy = tf.reduce_sum(binary_cross_entropy * known[1:], 0)
        foreground = tf.sigmoid(scores)
        background = 1 - tf.stop_gradient(tf.reduce_max(foreground, 0, keepdims=True))
        probabilities = tf.concat([background, foreground], 0)
    else:
        # A voxel that is in no drawn label may be in any label that is unknown there.
        has_label = (table == INSIDE).any(1, keepdims=True)
        is_excluded = np.where(has_label, table != INSIDE, table == OUTSIDE)
        probabilities, log_total = _softmax(scores)
        _, log_allowed = _softmax(scores - look_up(_EXCLUDED_LOGIT_OFFSET * is_excluded))
        cross_entropy = log_total - log_allowed
    by_voxel = Terms(
        intersection=probabilities * truth,
        sizes=probabilities * known + truth,
        known=known,
        cross_entropy=cross_entropy,
        labelled=tf.reduce_max(known, 0),
    )
    return Terms(*(tf.reduce_sum(term, -1) for term in by_voxel))


def compute_roughness(
    logits: tf.Tensor, volumes: tf.Tensor, axes: list[int], *, are_regions: bool
) -> tf.Tensor:
    """Return the chance that nearby voxels which look alike get different labels.

    This is a gated CRF loss. Each voxel is paired with those at a few distances along `axes`, and
    a pair counts by a Gaussian of the difference in intensity.

    `are_regions` says that each output has its own sigmoid, in place of a softmax over all.
    """
    shape = tf.shape(logits)[:4]
    scores = _put_labels_first(logits)
    probabilities = tf.sigmoid(scores) if are_regions else _softmax(scores)[0]
    probabilities = tf.reshape(probabilities, tf.concat([[-1], shape], 0))  # label, case, x, y, z
    # For each voxel, these sum over its pairs: the probabilities of the neighbours before it, each
    # times its similarity, and the similarities to the neighbours on both sides.
    neighbour_probabilities = 0.0
    weights = 0.0
    for axis in axes:
        for reach in _REACH:
            distance = tf.reduce_sum((volumes - tf.roll(volumes, reach, axis + 1)) ** 2, -1)
            similarity = tf.exp(-distance / (2 * _EDGE**2))
            neighbour_probabilities += similarity * tf.roll(probabilities, reach, axis + 2)
            weights += similarity + tf.roll(similarity, -reach, axis + 1)
    # For each pair and label, p + q - 2pq is the chance that only one of the two has the label.
    disagreement = tf.reduce_sum(probabilities * (weights - 2 * neighbour_probabilities), 0) / 2
    return tf.reduce_mean(disagreement) / (len(axes) * len(_REACH))
