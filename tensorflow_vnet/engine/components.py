"""Which labels keep only their largest part: those that gain from it on training cases."""

from dataclasses import replace

import numpy as np

from common import watchdog
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.splits import Data
from tensorflow_vnet.deploy.inference import Predictor, keep_largest_component
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import scores

_FEWEST, _MOST, _VOXELS = 4, 24, 10_000_000  # cases, and about as many voxels in all
_LEAST_GAIN, _LARGEST_LOSS = 1e-4, 0.01  # of Dice: on average, and in any one case


def decided(predictor: Predictor, data: Data, group: ProcessGroup) -> Predictor:
    """Return the predictor with those labels. Every rank calls this."""
    config, train, count = predictor.config, data.train, len(data.task.labels)
    is_chosen = config.largest_component or config.origins.get("largest_component") == "flags"
    if not isinstance(train, SurveyedCases) or is_chosen or data.task.rules.is_literal:
        return predictor
    if not (labels := planning.single_parts(train.measures)):
        return predictor
    wanted = np.clip(
        _VOXELS / np.median([np.prod(m.shape) for m in train.measures]), _FEWEST, _MOST
    )
    tried = train.cases[:: max(1, round(len(train) / wanted))]
    gains = np.zeros((len(tried), count))
    for item in range(group.rank, len(tried), group.size):
        with watchdog.busy():
            scan, truth = cases.read_case(data.task, tried[item])
        mask = predictor.segment(scan, data.task.modalities)
        before = scores.overlaps(mask, truth, count)
        for label in labels:
            keep_largest_component(mask, label)
        after = scores.overlaps(mask, truth, count)
        gains[item] = after[0] / np.maximum(after[1], 1) - before[0] / np.maximum(before[1], 1)
    gains = group.all_reduce_sum(gains)
    helps = (gains.mean(0) > _LEAST_GAIN) & (gains.min(0) > -_LARGEST_LOSS)
    chosen = tuple(label for label in labels if helps[label])
    if names := ", ".join(list(data.task.labels.values())[label] for label in chosen):
        group.info(f"Only the largest part is kept of {names}: that helps on training cases.")
    return replace(predictor, config=replace(config, whole_labels=chosen or None))
