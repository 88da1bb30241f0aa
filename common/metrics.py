"""Naming scores, measuring speed and identifying weights."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def flat(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested scores to one name each, such as dice.liver."""
    named: dict[str, Any] = {}
    for name, value in metrics.items():
        is_by_label = isinstance(value, Mapping)
        named |= {f"{name}.{k}": v for k, v in value.items()} if is_by_label else {name: value}
    return named


def latency_ms(seconds: Sequence[float]) -> dict[str, float]:
    quantiles = {f"latency_p{q}": float(np.percentile(seconds, q)) * 1e3 for q in (50, 90, 95, 99)}
    return {"latency_avg": float(np.mean(seconds)) * 1e3, **quantiles}


def weights_sha256(weights: Mapping[str, NDArray[Any]]) -> str:
    """Hash the names and values of weights, whatever file format holds them."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + np.ascontiguousarray(weights[name]).tobytes())
    return digest.hexdigest()
