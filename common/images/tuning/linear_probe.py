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
from common.protocols import ProcessGroup

MAX_IMAGES, MAX_CLASSES = 20_000, 5_000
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
    keep, random = np.zeros(len(train), bool), np.random.default_rng([5, seed])
    for label in np.unique(train.labels):
        members = random.permutation(np.flatnonzero(train.labels == label))
        keep[members[: max(1, len(members) * MAX_IMAGES // len(train))]] = True
    return train.subset(keep)


def fit(
    features: NDArray[Any], labels: NDArray[np.int64], classes: int, *, balanced: bool = False
) -> NDArray[np.float64]:
    """Return each class's weights, with its bias last, by Nesterov's accelerated descent."""
    mean, variance = features.mean(0), features.var(0)
    # Half standardised: weak features gain a say, and nearly dead ones do not become noise.
    scale = np.sqrt(variance + variance.mean()) + 1e-12
    scale *= np.sqrt((variance / scale**2).sum()) or 1
    inputs = ((features - mean) / scale).astype(np.float32)
    shares = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    shares = (shares / shares.sum()).astype(np.float32)[:, None]
    # The bias's input is as large as the main component, so that one step size suits both.
    unit = np.sqrt(_largest_eigenvalue(inputs, shares)) or 1
    inputs = np.column_stack([inputs, np.full(len(labels), unit, np.float32)])
    penalty = _PENALTY / len(labels)
    step = 1 / (_largest_eigenvalue(inputs, shares) / 2 + penalty)
    weights = ahead = np.zeros((inputs.shape[1], classes), np.float32)
    for iteration in range(_ITERATIONS):
        logits = inputs @ ahead
        errors = np.exp(logits - logits.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        moved = ahead - step * (inputs.T @ (errors * shares) + penalty * ahead)
        weights, ahead = moved, moved + iteration / (iteration + 3) * (moved - weights)
    unscaled = weights[:-1].T / scale
    return np.column_stack([unscaled, weights[-1] * unit - unscaled @ mean]).astype(np.float64)


def _largest_eigenvalue(inputs: NDArray[Any], shares: NDArray[Any]) -> float:
    vector = np.random.default_rng(0).standard_normal((inputs.shape[1], 1), np.float32)
    for _ in range(30):
        vector = inputs.T @ (shares * (inputs @ (vector / (np.linalg.norm(vector) or 1))))
    return float(np.linalg.norm(vector))


def gather_features(
    group: ProcessGroup, features_of: FeatureExtractor, split: Split
) -> NDArray[np.float64]:
    """Return the features of a split. Every rank calls this and gets the same."""
    parts = list(features_of(split))
    group.barrier()
    width = int(group.all_reduce_sum(np.array([parts[0][1].shape[1] if group.is_main else 0]))[0])
    features = np.zeros((len(split), width))
    for items, values in parts:
        features[items] = values
    if not np.isfinite(features := group.all_reduce_sum(features)).all():
        raise RunError("the network's features are not finite. Start from other weights.")
    return features


def fit_to_data(
    config: ClassifierConfig,
    group: ProcessGroup,
    data: ImageData,
    features_of: FeatureExtractor,
    epoch: int,
) -> Probe:
    """Fit the classifier of that epoch. Every rank calls this and gets the same.

    Unless the epoch is the last, the images that fine-tuning leaves out are only scored.
    """
    started, is_final = time.perf_counter(), epoch + 1 == config.epochs
    sample = draw_sample(data.train if is_final else data.finetune_split, config.seed)
    is_known = epoch == 0 and sample.features is not None
    features: Any = sample.features if is_known else gather_features(group, features_of, sample)
    fitted = np.zeros((len(data.classes), features.shape[1] + 1))
    with watchdog.suspend_timeout():
        if group.is_main:
            fitted[:] = fit(features, sample.labels, len(fitted), balanced=config.class_balanced)
        group.barrier()
    fitted = group.all_reduce_sum(fitted) * (1 if is_final else _SOFTENING)
    weight, bias = fitted[:, :-1].astype(np.float32), fitted[:, -1].astype(np.float32)
    meter = ClassificationMetrics(sample.labels)
    scores = meter.add(range(len(sample)), features.astype(np.float32) @ weight.T + bias)
    if (check := data.calibration_split) and not is_final:
        own: Any = check.features if is_known else gather_features(group, features_of, check)
        scores["check_score"] = float(((own @ weight.T + bias).argmax(1) == check.labels).mean())
    return Probe(weight, bias, scores | {"ips": len(sample) / (time.perf_counter() - started)})
