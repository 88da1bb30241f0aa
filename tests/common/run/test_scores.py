"""Scores in either direction: the verdict, the history, the curves and the best checkpoint."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from common.errors import UsageError
from common.run import report, verdict
from common.run.training_state import TrainingState, keep_every


@dataclass(frozen=True)
class NoSettings:
    origins: dict = field(default_factory=dict)


def expect(metrics, tolerance=0.05):
    block = {"metrics": metrics, "tolerance": tolerance, "source": "x", "examples": {}}
    return verdict.read_expected(block | {"kind": "baseline"}, NoSettings(), Path("r.yaml"))


@pytest.mark.parametrize(
    ("name", "figure", "reaching", "missing"),
    [
        ("loss", 0.3, [0.01, 0.35], [0.351, 2.5, math.nan]),
        ("loss", 2.3, [0.3, 2.35], [2.4]),
        ("calibration_error", 0.1, [0, 0.15], [0.2]),
        ("hd95_mm.liver", 12, [3, 12.05], [12.1, math.inf]),
        ("top1", 0.7, [0.65, 1], [0.64, math.nan]),
        ("dice.bone_loss", 0.7, [0.9], [0.1]),
    ],
)
def test_a_figure_is_reached_from_its_better_side(name, figure, reaching, missing):
    expected = expect({name: figure})
    verdicts = [verdict.judge_scores(expected, {name: score}, []) for score in reaching + missing]
    assert verdicts == ["met"] * len(reaching) + ["below"] * len(missing)


def test_each_figure_is_judged_and_described_in_its_own_direction():
    expected = expect({"top1": 0.9, "loss": 0.3})
    assert "top1 0.9, less at most 0.05; loss 0.3, plus at most 0.05" in expected.describe()
    assert verdict.judge_scores(expected, {"top1": 0.95, "loss": 0.2}, []) == "met"
    assert verdict.judge_scores(expected, {"top1": 0.95, "loss": 0.4}, []) == "below"


def test_a_distance_may_have_a_tolerance_above_one_and_is_picked_from_further_scores():
    expected = expect({"hd95_mm": {"liver": 12}}, tolerance=2)
    further = {"hd95_mm": {"liver": 13.5}, "surface_dice": {"liver": 0.9}}
    stated = verdict.pick_stated(expected, further)
    assert list(stated) == ["hd95_mm"]
    assert verdict.judge(expected, {}, {}, stated) == ("met", [])


@pytest.mark.parametrize(
    ("metrics", "tolerance"),
    [
        ({"calibration_error": 5}, 0),
        ({"loss": -1}, 0),
        ({"loss": "inf"}, 0),
        ({"loss": 2, "top1": 0.9}, 1.5),
        ({}, 0),
    ],
)
def test_a_figure_outside_its_range_is_refused(metrics, tolerance):
    with pytest.raises(UsageError, match="expected"):
        expect(metrics, tolerance)


@pytest.mark.parametrize(("score", "best"), [("val.mean_ap", "1"), ("val.loss", "2")])
def test_any_score_reaches_the_history_the_curves_and_the_best_checkpoint(tmp_path, score, best):
    progress = TrainingState()
    results = [(0.1, math.nan), (0.9, 3.0), (0.5, 1.5), (0.4, 2.0), (0.3, 4.0), (0.2, 5.0)]
    for mean_ap, loss in results:
        progress.finish_epoch(1, val={"mean_ap": mean_ap, "loss": loss, "by_label": {"a": 1}})
        progress.save(tmp_path, lambda _: None, {"app": "toy"}, keep_every(0), score)
    assert progress.history[-1] == {"epoch": 5, "val.mean_ap": 0.2, "val.loss": 5.0}
    assert sorted(folder.name for folder in tmp_path.iterdir()) == [best, "4", "5"]
    assert 'alt="mean_ap"' in report.draw_history(progress.history, "mean_ap")
