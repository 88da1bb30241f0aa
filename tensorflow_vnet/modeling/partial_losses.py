"""The losses where labels overlap or are unknown. A mask's codes are rows of a table of states."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE, UNKNOWN

_REACH = (1, 3, 5)  # voxels between the neighbours that `roughness` compares
_EDGE = 0.5  # a difference of normalised intensities that starts to count as an edge


class Terms(NamedTuple):
    """The first three are by label and case, and the others by case. All are sums over voxels."""

    both: tf.Tensor  # the true voxels' probabilities
    sizes: tf.Tensor  # the true voxels, and the known voxels' probabilities
    known: tf.Tensor
    surprise: tf.Tensor  # the cross-entropy
    labelled: tf.Tensor  # the voxels of which anything is known


def _by_label(logits: tf.Tensor) -> tf.Tensor:
    """With the labels first, each operation runs along the voxels, which is faster on a CPU."""
    flat = tf.transpose(tf.reshape(logits, [-1, logits.shape[-1]]))
    return tf.reshape(flat, [logits.shape[-1], tf.shape(logits)[0], -1])


def _softmax(scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the softmax along the first axis, and the logarithm of its denominator."""
    peak = tf.stop_gradient(tf.reduce_max(scores, 0))
    powers = tf.exp(scores - peak)
    totals = tf.reduce_sum(powers, 0)
    return powers * tf.math.reciprocal(totals), peak + tf.math.log(totals)


def terms(logits: tf.Tensor, masks: tf.Tensor, table: NDArray[Any]) -> Terms:
    """Logits for all labels but the background are those of regions."""
    scores, codes = (
        _by_label(logits),
        tf.reshape(tf.cast(masks, tf.int32), [tf.shape(masks)[0], -1]),
    )

    def at_voxels(values: NDArray[Any]) -> tf.Tensor:
        return tf.gather(values.T.astype(np.float32), codes, axis=values.ndim - 1)

    truth, known = at_voxels(table == INSIDE), at_voxels(table != UNKNOWN)
    if logits.shape[-1] < table.shape[1]:
        each = tf.nn.softplus(scores) - scores * truth[1:]
        surprise, chances = tf.reduce_sum(each * known[1:], 0), tf.sigmoid(scores)
        background = 1 - tf.stop_gradient(tf.reduce_max(chances, 0, keepdims=True))
        chances = tf.concat([background, chances], 0)
    else:
        # A voxel that is in no drawn label may be in any label that is unknown there.
        has_label = (table == INSIDE).any(1, keepdims=True)
        is_excluded = np.where(has_label, table != INSIDE, table == OUTSIDE)
        chances, total = _softmax(scores)
        surprise = total - _softmax(scores - at_voxels(1e4 * is_excluded))[1]
    parts = (chances * truth, chances * known + truth, known, surprise, tf.reduce_max(known, 0))
    return Terms(*(tf.reduce_sum(part, -1) for part in parts))


def roughness(
    logits: tf.Tensor, volumes: tf.Tensor, axes: list[int], are_regions: bool
) -> tf.Tensor:
    """The chance that nearby voxels which look alike get different labels: a gated CRF loss."""
    shape, scores = tf.shape(logits)[:4], _by_label(logits)
    chances = tf.sigmoid(scores) if are_regions else _softmax(scores)[0]
    chances = tf.reshape(chances, tf.concat([[-1], shape], 0))
    near_chances, weights = 0.0, 0.0
    for axis in axes:
        for reach in _REACH:
            distance = tf.reduce_sum((volumes - tf.roll(volumes, reach, axis + 1)) ** 2, -1)
            alike = tf.exp(-distance / (2 * _EDGE**2))
            near_chances += alike * tf.roll(chances, reach, axis + 2)
            weights += alike + tf.roll(alike, -reach, axis + 1)
    # For each pair and label, p + q - 2pq is the chance that only one of the two has the label.
    differ = tf.reduce_sum(chances * (weights - 2 * near_chances), 0) / 2
    return tf.reduce_mean(differ) / (len(axes) * len(_REACH))
