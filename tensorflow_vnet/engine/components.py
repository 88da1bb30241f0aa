"""Finding the labels that should keep only their largest connected component.

The candidates are the labels that are in one piece in the training masks. Some training cases are
segmented with and without the smaller components. A label is chosen if removing them raises its
mean Dice and costs no case much.

*Scribbles* are masks in which only some strokes are labelled.
"""

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.splits import Data
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import scores
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.predictor import Predictor

_FOREGROUND = 0  # as a label, it stands for all labels together
_MIN_CASES = 4
_MAX_CASES = 24
_TOTAL_VOXELS = 10_000_000  # of the cases that are tried, roughly
_MIN_MEAN_GAIN = 1e-4  # of Dice
_MAX_CASE_LOSS = 0.01  # of Dice
# Stray components are many and seldom meet a scribble, so it is enough to do almost no harm.
_MIN_MEAN_GAIN_ON_SCRIBBLES = -_MAX_CASE_LOSS / 10


def _compute_dice(mask: LabelMap, truth: LabelMap, whole_labels: list[int]) -> NDArray[np.float64]:
    """Return each label's Dice after `whole_labels` have lost their smaller components."""
    cleaned = LabelMap(mask.codes.copy(), mask.table)
    for label in whole_labels:
        cleaned.keep_largest_part(label)
    twice_intersection, sizes = scores.count_overlaps(cleaned, truth)
    return np.asarray(twice_intersection / np.maximum(sizes, 1))


def _measure_gains(mask: LabelMap, truth: LabelMap, candidates: list[int]) -> NDArray[np.float64]:
    """Return what each label's Dice gains if it loses its smaller components.

    The result has an entry for each label. Entry 0 is not the background's: it is for keeping only
    the largest component of all labels together, and holds the gain of the label that fares worst.
    """
    before = _compute_dice(mask, truth, whole_labels=[])
    labels = [label for label in candidates if label != _FOREGROUND]
    gains = _compute_dice(mask, truth, labels) - before
    gains[_FOREGROUND] = 0
    if _FOREGROUND in candidates:
        joint_gains = _compute_dice(mask, truth, [_FOREGROUND]) - before
        gains[_FOREGROUND] = joint_gains[1:].min()  # without the background
    return gains


def find_whole_labels(predictor: Predictor, data: Data, group: ProcessGroup) -> tuple[int, ...]:
    """Return the labels that should keep only their largest component. Every rank calls this.

    The predictor's own such labels, which a warm start has from its parent, are always among them.
    """
    config = predictor.config
    train = data.train
    user_has_chosen = config.largest_component or config.origins.get("largest_component") == "flags"
    # Only a training on patches has surveyed cases, and runs of early releases (`is_literal`)
    # lacked this step.
    if not isinstance(train, SurveyedCases) or user_has_chosen or data.task.rules.is_literal:
        return predictor.whole_labels
    candidates = planning.find_single_part_labels(train.measures)
    if not candidates:
        return predictor.whole_labels
    min_gain = _MIN_MEAN_GAIN
    if planning.are_scribbles(train.measures):
        candidates = [_FOREGROUND, *candidates]
        min_gain = _MIN_MEAN_GAIN_ON_SCRIBBLES

    median_voxels = np.median([np.prod(case.shape) for case in train.measures])
    case_count = np.clip(_TOTAL_VOXELS / median_voxels, _MIN_CASES, _MAX_CASES)
    trial_cases = train.cases[:: max(1, round(len(train) / case_count))]
    names = data.task.labels.names
    # By case and label. Each rank fills in its own cases' rows, so the sum below gathers them all.
    gains = np.zeros((len(trial_cases), len(names)))
    for index in range(group.rank, len(trial_cases), group.size):
        with watchdog.suspend_timeout():
            scan, truth = cases.read_case(data.task, trial_cases[index])
        mask = predictor.segment(scan, data.task.modalities).mask
        with watchdog.suspend_timeout():
            gains[index] = _measure_gains(mask, truth, candidates)
    gains = group.all_reduce_sum(gains)

    is_better = (gains.mean(0) > min_gain) & (gains.min(0) > -_MAX_CASE_LOSS)
    chosen = tuple(label for label in candidates if is_better[label])
    if chosen:
        text = ", ".join(names[label] if label else "the foreground" for label in chosen)
        group.info(f"Only the largest part is kept of {text}: the training cases bear that out.")
    return tuple(sorted({*predictor.whole_labels, *chosen}))
