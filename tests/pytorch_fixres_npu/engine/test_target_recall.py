"""--target-recall's thresholds, what is said of them, and the predictions that follow them."""

import re
from pathlib import Path

import numpy as np
import pytest

from common.errors import UsageError
from common.images.results.scoring import list_calibrated_predictions
from common.images.splits import ImageData, Split
from pytorch_fixres_npu import arguments
from pytorch_fixres_npu.engine import report_sections, target_recall
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.modeling.confidence import Confidence

CLASSES = ["good", "Hairline crack", "a,b=c", "empty"]
SPLIT = Split(Path(), ["0", "1", "2"], np.arange(3))
DATA = ImageData(CLASSES, SPLIT, SPLIT)


def test_names_may_have_any_character_and_a_repeated_flag_adds_up():
    words = ["--target-recall", "hairline crack=.9", "--target-recall", "a,b=c = 0.95"]
    config = arguments.read(["train", "--recipe", "own-data", "--data", "d", *words]).config
    assert target_recall.find_targets(config.target_recall, DATA) == {1: 0.9, 2: 0.95}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.95", "takes CLASS=RECALL"),
        ("good=0.9,empty", "takes CLASS=RECALL"),
        ("good=95", "such as good=0.95, not 95"),
        ("good=1", "below 1"),
        ("god=0.9", "Did you mean good?"),
        ("empty=0.9", "no training images"),
        ("good=0.9,Good=0.8", "twice"),
    ],
)
def test_a_target_that_cannot_hold_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        target_recall.find_targets(text, DATA)


@pytest.mark.parametrize(("examples", "recall"), [(19, 0.95), (50, 0.9), (300, 0.99)])
def test_new_images_are_caught_at_the_target_on_average(examples, recall):
    random = np.random.default_rng(0)
    is_positive = np.arange(examples + 2000) < examples
    # Probabilities are uniform, so a threshold's true recall is what lies above it.
    thresholds = [
        target_recall.choose_threshold(random.random(len(is_positive)), is_positive, recall)
        for _ in range(500)
    ]
    assert recall - 0.005 < 1 - np.mean(thresholds) < recall + 0.01


def test_between_separate_classes_the_threshold_lies_in_the_gap():
    probabilities = np.r_[np.linspace(0.9, 1, 100), np.linspace(0, 0.1, 100)]
    assert target_recall.choose_threshold(probabilities, np.arange(200) < 100, 0.8) == 0.5


def measure(caught, missed, target=0.95):
    probabilities = np.repeat([0.3, 0.1, 0.2, 0.0], [caught, missed, 1, 9])
    is_positive = np.arange(len(probabilities)) < caught + missed
    return target_recall.measure(probabilities, is_positive, target, threshold=0.2)


def test_an_outcome_counts_both_kinds_of_image():
    outcome = measure(caught=81, missed=182)
    assert (outcome.false_alarms.flagged, outcome.false_alarms.rate) == (1, 0.1)
    assert outcome.recall.interval == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998


@pytest.mark.parametrize(
    ("caught", "missed", "is_confirmed", "warning"),
    [
        (73, 0, True, "^$"),
        (72, 0, False, "72 scored images of x are too few .* takes 73"),
        (0, 0, False, "0 scored images of x are too few"),
        (95, 5, False, "^$"),
        (80, 20, False, "clearly below the target"),
    ],
)
def test_what_the_scored_images_can_promise(caught, missed, is_confirmed, warning):
    outcome = measure(caught, missed)
    assert outcome.is_confirmed == is_confirmed
    assert re.search(warning, "".join(target_recall.check_outcome("x", outcome)))


@pytest.mark.parametrize(("examples", "warns"), [(18, True), (19, False)])
def test_a_threshold_of_too_few_training_images_is_named(examples, warns, tmp_path):
    targets = np.repeat(np.eye(2, dtype=bool), [50, examples], axis=0)
    out_of_fold = OutOfFold(np.arange(len(targets)), targets, 0.1 + 0.6 * targets)
    plain = Confidence(np.zeros((1, 2)), np.array(1.0), thresholds=np.array([0.5, 0.5]))
    confidence = target_recall.add_thresholds(plain, {1: 0.95}, out_of_fold)
    assert confidence.label_thresholds == pytest.approx([0.5, 0.4])
    assert bool(target_recall.check_training_examples(confidence, out_of_fold, "ab")) == warns


@pytest.mark.parametrize(
    ("thresholds", "order", "flagged"),
    [
        ([None, None, 0.1], "cab", "c"),
        ([None, None, 0.11], "abc", ""),
        ([0.7, None, None], "bac", ""),
        ([None, 0.2, 0.05], "bac", "bc"),
        ([0.9, 0.9, 0.9], "abc", ""),
    ],
)
def test_the_thresholds_decide_the_first_class(thresholds, order, flagged):
    shares = {"a": 0.6, "b": 0.3, "c": 0.1}
    (record,) = list_calibrated_predictions(
        ["f"], np.array([[*shares.values()]]), np.array([False]), "abc", None, thresholds
    )
    assert (record["classes"], record["flagged"]) == (list(order), list(flagged))
    assert record["scores"] == [shares[name] for name in order]


def test_the_curve_flags_equal_probabilities_together():
    curve = report_sections.trace_curve(np.array([0.5, 0.9, 0.5, 0.0]), np.arange(4) < 2)
    assert curve == ([0, 0, 0.5, 1], [0, 0.5, 1, 1])


def test_the_table_of_accepted_images_counts_their_mistakes():
    confidences = np.array([0.96, 0.96, 0.96, 0.6])
    (html,) = report_sections.render_acceptance(confidences, np.arange(4) < 2).values()
    assert "<td>50%</td><td>4 (100%)</td><td>0</td><td>2</td>" in html
    assert "<td>95%</td><td>3 (75%)</td><td>1</td><td>1</td><td>33.3% (" in html
    assert "<td>99%</td><td>0 (0%)</td><td>4</td><td>0</td><td></td>" in html
