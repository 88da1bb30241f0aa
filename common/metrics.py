"""Naming scores, measuring speed and identifying weights."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The last word of a score's name tells its kind. With any other, it is a share of right answers.
_ERROR_RATES = ("error",)
_UNBOUNDED_COSTS = ("loss", "distance", "mm")
_LATENCY_PERCENTILES = (50, 90, 95, 99)
_MS_PER_SECOND = 1e3


def flatten_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Give each number one name: {"dice": {"liver": 0.9}} becomes {"dice.liver": 0.9}."""
    scores: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            for label, score in value.items():
                scores[f"{name}.{label}"] = score
        else:
            scores[name] = value
    return scores


def is_lower_better(score: str) -> bool:
    """Return whether a score, named as by `flatten_scores`, is a loss, an error or a distance."""
    return _get_last_word(score) in (*_ERROR_RATES, *_UNBOUNDED_COSTS)


def is_fraction(score: str) -> bool:
    """Return whether a score, named as by `flatten_scores`, always lies between 0 and 1."""
    return _get_last_word(score) not in _UNBOUNDED_COSTS


def _get_last_word(score: str) -> str:
    """Return the last word of a score's name before its label: `dice` for `mean_dice.liver`.

    The label is chosen by the user, so it tells nothing about the kind of score.
    """
    return score.partition(".")[0].rpartition("_")[2]


def summarise_latency(seconds: Sequence[float]) -> dict[str, float]:
    """Return the mean and some percentiles of measured times, in milliseconds."""
    latency = {"latency_avg": float(np.mean(seconds)) * _MS_PER_SECOND}
    for percent in _LATENCY_PERCENTILES:
        latency[f"latency_p{percent}"] = float(np.percentile(seconds, percent)) * _MS_PER_SECOND
    return latency


def weights_sha256(weights: Mapping[str, NDArray[Any]]) -> str:
    """Hash the names and values of weights, whatever file format holds them."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + np.ascontiguousarray(weights[name]).tobytes())
    return digest.hexdigest()
