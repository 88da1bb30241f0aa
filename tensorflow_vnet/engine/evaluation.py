"""Evaluating a network on the validation cases, each exactly once.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers. The
*grid* is the network's input shape.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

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
from tensorflow_vnet.engine import lesions, scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling import losses

# The reference's names of the settings that have another name here.
_REFERENCE_NAMES = {
    "out": "model_dir",
    "data": "data_dir",
    "report_file": "log_dir",
    "epochs": "train_epochs",
}


class _CaseResult(NamedTuple):
    item: int  # the case's index in the validation split
    predicted: LabelMap
    truth: LabelMap
    # Only a network that sees the whole scan at once has these two.
    loss: float = np.nan
    soft_dice: NDArray[Any] | None = None


def is_due(config: Config, epoch: int) -> bool:
    """Whether a training evaluates after this epoch, which counts from 0."""
    return (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs


def _predict_on_grid(
    predictor: Predictor, group: ProcessGroup, val: Cases
) -> Iterator[_CaseResult]:
    """Yield the results of this rank's cases, each of which fits the network's grid whole."""
    config = predictor.config
    for batch in order.list_evaluation_batches(len(val), config.batch_size, group.rank, group.size):
        items = [sample.item for sample in batch]
        logits, probabilities = predictor(val.scans[items])
        # Each case numbers its combinations of labels in its own way. The losses need one
        # numbering, that of `targets.table`.
        masks = np.stack([val.targets.translate_codes(item, val.masks[item]) for item in items])
        soft_dice = np.asarray(
            losses.compute_soft_dice(logits, masks, val.targets.table), np.float64
        )
        loss = np.asarray(losses.compute_case_losses(config.loss, logits, masks, val.targets.table))
        for row, item in enumerate(items):
            truth = val.original_masks[item].unpack()
            predicted = predictor.from_grid(probabilities[row], truth.codes.shape).mask
            yield _CaseResult(item, predicted, truth, loss[row], soft_dice[row])


def _predict_by_windows(
    predictor: Predictor, group: ProcessGroup, task: Task, val: Split
) -> Iterator[_CaseResult]:
    """Return the results of this rank's cases, from sliding windows, with one scan in memory."""

    def predict(item: int) -> _CaseResult:
        with watchdog.suspend_timeout():
            scan, truth = cases.read_case(task, val.cases[item])
        return _CaseResult(item, predictor.segment(scan, task.modalities).mask, truth)

    return map(predict, range(group.rank, len(val), group.size))


def evaluate(
    predictor: Predictor,
    group: ProcessGroup,
    task: Task,
    val: Split,
    log: Log,
    *,
    with_surfaces: bool = False,
) -> SegmentationMetrics:
    """Return the scores of all cases, which the ranks share out. Every rank calls this.

    `with_surfaces` adds the slower surface scores and lesion counts, and keeps this rank's masks
    for the report.
    """
    in_pixels = not all(profile.has_spacing for profile in val.profiles)
    meter = SegmentationMetrics(len(val), task.labels.names, in_pixels=in_pixels)
    tolerance = predictor.config.surface_tolerance
    if isinstance(val, Cases):
        results = _predict_on_grid(predictor, group, val)
    else:
        results = _predict_by_windows(predictor, group, task, val)
    with log.progress("evaluating", len(val)):
        for item, predicted, truth, loss, soft_dice in results:
            overlaps = scores.count_overlaps(predicted, truth)
            if soft_dice is None:
                meter.add_mask(item, overlaps)
            else:
                meter.add(item, loss, soft_dice, overlaps)
            if with_surfaces:
                spacing = np.ones(3) if in_pixels else val.profiles[item].spacing
                meter.surfaces[item] = surfaces.score_labels(
                    predicted, truth, spacing, tolerance, in_pixels=in_pixels
                )
                meter.lesions[item] = lesions.count(predicted, truth)
                meter.packed_masks[item] = predicted.pack()
            log.advance(group.size)
            watchdog.heartbeat()
    # The rows of other ranks' cases are zero here, so the sums gather all cases.
    meter.table = group.all_reduce_sum(meter.table)
    meter.surfaces = group.all_reduce_sum(meter.surfaces)
    meter.lesions = group.all_reduce_sum(meter.lesions)
    return meter


def log_settings(log: Log, config: Config) -> None:
    """Log each setting, with the reference's names beside ours. Only main.py prints them."""
    values = settings.to_dict(config)
    values |= {reference: values[name] for name, reference in _REFERENCE_NAMES.items()}
    is_from_main_py = bool(config.exec_mode)
    for name, value in values.items():
        # An empty `line` keeps the record off the console.
        log.record("PARAMETER", {name: value}, line=None if is_from_main_py else "")
