"""Settings that a training takes from elsewhere: the size of its data, or its parent run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from common import settings
from common.errors import UsageError
from common.images.protocols import AnyClassifierConfig, ClassifierConfig, TuningConfig
from common.images.splits import ImageData
from common.images.tuning import invariance, linear_probe, probe_guard
from common.images.tuning.linear_probe import MAX_CLASSES, Features
from common.manifests import Manifest
from common.protocols import ProcessGroup

Config = TypeVar("Config", bound=TuningConfig)

AUGMENTATION = ("flip", "mixup", "cutmix", "trivial_augment", "random_erasing")
FROZEN = ("frozen_stages", "freeze_bn")
# For fewer training images than that: the frozen stages, the batch size and AdamW's rate.
_BY_SIZE = {2_000: (3, 16, 3e-3), 10_000: (2, 32, 1e-3), np.inf: (1, 64, 1e-3)}
# Random crops enlarge objects, so smaller ones match the test's scale, and cost half as much.
_TRAIN_SHARE = 160 / 224
_CENTRE_CROP = ("crop_fraction", "resize")
_SAMPLES, _FEWEST_EPOCHS, _MOST_EPOCHS = 2_500, 4, 10


def for_size(images: int, side: int, budget: float) -> dict[str, Any]:
    """Return the settings for a set of that size."""
    frozen, batch_size, rate = next(row for size, row in _BY_SIZE.items() if images < size)
    epochs = 1 + round(budget * min(max(_SAMPLES / images, _FEWEST_EPOCHS), _MOST_EPOCHS))
    chosen = {"epochs": epochs, "eval_interval": epochs, "frozen_stages": frozen}
    chosen["train_size"] = smaller_side(side)
    return chosen | {"keep_probe": epochs > 1, "batch_size": batch_size, "lr": rate}


def smaller_side(side: int) -> int:
    return max(8, round(side * _TRAIN_SHARE))


def asks_for_centre_crop(config: ClassifierConfig) -> bool:
    return any(config.origins.get(name) == "flags" for name in _CENTRE_CROP)


def with_whole_picture(config: AnyClassifierConfig) -> AnyClassifierConfig:
    return settings.resolve(config, plan={"whole_picture": not asks_for_centre_crop(config)})


def with_views(
    config: AnyClassifierConfig,
    group: ProcessGroup,
    data: ImageData,
    own: Mapping[str, Any],
    extractor: Callable[[AnyClassifierConfig], Features],
    side: tuple[str, int] | None = None,
) -> tuple[AnyClassifierConfig, ImageData]:
    """Offer the whole picture, and those flips and crops that keep the labels.

    `side` has the setting for the size of the crops, and its value where there are none.
    """
    if own:
        names = ("whole_picture", "flip", "crop_scale")
        return settings.resolve(config, checkpoint=settings.pick(own, names)), data
    config = with_whole_picture(config)
    is_open = {"flip", "crop_scale"} - settings.given(config)
    if not is_open or (config.epochs == 1 and config.fit_classifier):
        return config, data
    group.info("Trying whether mirrored and cropped pictures keep their classes")
    features_of = partial(linear_probe.gathered, group, extractor(config))
    sample = linear_probe.sample_of(data.train, config.seed)
    features, chosen = features_of(sample), dict[str, Any]()
    if "flip" in is_open:
        chosen["flip"] = agreed(group, invariance.may_mirror(sample, features, features_of))
    if "crop_scale" in is_open:
        crops = agreed(group, invariance.may_crop(sample, features, features_of))
        chosen["crop_scale"] = invariance.CROP_SCALE if crops else (1, 1)
        chosen |= dict([side]) if side and not crops else {}
    if sample is data.train:
        data = replace(data, train=sample.changed(features=features))
    return settings.resolve(config, plan=chosen), data


def agreed(group: ProcessGroup, answer: bool) -> bool:
    """Another machine might round differently."""
    group.barrier()
    return bool(group.all_reduce_sum(np.array([answer and group.is_main], float))[0])


def with_inherited(
    config: Config,
    data: ImageData,
    own: Mapping[str, Any],
    parent: Manifest | None,
    inherited: Iterable[str],
    frozen: Sequence[str] = FROZEN,
) -> Config:
    """Offer a warm start's augmentation and `frozen` layers.

    `parent` is the manifest of the starting weights, and `inherited` names more of its settings.
    A run that resumes takes all these from its `own` settings.
    """
    names = [*inherited, *AUGMENTATION]
    says_what_is_frozen = settings.given(config) & (set(frozen) - {"freeze_bn"})
    if own or not says_what_is_frozen:
        names += frozen
    if config.fit_classifier and len(data.classes) > MAX_CLASSES:
        raise UsageError(
            f"--fit-classifier has a limit of {MAX_CLASSES} classes, and there are "
            f"{len(data.classes)}. Pass --fit-classifier false."
        )
    has_parent = settings.starts(config) and not config.pretrained
    return settings.resolve(
        config,
        checkpoint=settings.pick(own, names if has_parent else ()),
        parent=settings.pick(parent.settings if parent else {}, names),
    )


def complete(
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    own: Mapping[str, Any],
    parent: Manifest | None,
    extractor: Callable[[Config], Features],
    inherited: Iterable[str],
    frozen: Sequence[str] = FROZEN,
    is_transfer: bool = False,
) -> tuple[Config, ImageData]:
    """Offer what a warm start inherits, and the plan of --budget unless the run has its `own`."""
    config, side = with_inherited(config, data, own, parent, inherited, frozen), None
    if config.budget is not None:
        planned = for_size(len(data.train), config.image_size, config.budget)
        config = settings.resolve(config, checkpoint=settings.pick(own, planned), plan=planned)
        side = ("train_size", config.image_size)
    if (config.budget is not None or is_transfer) and settings.starts(config):
        config, data = with_views(config, group, data, own, extractor, side)
    return config, probe_guard.with_check(config, data)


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


def average_decay(config: TuningConfig, update: int) -> float:
    """Return the decay of the weights' average, which starts low so that it forgets the start."""
    return min(config.ema_decay, (1 + update) / (10 + update))


def problems(config: TuningConfig, flags: Mapping[str, Any], starts: object) -> dict[str, object]:
    """Return the rules between these settings in a training, for `settings.refuse`."""
    found: dict[str, object] = {
        "--budget chooses the number of epochs. Leave out either it or --epochs": (
            "budget" in flags and "epochs" in settings.given(config)
        ),
        "--budget 0 trains nothing without --fit-classifier": (
            config.budget == 0 and not config.fit_classifier
        ),
    }
    found["--keep-probe has no effect without --fit-classifier"] = (
        flags.get("keep_probe") and not config.fit_classifier
    )
    for name in ("fit_classifier", *FROZEN):
        needs = f"{settings.flag(name)} needs trained weights: give --pretrained or --checkpoint"
        found[needs] = getattr(config, name) and not starts
    return found
