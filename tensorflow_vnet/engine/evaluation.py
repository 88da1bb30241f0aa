"""Evaluating a network on the validation cases, each exactly once."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings, watchdog
from common.data import order
from common.logging import Log
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, grid
from tensorflow_vnet.dataloading.cases import Cases
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy.inference import Predictor
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.modeling import losses

# A case's index, its predicted and true masks, and its loss and soft Dice if it has them.
Scored = tuple[int, NDArray[np.uint8], NDArray[np.uint8], tuple[float, NDArray[Any]] | None]


def _on_grid(predictor: Predictor, group: ProcessGroup, val: Cases) -> Iterator[Scored]:
    config = predictor.config
    for batch in order.evaluation_batches(len(val), config.batch_size, group.rank, group.size):
        items = [one.item for one in batch]
        (logits, probabilities), masks = predictor(val.scans[items]), val.masks[items]
        soft = np.asarray(losses.soft_dice(logits, masks), np.float64)
        loss = np.asarray(losses.case_losses(config.loss, logits, masks))
        for row, item in enumerate(items):
            mask = grid.mask_from_grid(config, probabilities[row], val.shapes[item])
            yield item, mask, val.own_mask(item), (loss[row], soft[row])


def _by_windows(
    predictor: Predictor, group: ProcessGroup, found: Task, val: Split
) -> Iterator[Scored]:
    def scored(item: int) -> Scored:
        with watchdog.busy():
            scan, truth = cases.read_case(found, val.cases[item])
        return item, predictor.segment(scan, found.modalities), truth, None

    return map(scored, range(group.rank, len(val), group.size))


def evaluate(
    predictor: Predictor,
    group: ProcessGroup,
    found: Task,
    val: Split,
    log: Log,
    with_surfaces: bool = False,
) -> SegmentationMetrics:
    meter = SegmentationMetrics(len(val), list(found.labels.values()))
    count, tolerance = len(found.labels), predictor.config.surface_tolerance
    if isinstance(val, Cases):
        results = _on_grid(predictor, group, val)
    else:
        results = _by_windows(predictor, group, found, val)
    with log.progress("evaluating", len(val)):
        for item, mask, truth, soft in results:
            if soft:
                meter.add(item, *soft, scores.overlaps(mask, truth, count))
            else:
                meter.add_mask(item, scores.overlaps(mask, truth, count))
            if with_surfaces:
                spacing = val.profiles[item].spacing
                meter.surfaces[item] = surfaces.by_label(mask, truth, count, spacing, tolerance)
                meter.packed_masks[item] = zlib.compress(mask.tobytes(), 1)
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
