"""Evaluating a network on the validation cases, each exactly once."""

import numpy as np

from common import settings, watchdog
from common.data import order
from common.logging import Log
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import grid
from tensorflow_vnet.dataloading.cases import Cases
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy.inference import Predictor
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import scores
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.modeling import losses


def evaluate(
    predictor: Predictor, group: ProcessGroup, found: Task, val: Cases, log: Log
) -> SegmentationMetrics:
    config, meter = predictor.config, SegmentationMetrics(len(val), list(found.labels.values()))
    with log.progress("evaluating", len(val)):
        for batch in order.evaluation_batches(len(val), config.batch_size, group.rank, group.size):
            items = [one.item for one in batch]
            (logits, probabilities), masks = predictor(val.scans[items]), val.masks[items]
            soft = np.asarray(losses.soft_dice(logits, masks), np.float64)
            loss = np.asarray(losses.case_losses(config.loss, logits, masks))
            for row, item in enumerate(items):
                mask = grid.mask_from_grid(config, probabilities[row], val.shapes[item])
                overlap = scores.overlaps(mask, val.own_mask(item), len(found.labels))
                meter.add(item, loss[row], soft[row], overlap)
            log.advance(len(items) * group.size)
            watchdog.heartbeat()
    meter.table = group.all_reduce_sum(meter.table)
    return meter


def log_settings(log: Log, config: Config) -> None:
    """Log each setting, with the reference's names beside ours. Only main.py prints them."""
    values = settings.to_dict(config)
    renamed = {"out": "model_dir", "data": "data_dir", "report_file": "log_dir"}
    renamed["epochs"] = "train_epochs"
    values |= {theirs: values[ours] for ours, theirs in renamed.items()}
    for name, value in values.items():
        log.record("PARAMETER", {name: value}, line=None if config.exec_mode else "")
