"""Evaluating a network on the validation cases, each exactly once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings, watchdog
from common.data import order
from common.logging import Log
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.dataloading.whole_scans import Cases
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling import losses

# A case's index, its predicted and true masks, and its loss and soft Dice if it has them.
Scored = tuple[int, LabelMap, LabelMap, tuple[float, NDArray[Any]] | None]


def _on_grid(predictor: Predictor, group: ProcessGroup, val: Cases) -> Iterator[Scored]:
    config = predictor.config
    for batch in order.evaluation_batches(len(val), config.batch_size, group.rank, group.size):
        items = [one.item for one in batch]
        logits, chances = predictor(val.scans[items])
        masks = np.stack([val.targets.codes(item, val.masks[item]) for item in items])
        soft = np.asarray(losses.soft_dice(logits, masks, val.targets.table), np.float64)
        loss = np.asarray(losses.case_losses(config.loss, logits, masks, val.targets.table))
        for row, item in enumerate(items):
            truth = val.original_masks[item].unpack()
            mask = predictor.from_grid(chances[row], truth.codes.shape).mask
            yield item, mask, truth, (loss[row], soft[row])


def _by_windows(
    predictor: Predictor, group: ProcessGroup, found: Task, val: Split
) -> Iterator[Scored]:
    def scored(item: int) -> Scored:
        with watchdog.suspend_timeout():
            scan, truth = cases.read_case(found, val.cases[item])
        return item, predictor.segment(scan, found.modalities).mask, truth, None

    return map(scored, range(group.rank, len(val), group.size))


def evaluate(
    predictor: Predictor,
    group: ProcessGroup,
    found: Task,
    val: Split,
    log: Log,
    with_surfaces: bool = False,
) -> SegmentationMetrics:
    meter = SegmentationMetrics(len(val), found.labels.names)
    tolerance = predictor.config.surface_tolerance
    if isinstance(val, Cases):
        results = _on_grid(predictor, group, val)
    else:
        results = _by_windows(predictor, group, found, val)
    with log.progress("evaluating", len(val)):
        for item, mask, truth, soft in results:
            if soft:
                meter.add(item, *soft, scores.overlaps(mask, truth))
            else:
                meter.add_mask(item, scores.overlaps(mask, truth))
            if with_surfaces:
                spacing = val.profiles[item].spacing
                meter.surfaces[item] = surfaces.by_label(mask, truth, spacing, tolerance)
                meter.packed_masks[item] = mask.pack()
            log.advance(group.size)
            watchdog.heartbeat()
    meter.table, meter.surfaces = map(group.all_reduce_sum, (meter.table, meter.surfaces))
    return meter


def log_settings(log: Log, config: Config) -> None:
    """Log each setting, with the reference's names beside ours. Only main.py prints them."""
    values = settings.to_dict(config)
    renamed = {"out": "model_dir", "data": "data_dir", "report_file": "log_dir"}
    renamed["epochs"] = "train_epochs"
    values |= {theirs: values[ours] for ours, theirs in renamed.items()}
    for name, value in values.items():
        log.record("PARAMETER", {name: value}, line=None if config.exec_mode else "")
