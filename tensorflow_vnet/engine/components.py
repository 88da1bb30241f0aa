"""Which labels keep only their largest part: those that gain from it on training cases."""

from dataclasses import replace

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

_FEWEST, _MOST, _VOXELS = 4, 24, 10_000_000  # cases, and about as many voxels in all
_LEAST_GAIN, _LARGEST_LOSS = 1e-4, 0.01  # of Dice: on average, and in any one case


def _gains(mask: LabelMap, truth: LabelMap, labels: list[int]) -> NDArray[np.float64]:
    """What each label's Dice gains if it loses its smaller parts.

    The first entry is for the whole foreground's smaller parts: the least gain of any label.
    """

    def dice_with(whole: list[int]) -> NDArray[np.float64]:
        own = LabelMap(mask.codes.copy(), mask.table)
        for label in whole:
            own.keep_largest_part(label)
        both, sizes = scores.overlaps(own, truth)
        return np.asarray(both / np.maximum(sizes, 1))

    before = dice_with([])
    gains = dice_with([label for label in labels if label]) - before
    gains[0] = (dice_with([0]) - before)[1:].min() if 0 in labels else 0
    return gains


def decided(predictor: Predictor, data: Data, group: ProcessGroup) -> Predictor:
    """Return the predictor with those labels. Every rank calls this."""
    config, train, names = predictor.config, data.train, data.task.labels.names
    is_chosen = config.largest_component or config.origins.get("largest_component") == "flags"
    if not isinstance(train, SurveyedCases) or is_chosen or data.task.rules.is_literal:
        return predictor
    if not (labels := planning.find_single_part_labels(train.measures)):
        return predictor
    least = _LEAST_GAIN
    if planning.are_scribbles(train.measures):
        # Stray parts are many and seldom meet a scribble, so it is enough to do no harm.
        labels, least = [0, *labels], -_LARGEST_LOSS / 10
    wanted = np.clip(
        _VOXELS / np.median([np.prod(m.shape) for m in train.measures]), _FEWEST, _MOST
    )
    tried = train.cases[:: max(1, round(len(train) / wanted))]
    gains = np.zeros((len(tried), len(names)))
    for item in range(group.rank, len(tried), group.size):
        with watchdog.suspend_timeout():
            scan, truth = cases.read_case(data.task, tried[item])
        mask = predictor.segment(scan, data.task.modalities).mask
        with watchdog.suspend_timeout():
            gains[item] = _gains(mask, truth, labels)
    gains = group.all_reduce_sum(gains)
    helps = (gains.mean(0) > least) & (gains.min(0) > -_LARGEST_LOSS)
    chosen = tuple(label for label in labels if helps[label])
    if text := ", ".join(names[label] if label else "the foreground" for label in chosen):
        group.info(f"Only the largest part is kept of {text}: the training cases bear that out.")
    return replace(predictor, config=replace(config, whole_labels=chosen or None))
