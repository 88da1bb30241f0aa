"""--check-augmentation: a training on the user's data gives up what would destroy its labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common import settings, watchdog
from common.images.protocols import AnyClassifierConfig, ClassifierConfig
from common.images.splits import Split
from common.images.transform import random_box
from common.images.tuning import invariance, label_loss, plan
from common.images.tuning.label_loss import Candidate
from common.protocols import ProcessGroup

MIRROR = Candidate("flip", {"flip": False}, lambda image, _: ImageOps.mirror(image), is_flip=True)
_OPEN_ORIGINS = ("default", "fallback", "parent")


def crops(config: ClassifierConfig) -> Candidate:
    """Return the random crops. The smallest are not tried: they cost any probe its answers."""
    smallest = max(config.crop_scale[0], invariance.CROP_SCALE[0])
    scale = (smallest, max(smallest, config.crop_scale[1]))

    def crop(image: Image.Image, random: np.random.Generator) -> Image.Image:
        return image.crop(random_box(random, *image.size, scale, is_whole=config.whole_picture))

    # The test's centre crop would cut off the same things.
    return Candidate("crop_scale", {"crop_scale": [1.0, 1.0], "whole_picture": True}, crop)


def with_labels_kept(
    config: AnyClassifierConfig,
    group: ProcessGroup,
    train: Split,
    stored: Mapping[str, Any],
    candidates: Iterable[Candidate],
) -> AnyClassifierConfig:
    """Turn off those `candidates` that destroy the labels. It never turns one on.

    A run that resumes is not checked again: its `stored` settings say what it gave up.
    """
    undecided = [candidate for candidate in candidates if _is_undecided(config, candidate)]
    if stored:
        for candidate in undecided:
            if stored.get(candidate.setting) == candidate.off[candidate.setting]:
                values = settings.pick(stored, candidate.off)
                config = _turn_off(config, candidate.setting, values, "checkpoint")
        return config
    if not (undecided and _is_wanted(config)):
        return config
    tried = [
        replace(one, is_approved=config.origins.get(one.setting) == "plan") for one in undecided
    ]
    for candidate in _find_unsafe_on_main_rank(group, train, tried):
        values = dict(candidate.off)
        if plan.asks_for_centre_crop(config):
            values.pop("whole_picture", None)
        config = _turn_off(config, candidate.setting, values, "plan")
    return config


def _is_undecided(config: ClassifierConfig, candidate: Candidate) -> bool:
    """Return whether it is on, and the check may turn it off."""
    name = candidate.setting
    if settings.to_json_value(getattr(config, name)) == candidate.off[name]:
        return False
    origin = config.origins.get(name, "default")
    if origin == "plan":
        # Pretrained features judge crops well, but were trained to ignore flips and colours.
        return name != "crop_scale"
    return origin in _OPEN_ORIGINS or (origin == "recipe" and bool(config.check_augmentation))


def _is_wanted(config: ClassifierConfig) -> bool:
    """Return whether to check. A reproduction keeps its settings, and a probe does not augment."""
    if config.fit_classifier and config.epochs == 1:
        return False
    if config.origins.get("check_augmentation") == "flags":
        return config.check_augmentation is not False
    is_vendors_script = config.command[:1] == ("python",)
    is_reproduction = config.expected or config.dataset or is_vendors_script
    return not is_reproduction and config.check_augmentation is not False


@watchdog.busy()
def _find_unsafe_on_main_rank(
    group: ProcessGroup, train: Split, candidates: Sequence[Candidate]
) -> list[Candidate]:
    """Return rank 0's findings on every rank, since machines may round differently."""
    group.info("Checking that the augmentation keeps the classes")
    reasons = label_loss.find_unsafe(train, candidates) if group.is_main else {}
    for name, reason in reasons.items():
        group.info(f"Training without {settings.flag(name)}: {reason}. Give that flag to use it.")
    return [one for one in candidates if plan.agreed(group, one.setting in reasons)]


def _turn_off(
    config: AnyClassifierConfig, name: str, values: Mapping[str, Any], origin: str
) -> AnyClassifierConfig:
    """Set `name` whatever the recipe says, and offer the other `values`."""
    config = settings.resolve(config, **{origin: values})
    return settings.overrule(config, **{origin: {name: values[name]}})
