"""Refusing settings of transfer learning that cannot work together."""

from collections.abc import Mapping
from typing import Any

from common import settings
from common.errors import UsageError
from common.images.protocols import TuningConfig
from common.images.tuning.inheritance import FROZEN
from common.images.tuning.linear_probe import MAX_CLASSES


def find_problems(
    config: TuningConfig, flags: Mapping[str, Any], *, has_weights: bool
) -> list[str]:
    """Return a message for each conflict in a training's settings, for `raise_problems`.

    `has_weights` says whether the training starts from trained weights.
    """
    problems = []
    if "budget" in flags and "epochs" in settings.get_given_names(config):
        problems.append("--budget chooses the number of epochs. Leave out either it or --epochs")
    if config.budget == 0 and not config.fit_classifier:
        problems.append("--budget 0 trains nothing without --fit-classifier")
    if flags.get("keep_probe") and not config.fit_classifier:
        problems.append("--keep-probe has no effect without --fit-classifier")
    for name in ("fit_classifier", *FROZEN):
        if getattr(config, name) and not has_weights:
            problems.append(
                f"{settings.flag(name)} needs trained weights: give --pretrained or --checkpoint"
            )
    return problems


def check_class_limit(config: TuningConfig, class_count: int) -> None:
    """Refuse --fit-classifier for more classes than the linear probe can take."""
    if config.fit_classifier and class_count > MAX_CLASSES:
        raise UsageError(
            f"--fit-classifier has a limit of {MAX_CLASSES} classes, and there are "
            f"{class_count}. Pass --fit-classifier false."
        )
