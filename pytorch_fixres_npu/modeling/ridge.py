"""A linear classifier by ridge regression. Its closed form makes cross-validation cheap.

On pretrained features it is as accurate as logistic regression, and 5,000 classes take seconds.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.images.tuning.feature_scale import compute_feature_scale

FOLDS = 5
# The penalty, in units of the features' mean variance, is this over the number of images.
_PENALTY_TIMES_IMAGES = 1000
_LARGEST_PENALTY = 4
_WIDE_PENALTY = 0.1  # on the summed loss, for standardised features that have a length of 1
_ROUNDING_SHARE = 1e-3
_SMALLEST_DEVIATION = 1e-6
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


def _weigh_images(targets: Mask, *, balanced: bool) -> Floats:
    """Return weights that sum to 1, and are equal for all images or, if `balanced`, all classes."""
    if balanced:
        size_of_image_class = targets.sum(0)[targets.argmax(1)]
        image_weights = 1 / size_of_image_class.clip(min=1)
    else:
        image_weights = np.ones(len(targets))
    return np.asarray(image_weights / image_weights.sum(), np.float32)


def fit(features: Floats, targets: Mask, *, balanced: bool) -> Linear:
    """Regress each class's 0 or 1 on the features. If `balanced`, every class weighs the same.

    `features` is [images, features], and `targets` is [images, classes].
    """
    image_weights = _weigh_images(targets, balanced=balanced)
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


def fit_wide(
    features: Floats, layer_widths: Sequence[int], targets: Mask, *, balanced: bool
) -> Linear:
    """Regress each class's 0 or 1 on thousands of features, from layers of unlike scales.

    `layer_widths` has the number of features from each layer, in their order. Each feature is
    standardised, and each layer weighs the same, or the narrow early ones would hardly count.
    If `balanced`, every class weighs the same too.
    """
    image_count, width = features.shape
    image_weights = _weigh_images(targets, balanced=balanced)
    mean = image_weights @ features
    mean_output = image_weights @ targets.astype(np.float32)
    deviation = features.std(0)
    # A feature that varies by little more than its rounding must not be blown up.
    scale = deviation + _ROUNDING_SHARE * np.abs(mean) + _SMALLEST_DEVIATION
    width_of_its_layer = np.repeat(layer_widths, layer_widths)
    scale *= np.sqrt(width_of_its_layer * len(layer_widths))

    # Least squares weighs a row by the square of its factor.
    row_weights = np.sqrt(image_weights * image_count)[:, None]
    inputs = features - mean
    inputs /= scale
    inputs *= row_weights
    outputs = (targets - mean_output) * row_weights
    if image_count < width:  # the dual form, which has a row for each image
        solution = inputs.T @ _solve_with_penalty(inputs @ inputs.T, outputs)
    else:
        solution = _solve_with_penalty(inputs.T @ inputs, inputs.T @ outputs)
    weight = np.ascontiguousarray(solution.T / scale, np.float32)
    return Linear(weight, mean_output - weight @ mean)


def _solve_with_penalty(products: Floats, right_side: Floats) -> Floats:
    """Solve (products + penalty * I) X = right_side. `products` is changed in place."""
    products[np.diag_indices_from(products)] += _WIDE_PENALTY
    return np.asarray(np.linalg.solve(products, right_side), np.float32)


def draw_folds(
    labels: NDArray[np.int64], group_ids: NDArray[np.intp], seed: int, count: int = FOLDS
) -> Iterator[Mask]:
    """Yield a mask of the images of each fold, or nothing if all are one group.

    The groups are shuffled, sorted by the class of their first image and dealt to the folds in
    turn. So a group stays whole, and each class is spread evenly.
    """
    _, first_images, group_of_image = np.unique(group_ids, return_index=True, return_inverse=True)
    group_count = len(first_images)
    if group_count <= 1:
        return
    shuffle_keys = np.random.default_rng([_FOLD_STREAM, seed]).random(group_count)
    # lexsort sorts by its last key first. The argsort of that order is each group's place in it.
    dealing_order = np.lexsort((shuffle_keys, labels[first_images]))
    fold_of_group = np.argsort(dealing_order) % count
    fold_of_image = fold_of_group[group_of_image]
    for fold in range(min(count, group_count)):
        yield fold_of_image == fold
