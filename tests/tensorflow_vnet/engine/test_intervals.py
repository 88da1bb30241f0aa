"""Intervals resample whole patients, and agree with SciPy's bootstrap."""

import numpy as np
import pytest
from scipy import stats

from tensorflow_vnet.dataloading import relations
from tensorflow_vnet.engine import intervals
from tests.tensorflow_vnet.scans import named

PATIENTS = [f"patient{number:02}" for number in range(20)]
DICE = np.random.default_rng(1).beta(8, 2, len(PATIENTS))


def bootstrap(statistic, *samples):
    result = stats.bootstrap(samples, statistic, paired=True, method="percentile", rng=5)
    return pytest.approx(tuple(result.confidence_interval), abs=0.12 * result.standard_error)


def test_the_interval_and_the_spread_are_those_of_scipy_and_numpy():
    estimate = intervals.estimate(DICE, PATIENTS)
    assert estimate.interval == bootstrap(np.mean, DICE)
    assert (estimate.mean, estimate.std) == pytest.approx((DICE.mean(), DICE.std(ddof=1)))
    assert estimate.median == pytest.approx(np.median(DICE))
    assert estimate.quartiles == pytest.approx(stats.quantile(DICE, [0.25, 0.75]))


def test_more_scans_of_the_same_patients_do_not_narrow_the_interval():
    repeated = intervals.estimate(np.tile(DICE[::-1], 4), PATIENTS[::-1] * 4)
    assert repeated.interval == pytest.approx(intervals.estimate(DICE, PATIENTS).interval)
    assert (repeated.cases, repeated.patients) == (80, 20)
    assert intervals.estimate(DICE, ["one"] * len(DICE)).interval is None


def test_labels_weigh_alike_and_cases_without_a_score_are_left_out():
    values = np.array([[1, np.nan], [0.5, 0], [0.75, np.inf], [np.nan, np.nan]])
    estimate = intervals.estimate(values, list("abcd"))
    assert (estimate.mean, estimate.cases) == (0.375, 3)
    assert intervals.estimate(values[3:], ["d"]) is None


def test_a_pooled_share_weighs_each_case_by_its_count():
    counts = np.random.default_rng(2).integers(1, 50, len(PATIENTS))
    hits = np.round(counts * DICE)
    estimate = intervals.estimate(hits / counts, PATIENTS, counts)
    assert estimate.mean == pytest.approx(hits.sum() / counts.sum())
    assert estimate.interval == bootstrap(
        lambda a, b, axis: a.sum(axis) / b.sum(axis), hits, counts
    )


def test_a_small_steady_gain_is_clear_in_pairs():
    better = DICE + np.random.default_rng(3).normal(0.01, 0.005, len(DICE))
    difference = intervals.estimate_difference(better, DICE, PATIENTS)
    assert difference.mean == pytest.approx(better.mean() - DICE.mean())
    assert difference.interval == bootstrap(np.mean, better - DICE)
    assert difference.interval[0] > 0


def test_a_false_alarm_counts_against_a_run_although_the_other_has_no_dice_there():
    difference = intervals.estimate_difference(
        np.array([0.8, 0]), np.array([0.8, np.nan]), ["a", "b"]
    )
    assert difference.mean == pytest.approx(-0.4)


@pytest.mark.parametrize(
    ("rule", "first_cases"), [(None, [0, 0, 2, 3]), ("none", [0, 1, 2, 3]), ("_(.*)", [0, 1, 0, 3])]
)
def test_a_patient_is_named_after_their_first_case(rule, first_cases):
    names = ["patient1_ed", "patient1_es", "patient2_ed", "other_x"]
    patients = relations.find_patients(named(names), rule)
    assert patients == {name: names[first] for name, first in zip(names, first_cases, strict=True)}
