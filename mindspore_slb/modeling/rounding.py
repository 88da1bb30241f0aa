"""Choosing a level for each weight of a layer.

The public functions take or return a row for each output channel, and levels from -1 to 1. Inside
this module the levels are the half-integers from `-limit` to `limit`, such as -1.5, -0.5, 0.5 and
1.5 for two bits. Each output channel has its own *step*: the float weight that one unit stands for.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

Matrix = NDArray[Any]

_TOP_LEVELS_IN_RMS = np.linspace(1, 6, 21)  # the candidates for the highest level's float weight
_MEAN_MAGNITUDE_IN_RMS = 0.8  # of normally distributed values
_MIN_RMS = 1e-20  # for a channel whose weights are all zero
# Passing errors on needs room at the ends, so wider steps than plain rounding's are tried too.
_STEP_WIDENINGS = (1.0, 1.3, 1.7, 2.2)
_DESCENT_SWEEPS = 2
_BLOCK_ROWS = 32  # rows that share one matrix product, for speed


def locate_among_levels(weights: Matrix, bits: int) -> Matrix:
    """Return where each weight lies among the levels, as an index with a fraction."""
    limit = _compute_limit(bits)
    scaled = weights / _choose_steps(weights, limit)
    return np.asarray(np.clip(scaled, -limit, limit) + limit)


def round_to_nearest(weights: Matrix, bits: int) -> Matrix:
    """Plain rounding: return each weight's nearest level."""
    limit = _compute_limit(bits)
    scaled = weights / _choose_steps(weights, limit)
    return np.asarray(_round(scaled, limit) / limit)


def fit_levels(covariance: Matrix, cross_covariance: Matrix, bits: int) -> Matrix:
    """Return the levels whose outputs, once scaled, are closest to the target outputs.

    `covariance` is that of the inputs, and `cross_covariance`, [inputs, outputs], that of the
    inputs with the targets.

    1. Least squares gives the ideal float weights.
    2. They are rounded one input after the other, from the largest variance down. As in GPTQ
       (Frantar et al., 2023), the weights that are still free make up for each rounding error.
    3. That is done with several steps, and each output takes the best of these candidates.
    4. Coordinate descent improves the result.
    """
    limit = _compute_limit(bits)
    order = np.argsort(-covariance.diagonal(), kind="stable")
    covariance = covariance[np.ix_(order, order)]
    cross_covariance = cross_covariance[order]

    # The rounding needs an upper factor, which is the lower factor of the reversed matrix.
    reversed_factor = linalg.cholesky(covariance[::-1, ::-1], lower=True)
    upper_factor = reversed_factor[::-1, ::-1]
    # Solves covariance @ ideal = cross_covariance in the reversed order. True says that the factor
    # is a lower one.
    ideal = linalg.cho_solve((reversed_factor, True), cross_covariance[::-1])[::-1]

    scaled = ideal / _choose_steps(ideal.T, limit).T
    # One matrix [inputs, outputs] for each widening, side by side, so that all are rounded at once.
    unrounded = np.hstack([scaled / widening for widening in _STEP_WIDENINGS])
    candidates = _round_with_error_feedback(unrounded, upper_factor, limit)
    levels = _pick_best_candidates(candidates, covariance, cross_covariance)
    for _ in range(_DESCENT_SWEEPS):
        _descend_coordinates(levels, ideal, covariance, limit)
    original_order = np.argsort(order)
    return np.asarray(levels[original_order].T / limit)


def _compute_limit(bits: int) -> float:
    """Return the highest of 2^bits half-integers around zero."""
    return float((2**bits - 1) / 2)


def _round(values: Matrix, limit: float) -> Matrix:
    """Return the nearest half-integers from `-limit` to `limit`."""
    half_integers = np.floor(values) + 0.5
    return np.asarray(np.minimum(np.maximum(half_integers, -limit), limit))


def _choose_steps(weights: Matrix, limit: float) -> Matrix:
    """Return each row's step, as a column [rows, 1].

    Of several multiples of the row's root mean square (RMS), it is the one with which plain
    rounding has the least squared error. With one bit, a formula gives it.
    """
    rms = np.sqrt(np.square(weights).mean(1, keepdims=True)) + _MIN_RMS
    if limit < 1:  # one bit keeps only the sign, whose best scale is the mean magnitude
        return np.asarray(_MEAN_MAGNITUDE_IN_RMS * rms / limit)
    normalised = weights / rms
    candidate_steps = (_TOP_LEVELS_IN_RMS / limit).tolist()
    squared_errors = []
    for step in candidate_steps:
        rounded = _round(normalised / step, limit) * step
        squared_errors.append(np.square(rounded - normalised).sum(1))
    best_indices = np.argmin(squared_errors, 0)
    return np.asarray(rms * np.array(candidate_steps, np.float32)[best_indices, None])


def _round_with_error_feedback(values: Matrix, upper_factor: Matrix, limit: float) -> Matrix:
    """Round `values`, [inputs, columns], row by row, correcting each for the earlier rows' errors.

    `upper_factor` times its transpose is the inputs' covariance. It says how much of an earlier
    row's error a later row can make up for.
    """
    # feedback[row, earlier] is the share of an earlier row's error that `row` takes on.
    feedback = np.ascontiguousarray((upper_factor / upper_factor.diagonal()).T)
    errors = np.zeros_like(values)
    for start in range(0, len(values), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        from_earlier_blocks = feedback[block, :start] @ errors[:start]
        for row, corrected in enumerate(values[block] + from_earlier_blocks, start):
            from_this_block = feedback[row, start:row] @ errors[start:row]
            errors[row] = values[row] - _round(corrected + from_this_block, limit)
    # `values - errors` are the levels that were chosen, up to floating-point error.
    return _round(values - errors, limit)


def _pick_best_candidates(
    candidates: Matrix, covariance: Matrix, cross_covariance: Matrix
) -> Matrix:
    """Return for each output the candidate whose result correlates best with the target.

    `candidates` has one matrix [inputs, outputs] for each step widening, side by side.
    """
    output_count = cross_covariance.shape[1]
    # These lack the target's own deviation, which is the same for all of an output's candidates.
    # For a column q: q . cross_covariance / sqrt(q' covariance q).
    correlations = (candidates * np.tile(cross_covariance, len(_STEP_WIDENINGS))).sum(0)
    correlations /= np.sqrt((candidates * (covariance @ candidates)).sum(0))
    # As [widenings, outputs], the best row of each column.
    best_widenings = correlations.reshape(-1, output_count).argmax(0)
    columns = best_widenings * output_count + np.arange(output_count)
    return np.ascontiguousarray(candidates[:, columns])


def _descend_coordinates(levels: Matrix, ideal: Matrix, covariance: Matrix, limit: float) -> None:
    """Give each weight in turn its best level while the others stay. It changes `levels` in place.

    `levels` and the `ideal` float weights are [inputs, outputs]. An output's squared error is
    e' C e, where C is the covariance and e the ideal weights, in the levels' scale, less the
    levels. So the best move of row i is (C e)[i] / C[i, i], rounded to a level.
    """
    projected = covariance @ levels
    gains = (projected * ideal).sum(0) / (projected * levels).sum(0)  # least-squares scales
    errors = ideal / np.where(gains != 0, gains, 1) - levels
    for start in range(0, len(levels), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        slopes = covariance[block] @ errors
        moves = np.zeros_like(slopes)
        for offset, slope in enumerate(slopes):
            row = start + offset
            slope -= covariance[row, start:row] @ moves[:offset]  # this block's earlier moves
            best_level = _round(levels[row] + slope / covariance[row, row], limit)
            moves[offset] = best_level - levels[row]
        levels[block] += moves
        errors[block] -= moves
