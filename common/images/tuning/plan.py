"""--budget: planning a fine-tuning from the number of training images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from common import settings
from common.images.protocols import ClassifierConfig, TuningConfig

# For fewer training images than that: the frozen stages, the batch size and AdamW's rate.
_BY_SIZE = {2_000: (3, 16, 3e-3), 10_000: (2, 32, 1e-3), np.inf: (1, 64, 1e-3)}
# Random crops enlarge objects, so smaller ones match the test's scale, and cost half as much.
_TRAIN_SHARE = 160 / 224
_SAMPLES, _FEWEST_EPOCHS, _MOST_EPOCHS = 2_500, 4, 10


def choose_for_size(images: int, side: int, budget: float) -> dict[str, Any]:
    """Return the settings for a set of that size."""
    frozen, batch_size, rate = next(row for size, row in _BY_SIZE.items() if images < size)
    epochs = 1 + round(budget * min(max(_SAMPLES / images, _FEWEST_EPOCHS), _MOST_EPOCHS))
    chosen = {"epochs": epochs, "eval_interval": epochs, "frozen_stages": frozen}
    chosen["train_size"] = choose_train_side(side)
    return chosen | {"keep_probe": epochs > 1, "batch_size": batch_size, "lr": rate}


def choose_train_side(side: int) -> int:
    return max(8, round(side * _TRAIN_SHARE))


def offer_plan(config: TuningConfig, images: int, resumed: Mapping[str, Any]) -> settings.Offers:
    """Return the settings that --budget plans. A `resumed` run keeps the values that it had."""
    if config.budget is None:
        return {}
    planned = choose_for_size(images, config.image_size, config.budget)
    return {"checkpoint": settings.pick(resumed, planned), "plan": planned}


def describe_views(config: ClassifierConfig) -> str:
    crops = "with" if config.crop_scale[0] < 1 else "without"
    return f"{crops} crops and {'with' if config.flip else 'without'} flips"


def describe(config: TuningConfig, images: int) -> str:
    """Return the line that tells the plan of --budget."""
    steps = []
    if config.fit_classifier:
        steps.append("fit the classifier to features that are computed once")
    if epochs := len(config.gradient_epochs):
        steps.append(
            f"fine-tune for {epochs} epochs at {config.train_size} px with {config.frozen_stages} "
            f"of 4 stages frozen, in batches of {config.batch_size} at a learning rate of "
            f"{config.lr:g}, {describe_views(config)}"
        )
    return f"Plan for {images} images at --budget {config.budget:g}: {', then '.join(steps)}."
