"""The score that ranks a run's epochs."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from common.images.splits import Split
from common.run.training_state import TrainingState
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine import checkpointing

TODAY = {"top1": 0.9, "balanced_accuracy": 0.5, "mean_ap": 0.5}
STORED = {"top1": 0.9}  # the history of an earlier release has no other score


@pytest.mark.parametrize(
    ("config", "counts", "first_epoch", "score"),
    [
        (Config(), [5, 5], TODAY, "val.top1"),
        (Config(), [9, 1], TODAY, "val.balanced_accuracy"),
        (Config(class_balanced=True), [5, 5], TODAY, "val.balanced_accuracy"),
        (Config(origins={"class_balanced": "flags"}), [9, 1], TODAY, "val.top1"),
        (Config(multi_label=True), [9, 1], TODAY, "val.mean_ap"),
        (Config(multi_label=True), [9, 1], STORED, "val.top1"),
    ],
)
def test_the_lead_score_chooses_the_best_checkpoint(config, counts, first_epoch, score):
    val = Split(Path(), list("0123456789"), np.repeat([0, 1], counts))
    progress = TrainingState()
    progress.finish_epoch(1, val=first_epoch)
    progress.finish_epoch(1, train={"loss": 1.0})
    progress.finish_epoch(1, val=TODAY)
    engine = SimpleNamespace(config=config)
    state = checkpointing.State(engine, SimpleNamespace(val=val), progress)
    assert checkpointing._name_ranking_score(state) == score
