"""--check-augmentation: a training on the user's data gives up what would destroy its labels.

A *candidate* is an augmentation under test. Its `setting` is the setting that controls it, and
`off` has the values that turn it off. A setting's *origin* says where its value came from, such as
the flags, the recipe, or the "plan" that the app makes from the data.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from common import settings, watchdog
from common.distributed import collectives
from common.images.protocols import ClassifierConfig
from common.images.splits import Split
from common.images.transform import draw_crop_box
from common.images.tuning import invariance, label_loss, views
from common.images.tuning.label_loss import Candidate
from common.protocols import ProcessGroup

MIRROR = Candidate("flip", {"flip": False}, lambda image, _: ImageOps.mirror(image), is_flip=True)
_OPEN_ORIGINS = ("default", "fallback", "parent")


def build_crop_candidate(config: ClassifierConfig) -> Candidate:
    """Return random cropping as a candidate for the check.

    The smallest crops are not tried, since the check's classifier would fail on those for any data.
    """
    # `crop_scale` is the least and the greatest share of an image's area that a crop covers.
    smallest = max(config.crop_scale[0], invariance.CROP_SCALE[0])
    scale = (smallest, max(smallest, config.crop_scale[1]))

    def crop(image: Image.Image, random: np.random.Generator) -> Image.Image:
        return image.crop(draw_crop_box(random, *image.size, scale, is_whole=config.whole_picture))

    # The test's centre crop would cut off the same things.
    return Candidate("crop_scale", {"crop_scale": [1.0, 1.0], "whole_picture": True}, crop)


class Harmful(NamedTuple):
    """The settings that turn the harmful augmentations off."""

    offers: settings.Offers  # for `settings.resolve`
    overrides: settings.Offers  # for `settings.overrule`, since they hold whatever the recipe says


def find_harmful(
    config: ClassifierConfig,
    group: ProcessGroup,
    train: Split,
    resumed: Mapping[str, Any],
    candidates: Iterable[Candidate],
) -> Harmful:
    """Return the settings that turn off those `candidates` that destroy the labels.

    A run that resumes is not checked again: its `resumed` settings say what it gave up.
    """
    undecided = [candidate for candidate in candidates if _is_undecided(config, candidate)]
    if resumed:
        return _recall_harmful(resumed, undecided)
    if not (undecided and _is_wanted(config)):
        return Harmful(offers={}, overrides={})
    # An augmentation that the plan chose has passed a test already, so only a proven loss ends it.
    to_try = [
        replace(candidate, is_approved=config.origins.get(candidate.setting) == "plan")
        for candidate in undecided
    ]
    offers: dict[str, Any] = {}
    overrides = {}
    for candidate in _find_unsafe_on_main_rank(group, train, to_try):
        offers |= candidate.off
        overrides[candidate.setting] = candidate.off[candidate.setting]
    if views.asks_for_centre_crop(config):
        offers.pop("whole_picture", None)
    # Both are keyed by the origin that the values will have.
    return Harmful({"plan": offers}, {"plan": overrides})


def _recall_harmful(resumed: Mapping[str, Any], candidates: Iterable[Candidate]) -> Harmful:
    """Return the settings of those candidates that the `resumed` run trained without."""
    offers: dict[str, Any] = {}
    overrides = {}
    for candidate in candidates:
        name = candidate.setting
        if resumed.get(name) == candidate.off[name]:
            offers |= settings.pick(resumed, candidate.off)
            overrides[name] = resumed[name]
    return Harmful({"checkpoint": offers}, {"checkpoint": overrides})


def _is_undecided(config: ClassifierConfig, candidate: Candidate) -> bool:
    """Return whether the candidate augmentation is on, and the check may turn it off."""
    name = candidate.setting
    if settings.to_json_value(getattr(config, name)) == candidate.off[name]:
        return False
    origin = config.origins.get(name, "default")
    if origin == "plan":
        # Pretrained features judge crops well, but were trained to ignore flips and colours.
        return name != "crop_scale"
    # What a flag has set stays. A recipe's value is open only with --check-augmentation.
    return origin in _OPEN_ORIGINS or (origin == "recipe" and bool(config.check_augmentation))


def _is_wanted(config: ClassifierConfig) -> bool:
    """Return whether the check should run.

    It does not for a run that only fits the classifier, since that does not augment. Nor does it
    for the reproduction of a known result, unless a flag asks for it.
    """
    if config.fit_classifier and config.epochs == 1:
        return False
    if config.origins.get("check_augmentation") == "flags":
        return config.check_augmentation is not False
    # A command line that begins with "python" is a vendor's script, and not run.sh.
    is_vendors_script = config.command[:1] == ("python",)
    # `expected` is the result that the recipe states.
    is_reproduction = config.expected or config.dataset or is_vendors_script
    return not is_reproduction and config.check_augmentation is not False


@watchdog.suspend_timeout()
def _find_unsafe_on_main_rank(
    group: ProcessGroup, train: Split, candidates: Sequence[Candidate]
) -> list[Candidate]:
    """Return the candidates that destroy the labels, and tell the user about each.

    Rank 0 decides for all ranks, since machines may round differently.
    """
    group.info("Checking that the augmentation keeps the classes")
    reasons = label_loss.find_unsafe(train, candidates) if group.is_main else {}
    for name, reason in reasons.items():
        group.info(f"Training without {settings.flag(name)}: {reason}. Give that flag to use it.")
    return [
        candidate
        for candidate in candidates
        if collectives.broadcast_from_main(group, candidate.setting in reasons)
    ]
