"""The warnings about a classifier's score."""

import numpy as np
import pytest

from common import checkpoints
from common.files import write_json
from common.images.results import diagnosis
from common.images.results.scoring import wilson_interval

EVEN, SKEWED = np.arange(500) % 5, np.repeat([0, 1], [450, 50])


@pytest.mark.parametrize(
    ("right", "examples", "interval"),  # Newcombe (1998), table 1
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_the_interval_is_wilsons(right, examples, interval):
    assert wilson_interval(right / examples, examples) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    ("top1", "labels", "loss", "words"),
    [
        (0.202, EVEN, 1.6, ("near chance (0.200)", "learning rate")),
        (0.29, EVEN, 0.3, ("near chance", "labels are probably wrong")),
        (0.9, SKEWED, 0.33, ("largest class (0.900)", "does not fit")),
    ],
)
def test_a_score_that_guessing_reaches_is_named_with_its_cause(top1, labels, loss, words):
    (warning,) = diagnosis.check_above_chance(top1, labels, [{"train.loss": loss}])
    assert all(word in warning for word in words)


@pytest.mark.parametrize(
    ("top1", "labels"),
    [(0.4, EVEN), (0.97, SKEWED), (0.02, np.arange(50_000) % 1000), (1.0, np.arange(4) % 2)],
)
def test_a_score_above_guessing_is_not(top1, labels):
    assert diagnosis.check_above_chance(top1, labels, []) == []


def test_a_small_validation_set_gets_its_interval():
    assert "from 0.74 to 0.97" in diagnosis.check_example_count(0.9, 30)[0]
    assert diagnosis.check_example_count(0.5, 500) == []


@pytest.mark.parametrize("named", ["", "checkpoints/3", "checkpoints/3/weights"])
def test_a_child_is_held_against_its_parent_on_the_same_files(tmp_path, named):
    def child(top1, files="flowers"):
        return diagnosis.check_against_parent(top1, 500, files, tmp_path / named)

    manifest = {"app": "a", "weights_sha256": "last"}
    checkpoints.save(tmp_path / "checkpoints/3", lambda to: (to / "weights").touch(), manifest)
    parent = {"metrics": {"top1": 0.82}, "val_sha256": "flowers", "weights_sha256": "last"}
    write_json(tmp_path / "summary.json", parent)
    assert "0.624 is clearly below the 0.820" in child(0.624)[0]
    assert child(0.81) == child(0.624, "birds") == []
    write_json(tmp_path / "summary.json", parent | {"weights_sha256": "of a later epoch"})
    assert child(0.624) == []
