"""The settings that a warm start takes over from its parent, the run that made its weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from common import settings
from common.images.protocols import TuningConfig
from common.manifests import Manifest

AUGMENTATION = ("flip", "mixup", "cutmix", "trivial_augment", "random_erasing")
FROZEN = ("frozen_stages", "freeze_bn")


def offer_inherited(
    config: TuningConfig,
    resumed: Mapping[str, Any],
    parent: Manifest | None,
    app_names: Iterable[str],
    frozen_names: Sequence[str] = FROZEN,
) -> settings.Offers:
    """Return the parent's augmentation and frozen layers, and its settings in `app_names`.

    `parent` is the manifest of the starting weights. A run that resumes does not read those
    again, so it takes the same settings from `resumed`, the settings of its own checkpoint.

    `app_names` are further settings that the app inherits, and `frozen_names` those that freeze
    layers, which are not inherited if the user has chosen layers. The result has the values by
    their origin, for `settings.resolve`.
    """
    names = [*app_names, *AUGMENTATION]
    layer_choices = set(frozen_names) - {"freeze_bn"}
    user_chose_layers = bool(settings.get_given_names(config) & layer_choices)
    if resumed or not user_chose_layers:
        names += frozen_names
    has_parent_run = bool(settings.get_starting_weights(config)) and not config.pretrained
    return {
        "checkpoint": settings.pick(resumed, names) if has_parent_run else {},
        "parent": settings.pick(parent.settings if parent else {}, names),
    }
