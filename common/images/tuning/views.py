"""Choosing how a fine-tuning views its images: whole or cropped, and mirrored or not."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from common import settings
from common.distributed.collectives import broadcast_from_main
from common.images.protocols import AnyClassifierConfig, ClassifierConfig
from common.images.splits import ImageData
from common.images.tuning import invariance, linear_probe
from common.images.tuning.linear_probe import FeatureExtractor
from common.protocols import ProcessGroup

_CENTRE_CROP_SETTINGS = ("crop_fraction", "resize")
_VIEW_SETTINGS = ("whole_picture", "flip", "crop_scale")


def asks_for_centre_crop(config: ClassifierConfig) -> bool:
    """Return whether a flag says how to cut a centre crop, so that the user must expect one."""
    return any(config.origins.get(name) == "flags" for name in _CENTRE_CROP_SETTINGS)


def offer_views(
    config: AnyClassifierConfig,
    group: ProcessGroup,
    data: ImageData,
    resumed: Mapping[str, Any],
    build_extractor: Callable[[AnyClassifierConfig], FeatureExtractor],
    if_uncropped: Mapping[str, Any],
) -> tuple[settings.Offers, ImageData]:
    """Return settings that test on whole images, and train with only harmless flips and crops.

    The settings are keyed by their origin, for `settings.resolve`. The starting weights judge what
    keeps the labels: `build_extractor` returns the function that computes their features under a
    config. The data is returned too, with those features, so that the linear probe need not compute
    them again.

    If crops do harm, the settings in `if_uncropped` are added. `resumed` has the stored settings of
    a run that resumes, which keeps its own values, and is empty for a new run.
    """
    if resumed:
        return {"checkpoint": settings.pick(resumed, _VIEW_SETTINGS)}, data
    planned: dict[str, Any] = {"whole_picture": not asks_for_centre_crop(config)}
    undecided = {"flip", "crop_scale"} - settings.get_given_names(config)
    is_probe_only = config.epochs == 1 and config.fit_classifier
    if not undecided or is_probe_only:
        return {"plan": planned}, data

    group.info("Trying whether mirrored and cropped images keep their classes")
    extractor = build_extractor(settings.resolve(config, plan=planned))
    compute_features = partial(linear_probe.gather_features, group, extractor)
    sample = linear_probe.draw_sample(data.train, config.seed)
    features = compute_features(sample)
    if "flip" in undecided:
        may_mirror = invariance.may_mirror(sample, features, compute_features)
        planned["flip"] = bool(broadcast_from_main(group, may_mirror))
    if "crop_scale" in undecided:
        may_crop = invariance.may_crop(sample, features, compute_features)
        if broadcast_from_main(group, may_crop):
            planned["crop_scale"] = invariance.CROP_SCALE
        else:
            planned["crop_scale"] = (1, 1)
            planned |= if_uncropped
    if sample is data.train:
        data = replace(data, train=replace(sample, features=features))
    return {"plan": planned}, data
