"""Choosing a level for each weight of a layer, whose rows are its output channels.

Inside this module the levels are the half-integers up to `limit`, and each row has its own step.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

Matrix = NDArray[Any]

_MULTIPLES_OF_RMS = np.linspace(1, 6, 21)
# Passing errors on needs room at the ends, so wider steps than plain rounding's are tried too.
_WIDENINGS = (1.0, 1.3, 1.7, 2.2)
_SWEEPS, _BLOCK = 2, 32


def _round(values: Matrix, limit: float) -> Matrix:
    return np.asarray(np.minimum(np.maximum(np.floor(values) + 0.5, -limit), limit))


def _steps(weights: Matrix, limit: float) -> Matrix:
    """Return for each row the step whose plain rounding has the least squared error."""
    rms = np.sqrt(np.square(weights).mean(1, keepdims=True)) + 1e-20
    if limit < 1:  # for a sign, the mean magnitude of normal values
        return np.asarray(0.8 * rms / limit)
    steps, unit_rows = (_MULTIPLES_OF_RMS / limit).tolist(), weights / rms
    errors = [np.square(_round(unit_rows / s, limit) * s - unit_rows).sum(1) for s in steps]
    return np.asarray(rms * np.array(steps, np.float32)[np.argmin(errors, 0), None])


def places(weights: Matrix, bits: int) -> Matrix:
    """Return where each weight lies among the levels, as an index with a fraction."""
    limit = (2**bits - 1) / 2
    return np.asarray(np.clip(weights / _steps(weights, limit), -limit, limit) + limit)


def nearest(weights: Matrix, bits: int) -> Matrix:
    """Plain rounding: return each weight's nearest level, from -1 to 1."""
    limit = (2**bits - 1) / 2
    return np.asarray(_round(weights / _steps(weights, limit), limit) / limit)


def best_fit(covariance: Matrix, with_outputs: Matrix, bits: int) -> Matrix:
    """Return levels from -1 to 1 whose outputs, once scaled, are closest to the wanted ones.

    `covariance` is that of the inputs, and `with_outputs` theirs with the wanted outputs. As in
    GPTQ (Frantar et al., 2023), the weights that are still free make up for each rounding error.
    """
    limit, order = (2**bits - 1) / 2, np.argsort(-covariance.diagonal(), kind="stable")
    covariance = covariance[np.ix_(order, order)]
    lower = linalg.cholesky(covariance[::-1, ::-1], lower=True)
    ideal = linalg.cho_solve((lower, True), with_outputs[order][::-1])[::-1]  # [inputs, outputs]
    scaled = ideal / _steps(ideal.T, limit).T
    tries = _round_in_turn(np.hstack([scaled / w for w in _WIDENINGS]), lower[::-1, ::-1], limit)
    # The share of an output that its levels explain, up to a factor that all tries have.
    shares = (tries * np.tile(with_outputs[order], len(_WIDENINGS))).sum(0)
    shares /= np.sqrt((tries * (covariance @ tries)).sum(0))
    outputs = ideal.shape[1]
    chosen = tries[:, shares.reshape(-1, outputs).argmax(0) * outputs + np.arange(outputs)]
    chosen = np.ascontiguousarray(chosen)
    for _ in range(_SWEEPS):
        _improve(chosen, ideal, covariance, limit)
    return np.asarray(chosen[np.argsort(order)].T / limit)


def _round_in_turn(values: Matrix, upper: Matrix, limit: float) -> Matrix:
    """Round row after row. `upper` times its transpose is the covariance."""
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T)
    errors = np.zeros_like(values)
    for start in range(0, len(values), _BLOCK):
        rows = slice(start, start + _BLOCK)
        corrected = values[rows] + feedback[rows, :start] @ errors[:start]
        for row, own in enumerate(corrected, start):
            level = _round(own + feedback[row, start:row] @ errors[start:row], limit)
            errors[row] = values[row] - level
    return _round(values - errors, limit)


def _improve(chosen: Matrix, ideal: Matrix, covariance: Matrix, limit: float) -> None:
    """Give each weight in turn its best level while the others stay: coordinate descent."""
    pulled = covariance @ chosen
    gains = (pulled * ideal).sum(0) / (pulled * chosen).sum(0)
    errors = ideal / np.where(gains, gains, 1) - chosen
    for start in range(0, len(chosen), _BLOCK):
        slopes = covariance[start : start + _BLOCK] @ errors
        moves = np.zeros_like(slopes)
        for row, slope in enumerate(slopes, start):
            slope -= covariance[row, start:row] @ moves[: row - start]
            level = _round(chosen[row] + slope / covariance[row, row], limit)
            moves[row - start] = level - chosen[row]
        chosen[start : start + _BLOCK] += moves
        errors[start : start + _BLOCK] -= moves
