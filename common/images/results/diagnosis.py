"""Warnings about a classifier's final score, each with its likely cause."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, settings
from common.data import datasets
from common.images.protocols import ClassifierConfig
from common.images.results import class_report
from common.images.results.scoring import ClassificationMetrics, is_clearly_below, wilson_interval
from common.images.splits import ImageData
from common.run import run_folder
from common.run.training_run import TrainingRun

_WIDEST_INTERVAL = 0.1
_CLASSES_FOUND = 1.5  # the sum of the recalls, which is 1 by chance


def finish(
    run: TrainingRun,
    config: ClassifierConfig,
    data: ImageData,
    meter: ClassificationMetrics | None,
    sections: Mapping[str, str],
    **details: Any,
) -> None:
    """Finish a classifier's training, with the warnings and the report on `meter`'s scores."""
    if meter is None:
        return run.finish({}, sections, **details)
    top1, history, examples = meter.scores()["top1"], run.progress.history, len(data.val)
    counts, right = (np.bincount(meter.labels, w) for w in (None, meter.predicted == meter.labels))
    # A balanced training gives up top-1 on the largest class to find the others.
    if not (config.class_balanced and (right / counts.clip(min=1)).sum() > _CLASSES_FOUND):
        run.warnings += check_above_chance(top1, data.val.labels, history)
    for start in settings.get_starting_weights(config).values():
        if isinstance(start, Path):
            run.warnings += check_against_parent(top1, examples, run.val_sha256(), start)
    if config.dataset != datasets.SAMPLE:
        run.warnings += check_example_count(top1, examples)
    by_class = class_report.build_sections(meter, data.val, data.classes)
    run.finish(meter.scores(), {**sections, **by_class}, **details)


def check_above_chance(
    top1: float, labels: NDArray[np.int64], history: Sequence[Mapping[str, float]]
) -> list[str]:
    """Hold the score against always answering the largest class of the validation `labels`."""
    counts = np.unique(labels, return_counts=True)[1]
    base, classes = counts.max() / len(labels), len(counts)
    noise = 3 * math.sqrt(base * (1 - base) / len(labels))
    # A network that is fitted to random labels errs by whole classes, so it strays past the noise.
    margin = max(noise, min(base, 0.15 * (1 - base)))
    if classes == 1 or top1 > base + min(margin, (1 - base) / 2):
        return []
    if base > 1.5 / classes:
        finding = f"is little or no better than always answering the largest class ({base:.3f})"
    else:
        finding = f"is near chance ({1 / classes:.3f})"
    loss = history[-1].get("train.loss", math.inf) if history else math.inf
    guessing = -float(counts @ np.log(counts / len(labels))) / len(labels)
    if loss < 0.7 * guessing:
        cause = (
            "The network fits its training images, so the labels are probably wrong, or the "
            "validation images are of another kind."
        )
    else:
        cause = (
            "The network does not fit its training images either. Check the labels, then train "
            "for longer or with another learning rate."
        )
    return [f"top-1 {top1:.3f} {finding}. {cause}"]


def check_example_count(top1: float, examples: int) -> list[str]:
    low, high = wilson_interval(top1, examples)
    if high - low <= _WIDEST_INTERVAL:
        return []
    return [
        f"{examples} validation images say little: the true top-1 may be anywhere from {low:.2f} "
        f"to {high:.2f} (95% interval). Validate on more images."
    ]


def check_against_parent(top1: float, examples: int, val_sha256: str, start: Path) -> list[str]:
    """Hold a warm start against the run that wrote `start`, if both scored the same files."""
    manifest = checkpoints.find_manifest(start)
    digest = manifest.weights_sha256 if manifest else None
    folders = [folder for folder in (start, *start.parents[:3]) if folder.is_dir()]
    for parent in filter(None, map(run_folder.read_summary, folders)):
        is_parent = digest and parent.weights_sha256 == digest
        if is_parent and parent.val_sha256 == val_sha256:
            before = parent.metrics.get("top1", 0)
            if is_clearly_below(top1, examples, before):
                return [
                    f"top-1 {top1:.3f} is clearly below the {before:.3f} of the run that this one "
                    "started from. The learning rate is probably too high, or the preprocessing "
                    "differs: the compare command lists the two runs' differences."
                ]
    return []
