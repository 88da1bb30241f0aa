"""Fitting a classifier to features that are computed once: logistic regression, in NumPy."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.errors import RunError
from common.images.protocols import ClassifierConfig
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData, Split
from common.images.tuning.feature_scale import compute_feature_scale
from common.protocols import ProcessGroup

MAX_IMAGES = 20_000
MAX_CLASSES = 5_000
_SAMPLE_STREAM = 5  # the first word of the seed that draws the sample
_POWER_ITERATIONS = 30
# The L2 penalty on the summed loss, for features of unit length. From 0.03 to 0.3, the scores
# on small sets differ by less than their noise.
_PENALTY = 0.1
_ITERATIONS = 300
# A fitted classifier is far surer than label smoothing allows, and fine-tuning would wreck the
# features to make it less so. Smaller logits give the same predictions.
_SOFTENING = 0.25

# Yields this rank's items of a split, each with its features under the test transform.
FeatureExtractor = Callable[[Split], Iterable[tuple[list[int], NDArray[Any]]]]


class Probe(NamedTuple):
    weight: NDArray[np.float32]  # [classes, features]
    bias: NDArray[np.float32]
    scores: dict[str, float]  # on the images that it was fitted to


def draw_sample(train: Split, seed: int) -> Split:
    """Return at most MAX_IMAGES images, with each class's share and at least one of it."""
    if len(train) <= MAX_IMAGES:
        return train
    keep = np.zeros(len(train), bool)
    random = np.random.default_rng([_SAMPLE_STREAM, seed])
    for label in np.unique(train.labels):
        members = random.permutation(np.flatnonzero(train.labels == label))
        keep[members[: max(1, len(members) * MAX_IMAGES // len(train))]] = True
    return train.subset(keep)


def fit(
    features: NDArray[Any], labels: NDArray[np.int64], classes: int, *, balanced: bool = False
) -> NDArray[np.float64]:
    """Fit a logistic regression, and return a row of weights for each class, with its bias last.

    The features are centred and scaled for the fit, and the result is converted back to take
    them as they are. With `balanced`, each class weighs the same.
    """
    mean = features.mean(0)
    scale = compute_feature_scale(features)
    typical_length = np.sqrt((features.var(0) / scale**2).sum())
    scale *= typical_length or 1
    inputs = ((features - mean) / scale).astype(np.float32)
    # Each image's weight in the loss, as a column that sums to 1.
    shares = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    shares = (shares / shares.sum()).astype(np.float32)[:, None]
    # The bias is the weight of one more, constant input. That is as large as the features' first
    # principal component, so that one step size suits both.
    bias_input = np.sqrt(_estimate_largest_eigenvalue(inputs, shares)) or 1
    inputs = np.column_stack([inputs, np.full(len(labels), bias_input, np.float32)])
    weights = _minimise_loss(inputs, labels, shares, classes)
    unscaled = weights[:-1].T / scale
    bias = weights[-1] * bias_input - unscaled @ mean
    return np.column_stack([unscaled, bias]).astype(np.float64)


def _minimise_loss(
    inputs: NDArray[Any], labels: NDArray[np.int64], shares: NDArray[Any], classes: int
) -> NDArray[Any]:
    """Return [inputs, classes] weights by Nesterov's accelerated descent on the cross-entropy.

    `shares` weighs each image's loss. The step is the inverse of a bound on the loss's curvature,
    so there is no rate to tune.
    """
    penalty = _PENALTY / len(labels)
    step = 1 / (_estimate_largest_eigenvalue(inputs, shares) / 2 + penalty)
    weights = np.zeros((inputs.shape[1], classes), np.float32)
    lookahead = weights
    for iteration in range(_ITERATIONS):
        logits = inputs @ lookahead
        errors = np.exp(logits - logits.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1  # the softmax, less the one-hot labels
        gradient = inputs.T @ (errors * shares) + penalty * lookahead
        new_weights = lookahead - step * gradient
        momentum = iteration / (iteration + 3)
        lookahead = new_weights + momentum * (new_weights - weights)
        weights = new_weights
    return weights


def _estimate_largest_eigenvalue(inputs: NDArray[Any], shares: NDArray[Any]) -> float:
    """Return the largest eigenvalue of `inputs.T @ (shares * inputs)`, by power iteration."""
    vector = np.random.default_rng(0).standard_normal((inputs.shape[1], 1), np.float32)
    for _ in range(_POWER_ITERATIONS):
        direction = vector / (np.linalg.norm(vector) or 1)
        vector = inputs.T @ (shares * (inputs @ direction))
    return float(np.linalg.norm(vector))


def gather_features(
    group: ProcessGroup, extractor: FeatureExtractor, split: Split
) -> NDArray[np.float64]:
    """Return the features of a split. Every rank calls this and gets the same."""
    parts = list(extractor(split))
    group.barrier()
    # A rank may have no images, so the main rank tells all how many features an image has.
    main_width = 0
    if group.is_main:
        _, first_values = parts[0]
        main_width = first_values.shape[1]
    # A sum broadcasts the number, since the other ranks add 0.
    width = int(group.all_reduce_sum(np.array([main_width]))[0])
    features = np.zeros((len(split), width))
    for items, values in parts:
        features[items] = values
    features = group.all_reduce_sum(features)  # other ranks' rows are zero
    if not np.isfinite(features).all():
        raise RunError("the network's features are not finite. Start from other weights.")
    return features


def fit_to_data(
    config: ClassifierConfig,
    group: ProcessGroup,
    data: ImageData,
    extractor: FeatureExtractor,
    epoch: int,
) -> Probe:
    """Fit a linear classifier to the training images' features, as the work of `epoch`.

    Every rank calls this and gets the same. If fine-tuning follows, the calibration split (the
    training images that are set aside to judge it) is not fitted to, and the accuracy on it is
    returned as "check_score". "ips" is images a second.
    """
    started = time.perf_counter()
    is_final = epoch + 1 == config.epochs
    sample = draw_sample(data.train if is_final else data.finetune_split, config.seed)
    # Features that come with the data are the starting weights', so they hold only in epoch 0.
    has_features = epoch == 0 and sample.features is not None
    features: Any = sample.features if has_features else gather_features(group, extractor, sample)
    fitted = np.zeros((len(data.classes), features.shape[1] + 1))
    with watchdog.suspend_timeout():
        if group.is_main:
            fitted[:] = fit(features, sample.labels, len(fitted), balanced=config.class_balanced)
        group.barrier()
    logit_scale = 1 if is_final else _SOFTENING
    fitted = group.all_reduce_sum(fitted) * logit_scale  # the other ranks add zeros
    weight = fitted[:, :-1].astype(np.float32)
    bias = fitted[:, -1].astype(np.float32)
    meter = ClassificationMetrics(sample.labels)
    scores = meter.add(range(len(sample)), features.astype(np.float32) @ weight.T + bias)
    calibration = data.calibration_split
    if calibration and not is_final:
        calibration_features: Any = (
            calibration.features if has_features else gather_features(group, extractor, calibration)
        )
        predicted = (calibration_features @ weight.T + bias).argmax(1)
        scores["check_score"] = float((predicted == calibration.labels).mean())
    return Probe(weight, bias, scores | {"ips": len(sample) / (time.perf_counter() - started)})
