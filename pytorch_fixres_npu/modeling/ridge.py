"""A linear classifier by ridge regression. Its closed form makes cross-validation cheap.

On pretrained features it is as accurate as logistic regression, and 5,000 classes take seconds.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FOLDS = 5
# The penalty is this over the number of pictures, relative to the features' mean variance.
_PRIOR, _LARGEST_PENALTY = 1000, 4

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


class Linear(NamedTuple):
    weight: Floats  # [classes, features]
    bias: Floats

    def __call__(self, features: NDArray[Any]) -> Floats:
        return np.asarray(features @ self.weight.T + self.bias, np.float32)

    def scaled(self, scale: float, shift: float | Floats) -> "Linear":
        return Linear(self.weight * np.float32(scale), np.float32(scale) * self.bias + shift)


def fit(features: Floats, targets: Mask, balanced: bool) -> Linear:
    """Regress each class's 0 or 1. If `balanced`, every class weighs the same."""
    shares = np.ones(len(targets))
    if balanced:
        shares = 1 / targets.sum(0)[targets.argmax(1)].clip(min=1)
    shares = (shares / shares.sum()).astype(np.float32)
    # Half standardised: weak features gain a say, and nearly dead ones do not become noise.
    scale = np.sqrt(features.var(0) + features.var(0).mean()) + np.float32(1e-12)
    inputs = (features - (mean := shares @ features)) / scale
    weighted, wanted = inputs.T * shares, targets.astype(np.float32)
    covariance = (weighted @ inputs).astype(np.float64)
    penalty = min(_PRIOR / len(inputs), _LARGEST_PENALTY) * covariance.diagonal().mean() + 1e-12
    solved = np.linalg.solve(covariance + penalty * np.eye(len(scale)), weighted @ wanted)
    weight = (solved.T / scale).astype(np.float32)
    return Linear(weight, shares @ wanted - weight @ mean)


def folds(labels: NDArray[np.int64], units: NDArray[np.intp], seed: int) -> Iterator[Mask]:
    """Yield the pictures of each fold. Groups stay whole, and each class is dealt out evenly."""
    _, firsts, unit_of = np.unique(units, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng([7, seed]).random(len(firsts)), labels[firsts]))
    numbers = (np.argsort(order) % FOLDS)[unit_of]
    return (numbers == fold for fold in range(min(FOLDS, len(firsts))) if len(firsts) > 1)
