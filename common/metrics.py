"""Naming scores, measuring speed and identifying weights."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The last word of a score's name tells its kind. With any other, it is a share of right answers.
_ERROR_RATES = ("error",)
_UNBOUNDED_COSTS = ("loss", "distance", "mm")


def flatten_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested scores to one name each, such as dice.liver."""
    named: dict[str, Any] = {}
    for name, value in metrics.items():
        is_by_label = isinstance(value, Mapping)
        named |= {f"{name}.{k}": v for k, v in value.items()} if is_by_label else {name: value}
    return named


def is_lower_better(score: str) -> bool:
    """Return whether a score, named as by `flat`, is a loss, an error rate or a distance."""
    return _last_word(score) in (*_ERROR_RATES, *_UNBOUNDED_COSTS)


def is_fraction(score: str) -> bool:
    """Return whether a score, named as by `flat`, always lies between 0 and 1."""
    return _last_word(score) not in _UNBOUNDED_COSTS


def _last_word(score: str) -> str:
    """Return the last word before the label, which is the user's and may be any word."""
    return score.partition(".")[0].rpartition("_")[2]


def summarise_latency(seconds: Sequence[float]) -> dict[str, float]:
    quantiles = {f"latency_p{q}": float(np.percentile(seconds, q)) * 1e3 for q in (50, 90, 95, 99)}
    return {"latency_avg": float(np.mean(seconds)) * 1e3, **quantiles}


def weights_sha256(weights: Mapping[str, NDArray[Any]]) -> str:
    """Hash the names and values of weights, whatever file format holds them."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + np.ascontiguousarray(weights[name]).tobytes())
    return digest.hexdigest()
