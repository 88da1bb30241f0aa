"""--budget: planning a fine-tuning from the number of training images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from common import settings
from common.images.protocols import ClassifierConfig, TuningConfig


class _Tier(NamedTuple):
    """The plan for sets below a size. With more images, more of the network can be trained."""

    image_limit: float
    frozen_stages: int
    batch_size: int
    lr: float  # for AdamW


_TIERS = (
    _Tier(image_limit=2_000, frozen_stages=3, batch_size=16, lr=3e-3),
    _Tier(image_limit=10_000, frozen_stages=2, batch_size=32, lr=1e-3),
    _Tier(image_limit=np.inf, frozen_stages=1, batch_size=64, lr=1e-3),
)
# Random crops enlarge objects, so smaller ones match the test's scale, and cost half as much.
_TRAIN_SHARE = 160 / 224
_MIN_TRAIN_SIDE = 8
# At --budget 1, fine-tuning takes about this many samples, within these numbers of epochs.
_TARGET_SAMPLES = 2_500
_MIN_EPOCHS = 4
_MAX_EPOCHS = 10


def choose_for_size(images: int, side: int, budget: float) -> dict[str, Any]:
    """Return the settings for that many training images, which are tested at `side` pixels.

    `budget` is a factor on the usual number of epochs.
    """
    tier = next(tier for tier in _TIERS if images < tier.image_limit)
    usual_epochs = min(max(_TARGET_SAMPLES / images, _MIN_EPOCHS), _MAX_EPOCHS)
    finetune_epochs = round(budget * usual_epochs)
    epochs = 1 + finetune_epochs  # the first is the linear probe
    return {
        "epochs": epochs,
        "eval_interval": epochs,
        "frozen_stages": tier.frozen_stages,
        "train_size": choose_train_side(side),
        "keep_probe": finetune_epochs > 0,
        "batch_size": tier.batch_size,
        "lr": tier.lr,
    }


def choose_train_side(test_side: int) -> int:
    """Return the side of the training crops for a network that is tested at `test_side` pixels."""
    return max(_MIN_TRAIN_SIDE, round(test_side * _TRAIN_SHARE))


def offer_plan(config: TuningConfig, images: int, resumed: Mapping[str, Any]) -> settings.Offers:
    """Return the settings that --budget plans for that many training images.

    They are keyed by their origin, for `settings.resolve`. `resumed` has the stored settings of a
    run that resumes, which win over the plan, and is empty for a new run.
    """
    if config.budget is None:
        return {}
    planned = choose_for_size(images, config.image_size, config.budget)
    return {"checkpoint": settings.pick(resumed, planned), "plan": planned}


def describe_views(config: ClassifierConfig) -> str:
    """Return words such as "with crops and without flips", on a training's augmentation."""
    # `crop_scale[0]` is the least share of an image's area that a crop covers.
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
