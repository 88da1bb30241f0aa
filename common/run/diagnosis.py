"""Warnings about a classifier's final score, each with its likely cause."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import checkpoints
from common.metrics import wilson_interval
from common.run import run_folder

_WIDEST_INTERVAL = 0.1
_SMALLEST_LOSS_TO_PARENT = 0.01


def is_about_score(warning: str) -> bool:
    """Tell this module's warnings from those about the device or the data."""
    return "top-1 " in warning


def near_chance(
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


def too_few_examples(top1: float, examples: int) -> list[str]:
    low, high = wilson_interval(top1, examples)
    if high - low <= _WIDEST_INTERVAL:
        return []
    return [
        f"{examples} validation images say little: the true top-1 may be anywhere from {low:.2f} "
        f"to {high:.2f} (95% interval). Validate on more images."
    ]


def below_probe(top1: float, examples: int, history: Sequence[Mapping[str, float]]) -> list[str]:
    """Hold fine-tuning against the linear probe that was its first epoch."""
    before = history[0].get("val.top1", 0)
    if not is_clearly_below(top1, examples, before):
        return []
    return [
        f"top-1 {top1:.3f} is clearly below the {before:.3f} of the first epoch's linear probe, so "
        "fine-tuning did harm. Start a run with --budget 0, or with a lower learning rate."
    ]


def is_clearly_below(top1: float, examples: int, before: float) -> bool:
    return before > max(wilson_interval(top1, examples)[1], top1 + _SMALLEST_LOSS_TO_PARENT)


def below_parent(summary: Mapping[str, Any], start: Path) -> list[str]:
    """Hold a warm start against the run that wrote `start`, if both scored the same files."""
    digest = checkpoints.newest_manifest(start).get("weights_sha256")
    folders = [folder for folder in (start, *start.parents[:3]) if folder.is_dir()]
    top1 = summary["metrics"]["top1"]
    for parent in map(run_folder.read_summary, folders):
        is_parent = digest and parent.get("weights_sha256") == digest
        if is_parent and parent.get("val_sha256") == summary["val_sha256"]:
            before = parent["metrics"].get("top1", 0)
            if is_clearly_below(top1, summary["examples"], before):
                return [
                    f"top-1 {top1:.3f} is clearly below the {before:.3f} of the run that this one "
                    "started from. The learning rate is probably too high, or the preprocessing "
                    "differs: the compare command lists the two runs' differences."
                ]
    return []
