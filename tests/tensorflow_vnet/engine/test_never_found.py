"""A label that is never found gets the causes that hold for it, and no others."""

from dataclasses import replace

import numpy as np
import pytest

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts
from tensorflow_vnet.dataloading.auto import survey
from tensorflow_vnet.engine import never_found, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tests.tensorflow_vnet.scans import save

LABELS = ["background", "organ", "sheet", "speck", "rare"]
CAUSES = ("too thin", "tiny", "training cases", "steps", "visible")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    root = tmp_path_factory.mktemp("never")
    for number in range(6):
        mask = np.zeros((24, 24, 24), np.uint8)
        mask[:12, :12, :12] = 1
        mask[20] = 2
        mask[15:17, :2, :2] = 3
        mask[:12, 12:, 12:] = 4 if number < 2 else 0
        save(root / f"{number}.nii", mask)
    config = Config(masks=root, labels=",".join(LABELS), modality="MRI")
    task = layouts.read(config)
    return survey.SurveyedCases(task.cases, [survey.measure(task, case) for case in task.cases])


def score(dice, true_ml):
    """Return the meter of one case, with these figures for every label."""
    meter = SegmentationMetrics(1, LABELS)
    meter.add_mask(0, np.array([[dice], [1]]).repeat(len(LABELS), 1))
    meter.surfaces[..., surfaces.TRUE_ML] = true_ml
    return meter


@pytest.mark.parametrize(
    ("label", "spacing", "steps", "cause"),
    [
        ("sheet", 2, 2500, "too thin"),
        ("sheet", 1, 2500, "visible"),
        ("speck", 1, 2500, "tiny"),
        ("rare", 1, 2500, "training cases"),
        ("organ", 2, 100, "steps"),
    ],
)
def test_the_cause_fits_the_label(train, label, spacing, steps, cause):
    config = replace(Config(), fit="patch", spacing=(spacing,) * 3)
    text = never_found.explain_training(config, train, score(0, true_ml=1), steps)[label]
    assert [words for words in CAUSES if words in text] == [cause]


def test_a_label_that_is_found_or_is_in_no_true_mask_gets_no_warning():
    assert not never_found.find_labels(score(0.05, true_ml=1))
    assert not never_found.find_labels(score(0, true_ml=0))
