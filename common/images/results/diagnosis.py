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

_WIDEST_INTERVAL = 0.1  # of a top-1 that still says enough
_MIN_RECALL_SUM = 1.5  # for a network to know several classes; by chance the sum is 1
_NOISE_DEVIATIONS = 3
_STRAY_SHARE = 0.15  # of the way from the baseline to a top-1 of 1, which luck may cover
_UNEQUAL_FACTOR = 1.5  # the largest class's share over an equal one, from which classes are unequal
_FITTED_LOSS_SHARE = 0.7  # of the loss of guessing, below which a network fits its images


def finish(
    run: TrainingRun,
    config: ClassifierConfig,
    data: ImageData,
    meter: ClassificationMetrics | None,
    sections: Mapping[str, str],
    **details: Any,
) -> None:
    """Finish a classifier's training, with the warnings and the report on `meter`'s scores.

    `meter` has the results on the validation images, or is None if nothing was scored. `sections`
    has further HTML for the report, by title, and `details` go into the run's summary.
    """
    if meter is None:
        return run.finish(metrics={}, sections=sections, **details)
    add_warnings(run, config, data, meter)
    by_class = class_report.build_sections(meter, data.val, data.classes)
    run.finish(meter.scores(), {**sections, **by_class}, **details)


def add_warnings(
    run: TrainingRun, config: ClassifierConfig, data: ImageData, meter: ClassificationMetrics
) -> None:
    """Give the run the warnings about `meter`'s scores, for its summary."""
    top1 = meter.scores()["top1"]
    history = run.progress.history
    examples = len(data.val)
    hits = np.bincount(meter.labels, weights=meter.predicted == meter.labels)
    recalls = hits / np.bincount(meter.labels).clip(min=1)
    # A balanced training gives up top-1 on the largest class to find the others.
    if not (config.class_balanced and recalls.sum() > _MIN_RECALL_SUM):
        run.warnings += check_above_chance(top1, data.val.labels, history)
    for start in settings.get_starting_weights(config).values():
        if isinstance(start, Path):
            run.warnings += check_against_parent(top1, examples, run.val_sha256(), start)
    # The demo's generated sample is small on purpose.
    if config.dataset != datasets.SAMPLE:
        run.warnings += check_example_count(top1, examples)


def check_above_chance(
    top1: float, labels: NDArray[np.int64], history: Sequence[Mapping[str, float]]
) -> list[str]:
    """Return a warning if top-1 is hardly better than always answering the largest class.

    The last training loss tells the likely cause: bad labels, or a network that has not learnt.
    """
    _, counts = np.unique(labels, return_counts=True)
    baseline = counts.max() / len(labels)
    classes = len(counts)
    noise = _NOISE_DEVIATIONS * math.sqrt(baseline * (1 - baseline) / len(labels))
    # A network that is fitted to random labels errs by whole classes, so it strays past the noise.
    margin = max(noise, min(baseline, _STRAY_SHARE * (1 - baseline)))
    # The margin is at most half of the way to 1, so that a perfect score always passes.
    if classes == 1 or top1 > baseline + min(margin, (1 - baseline) / 2):
        return []
    if baseline > _UNEQUAL_FACTOR / classes:
        finding = f"is little or no better than always answering the largest class ({baseline:.3f})"
    else:
        finding = f"is near chance ({1 / classes:.3f})"
    loss = history[-1].get("train.loss", math.inf) if history else math.inf
    # Answering with the classes' frequencies has their entropy as its loss.
    guessing_loss = -float(counts @ np.log(counts / len(labels))) / len(labels)
    if loss < _FITTED_LOSS_SHARE * guessing_loss:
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
    """Return a warning if there are too few validation images for the score to say much."""
    low, high = wilson_interval(top1, examples)
    if high - low <= _WIDEST_INTERVAL:
        return []
    return [
        f"{examples} validation images say little: the true top-1 may be anywhere from {low:.2f} "
        f"to {high:.2f} (95% interval). Validate on more images."
    ]


def check_against_parent(top1: float, examples: int, val_sha256: str, start: Path) -> list[str]:
    """Return a warning if the run that wrote `start` scored clearly better on the same files.

    `start` is the path of the weights that this run started from, and `val_sha256` is the digest of
    this run's validation files.
    """
    manifest = checkpoints.find_manifest(start)
    digest = manifest.weights_sha256 if manifest else None
    # The weights lie at most three levels below their run's folder, which has the summary.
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
