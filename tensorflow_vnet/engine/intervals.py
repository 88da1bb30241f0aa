"""The spread of a score over the cases, and 95% intervals from resampling the patients.

One patient's scans are not independent, so a resample draws whole patients. An interval is the
middle 95% of the score over the resamples, which is the percentile bootstrap.

`values` has a row for each case, and NaN or infinity where a case has no score. If it has a column
for each label, the score is the mean of the labels' means, as `mean_dice` is. `patients` names each
case's patient.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 10_000
_BLOCKS = 20  # the resamples are worked through in this many parts, to bound the memory
_INTERVAL_PERCENTILES = (2.5, 97.5)
_MIN_PATIENTS = 2  # a single one is the same in every resample
_FEW_PATIENTS = 10  # with fewer, the resamples vary clearly less than new patients would


def describe_method(patient_count: int) -> str:
    """Return a sentence or two on how the intervals were made, and how far they hold."""
    if patient_count < _MIN_PATIENTS:
        return "An interval needs the scores of several patients."
    text = f"The 95% intervals are from {RESAMPLES:,} resamples of the {patient_count} patients."
    if patient_count < _FEW_PATIENTS:
        text += " With so few, they are too narrow."
    return text


def _format_interval(interval: tuple[float, float] | None, number_format: str) -> str:
    if interval is None:
        return "none"
    low, high = interval
    return f"{low:{number_format}} to {high:{number_format}}"


@dataclass(frozen=True)
class Estimate:
    """A score with its 95% interval, and how the single cases' scores are spread."""

    mean: float
    interval: tuple[float, float] | None  # None for a single patient
    std: float | None  # None for a single case
    median: float
    quartiles: tuple[float, float]
    cases: int  # that have the score
    patients: int

    def format_interval(self) -> str:
        return _format_interval(self.interval, ".4f")


@dataclass(frozen=True)
class Difference:
    """One score minus another of the same cases, with its 95% interval."""

    mean: float
    interval: tuple[float, float] | None  # None for a single patient
    cases: int
    patients: int

    def format_interval(self) -> str:
        return _format_interval(self.interval, "+.4f")


@functools.lru_cache(maxsize=2)
def _draw_resamples(patient_count: int) -> list[NDArray[np.uint8]]:
    """Return blocks of resamples, in which a row says how often each patient was drawn.

    The seed is fixed, so that the same scores always get the same interval.
    """
    random = np.random.default_rng(0)
    chances = np.full(patient_count, 1 / patient_count)
    return [
        random.multinomial(patient_count, chances, RESAMPLES // _BLOCKS).astype(np.uint8)
        for _ in range(_BLOCKS)
    ]


def _divide(sums: Floats, weights: Floats) -> Floats:
    """Return the quotients, with NaN where the weight is 0."""
    return np.asarray(sums / np.where(weights > 0, weights, np.nan))


def _average_labels(by_label: Floats) -> Floats:
    """Return the mean along the last axis, without the labels that have no score."""
    has_score = np.isfinite(by_label)
    return _divide(np.where(has_score, by_label, 0).sum(-1), has_score.sum(-1))


def _as_columns(values: Floats) -> Floats:
    return np.asarray(values, np.float64).reshape(len(values), -1)


def _find_scored_cases(values: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite(_as_columns(values)).any(1))


def _resample(
    values: Floats, weights: Floats | None, patients: Sequence[str], is_used: NDArray[np.bool_]
) -> tuple[float, Floats]:
    """Return the score of the cases that `is_used` marks, and that score in each resample.

    Equal `patients` and `is_used` give equal resamples, whatever the order of the cases.
    """
    columns = _as_columns(values)[is_used]
    has_score = np.isfinite(columns)
    case_weights = 1.0 if weights is None else _as_columns(weights)[is_used]
    case_weights = np.where(has_score, case_weights, 0)
    names, patient_of_case = np.unique(np.array(patients)[is_used], return_inverse=True)

    # Both have a row for each patient and a column for each label.
    sums = np.zeros((len(names), columns.shape[1]))
    total_weights = np.zeros_like(sums)
    np.add.at(sums, patient_of_case, np.where(has_score, columns, 0) * case_weights)
    np.add.at(total_weights, patient_of_case, case_weights)

    def score(draws: NDArray[np.uint8]) -> Floats:
        return _average_labels(_divide(draws @ sums, draws @ total_weights))

    resampled = np.concatenate([score(block) for block in _draw_resamples(len(names))])
    return float(score(np.ones(len(names), np.uint8))), resampled


def _count_patients(patients: Sequence[str], is_used: NDArray[np.bool_]) -> int:
    return len(np.unique(np.array(patients)[is_used]))


def _find_interval(resampled: Floats, patient_count: int) -> tuple[float, float] | None:
    if patient_count < _MIN_PATIENTS:
        return None
    low, high = np.nanpercentile(resampled, _INTERVAL_PERCENTILES).tolist()
    return low, high


def estimate(
    values: Floats, patients: Sequence[str], weights: Floats | None = None
) -> Estimate | None:
    """Return a score's mean, interval and spread, or None if no case has the score.

    The `weights` of the cases count in the mean and its interval, but not in the spread.
    """
    is_used = _find_scored_cases(values)
    if not is_used.any():
        return None
    mean, resampled = _resample(values, weights, patients, is_used)
    patient_count = _count_patients(patients, is_used)
    by_case = _average_labels(_as_columns(values)[is_used])
    lower_quartile, median, upper_quartile = np.percentile(by_case, (25, 50, 75)).tolist()
    return Estimate(
        mean=mean,
        interval=_find_interval(resampled, patient_count),
        std=float(by_case.std(ddof=1)) if len(by_case) > 1 else None,
        median=median,
        quartiles=(lower_quartile, upper_quartile),
        cases=len(by_case),
        patients=patient_count,
    )


def estimate_difference(
    values: Floats,
    baseline: Floats,
    patients: Sequence[str],
    weights: Floats | None = None,
    baseline_weights: Floats | None = None,
) -> Difference | None:
    """Return the score of `values` minus that of `baseline`, or None if either has no score.

    Both have the same cases in the same order. Each resample draws the same patients for both, so
    what makes a patient hard for both does not widen the interval.
    """
    has_value = _find_scored_cases(values)
    has_baseline = _find_scored_cases(baseline)
    if not (has_value.any() and has_baseline.any()):
        return None
    is_used = has_value | has_baseline
    mean, resampled = _resample(values, weights, patients, is_used)
    baseline_mean, resampled_baseline = _resample(baseline, baseline_weights, patients, is_used)
    patient_count = _count_patients(patients, is_used)
    return Difference(
        mean=mean - baseline_mean,
        interval=_find_interval(resampled - resampled_baseline, patient_count),
        cases=int(is_used.sum()),
        patients=patient_count,
    )
