"""What eval and the report say of images that may have several labels."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from common import csv_files
from common.run import report
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine.assessment import Assessment
from pytorch_fixres_npu.engine.scores import create_meter
from pytorch_fixres_npu.modeling.confidence import Confidence, RecallTarget
from tests.common.images.test_class_report import Blank, captions


def test_several_labels_have_rows_a_target_and_their_mistakes_shown(tmp_path):
    label_sets = np.array([[1, 1], [1, 0], [0, 0], [0, 1]], bool)
    probabilities = np.array([[0.9, 0.3], [0.8, 0.1], [0.7, 0.25], [0.1, 0.15]])
    split = Blank(Path(), list("wxyz"), np.array([1, 0, 0, 1]), label_sets=label_sets)
    meter = create_meter(Config(multi_label=True), split, classes=2)
    meter.add(range(4), np.log(probabilities / (1 - probabilities)))
    confidence = Confidence(np.zeros((1, 2)), np.array(1.0), thresholds=np.array([0.5, 0.5]))
    confidence = confidence.with_recall_targets({1: RecallTarget(recall=0.9, threshold=0.2)})
    assessment = Assessment(meter, split, ["cat", "dog"], confidence)

    run = SimpleNamespace(out=tmp_path, warnings=())
    assessment.add_to_evaluation(run)
    assert csv_files.read(tmp_path / "images.csv") == [
        ["file", "label", "predicted", "correct", "score", "flagged"],
        ["w", "cat|dog", "cat|dog", "True", "0.9", "dog"],
        ["x", "cat", "cat", "True", "0.8", ""],
        ["y", "", "cat|dog", "False", "0.7", "dog"],
        ["z", "dog", "", "False", "0.15", ""],
    ]
    outcome = assessment.outcomes["dog"]
    assert (outcome.recall.rate, outcome.false_alarms.rate) == (0.5, 0.5)
    assert "2 scored images of dog are too few" in run.warnings[0]

    sections = assessment.render_sections(draw_overlay=None)
    assert "0.9167</b>mean_ap<small>95% interval" in sections[report.SCORE_TILES]
    assert captions(sections["Hardest examples"]) == [
        "dog|taken for no label|z",
        "no label|taken for cat, dog|y",
    ]
