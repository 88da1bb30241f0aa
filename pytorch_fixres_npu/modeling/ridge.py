"""A linear classifier by ridge regression. Its closed form makes cross-validation cheap.

On pretrained features it is as accurate as logistic regression, and 5,000 classes take seconds.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.images.tuning.feature_scale import compute_feature_scale

FOLDS = 5
# The penalty, in units of the features' mean variance, is this over the number of images.
_PENALTY_TIMES_IMAGES = 1000
_LARGEST_PENALTY = 4
_EPSILON = 1e-12  # against division by zero
_FOLD_STREAM = 7  # keeps the folds' random numbers apart from others of the same seed

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


class Linear(NamedTuple):
    weight: Floats  # [classes, features]
    bias: Floats

    def __call__(self, features: NDArray[Any]) -> Floats:
        return np.asarray(features @ self.weight.T + self.bias, np.float32)

    def rescale(self, scale: float, shift: float | Floats) -> "Linear":
        """Return the classifier whose outputs are this one's times `scale`, plus `shift`."""
        return Linear(self.weight * np.float32(scale), np.float32(scale) * self.bias + shift)


def fit(features: Floats, targets: Mask, *, balanced: bool) -> Linear:
    """Regress each class's 0 or 1 on the features. If `balanced`, every class weighs the same.

    `features` is [images, features], and `targets` is [images, classes].
    """
    if balanced:
        size_of_image_class = targets.sum(0)[targets.argmax(1)]
        image_weights = 1 / size_of_image_class.clip(min=1)
    else:
        image_weights = np.ones(len(targets))
    image_weights = (image_weights / image_weights.sum()).astype(np.float32)

    scale = compute_feature_scale(features)
    mean = image_weights @ features
    inputs = (features - mean) / scale

    weighted_inputs = inputs.T * image_weights
    outputs = targets.astype(np.float32)
    covariance = (weighted_inputs @ inputs).astype(np.float64)
    relative_penalty = min(_PENALTY_TIMES_IMAGES / len(inputs), _LARGEST_PENALTY)
    penalty = relative_penalty * covariance.diagonal().mean() + _EPSILON
    solution = np.linalg.solve(covariance + penalty * np.eye(len(scale)), weighted_inputs @ outputs)

    # Fold the scaling and the mean into the classifier, so that it takes the plain features.
    weight = (solution.T / scale).astype(np.float32)
    bias = image_weights @ outputs - weight @ mean
    return Linear(weight, bias)


def draw_folds(labels: NDArray[np.int64], group_ids: NDArray[np.intp], seed: int) -> Iterator[Mask]:
    """Yield a mask of the images of each fold, or nothing if all are one group.

    The groups are shuffled, sorted by the class of their first image and dealt to the folds in
    turn. So
    a group stays whole, and each class is spread evenly.
    """
    _, first_images, group_of_image = np.unique(group_ids, return_index=True, return_inverse=True)
    group_count = len(first_images)
    if group_count <= 1:
        return
    shuffle_keys = np.random.default_rng([_FOLD_STREAM, seed]).random(group_count)
    dealing_order = np.lexsort((shuffle_keys, labels[first_images]))
    fold_of_group = np.argsort(dealing_order) % FOLDS
    fold_of_image = fold_of_group[group_of_image]
    for fold in range(min(FOLDS, group_count)):
        yield fold_of_image == fold
