"""Settings that a training takes from elsewhere: the size of its data, or its parent run."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from common import checkpoints, settings
from common.data import classification
from common.data.splits import ImageData
from common.errors import UsageError
from common.protocols import ProcessGroup, TuningConfig
from common.tuning.linear_probe import MAX_CLASSES

Config = TypeVar("Config", bound=TuningConfig)

AUGMENTATION = ("mixup", "cutmix", "trivial_augment", "random_erasing")
FROZEN = ("frozen_stages", "freeze_bn")
_HUB_NAMES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d")
# For fewer training images than that: the frozen stages, the batch size and AdamW's rate.
_BY_SIZE = {2_000: (3, 16, 3e-3), 10_000: (2, 32, 1e-3), np.inf: (1, 64, 1e-3)}
# Random crops enlarge objects, so smaller ones match the test's scale, and cost half as much.
_TRAIN_SHARE = 160 / 224
_SAMPLES, _FEWEST_EPOCHS, _MOST_EPOCHS = 2_500, 4, 10


def hub_name(architecture: str) -> str:
    """Return the weights that `--pretrained auto` stands for."""
    if architecture.lower() not in _HUB_NAMES:
        raise UsageError(
            f"--pretrained auto has weights for {', '.join(_HUB_NAMES)}, and none for "
            f"{architecture}. Name them with --pretrained, or give --checkpoint."
        )
    return f"timm/{architecture.lower()}.a1_in1k"


def for_size(images: int, side: int, budget: float, adapts: bool = False) -> dict[str, Any]:
    """Return the settings for a set of that size, with the rate under each app's name for it."""
    frozen, batch_size, rate = next(row for size, row in _BY_SIZE.items() if images < size)
    tuning = round(budget * min(max(_SAMPLES / images, _FEWEST_EPOCHS), _MOST_EPOCHS))
    epochs = 1 + tuning + (adapts and tuning > 0)
    chosen = {"epochs": epochs, "eval_interval": epochs, "frozen_stages": frozen}
    chosen["train_size"] = max(8, round(side * _TRAIN_SHARE))
    return chosen | {"batch_size": batch_size, "lr": rate, "learning_rate": rate}


def complete(
    config: Config, group: ProcessGroup, data: ImageData, side: int, inherited: Iterable[str]
) -> Config:
    """Fill in what flags and recipe leave open: by --budget, then from the parent's `inherited`.

    A run that resumes takes those settings from its own checkpoint, whatever today's rules are.
    """
    assert config.out
    own = checkpoints.newest_manifest(config.out).get("settings")
    start, names = classification.start_of(config), [*inherited, *AUGMENTATION, *FROZEN]
    if config.budget is not None:
        chosen = for_size(len(data.train), side, config.budget, getattr(config, "adapt", False))
        chosen = {name: value for name, value in chosen.items() if hasattr(config, name)}
        config = settings.inherit(config, chosen | (own or {}), chosen)
        group.info(_describe(config, len(data.train)))
    if start and own:
        config = settings.inherit(config, own, names)
    elif start:
        config = _inherit(config, group, checkpoints.newest_manifest(start), names)
    if config.fit_classifier and len(data.classes) > MAX_CLASSES:
        raise UsageError(
            f"--fit-classifier has a limit of {MAX_CLASSES} classes, and there are "
            f"{len(data.classes)}. Pass --fit-classifier false."
        )
    return config


def _inherit(
    config: Config, group: ProcessGroup, parent: Mapping[str, Any], names: list[str]
) -> Config:
    if config.given & {"freeze_backbone", "frozen_stages"}:  # the user says what is frozen
        names = [name for name in names if name not in ("freeze_backbone", *FROZEN)]
    before = settings.to_dict(config)
    config = settings.inherit(config, parent.get("settings", {}), names)
    taken = [
        f"{settings.flag(name)} {_as_typed(value)}"
        for name, value in settings.to_dict(config).items()
        if value != before[name]
    ]
    if taken:
        group.info(f"From the run that it starts from: {' '.join(taken)}")
    return config


def _as_typed(value: Any) -> str:
    return (
        ",".join(f"{part:g}" for part in value) if isinstance(value, list) else str(value).lower()
    )


def _describe(config: TuningConfig, images: int) -> str:
    steps = ["fit the classifier to features that are computed once"] * bool(config.fit_classifier)
    if epochs := len(gradient_epochs(config)):
        rate = vars(config)["lr" if hasattr(config, "lr") else "learning_rate"]
        steps.append(
            f"fine-tune for {epochs} epochs at {config.train_size} px with {config.frozen_stages} "
            f"stages frozen, in batches of {config.batch_size} at a learning rate of {rate:g}"
        )
    steps += ["adapt to the test size"] * (gradient_epochs(config).stop < config.epochs)
    return f"Plan for {images} images at --budget {config.budget:g}: {', then '.join(steps)}."


def gradient_epochs(config: TuningConfig) -> range:
    """Return the epochs that the optimiser runs. In the others, the classifier alone is fitted."""
    first = int(bool(config.fit_classifier))
    return range(first, max(first, config.epochs - getattr(config, "adapt", False)))


def average_decay(config: TuningConfig, update: int) -> float:
    """Return the decay of the weights' average, which starts low so that it forgets the start."""
    return min(config.ema_decay, (1 + update) / (10 + update))


def with_hub_name(config: Config, architecture: str) -> Config:
    if config.pretrained != "auto":
        return config
    return replace(config, pretrained=hub_name(architecture))


def problems(config: TuningConfig, flags: Mapping[str, Any], starts: object) -> dict[str, object]:
    """Return the rules between these settings in a training, for `settings.refuse`."""
    found: dict[str, object] = {
        "--budget chooses the number of epochs. Leave out either it or --epochs": (
            "budget" in flags and "epochs" in config.given
        ),
        "--budget 0 trains nothing without --fit-classifier": (
            config.budget == 0 and not config.fit_classifier
        ),
    }
    for name in ("fit_classifier", *FROZEN):
        needs = f"{settings.flag(name)} needs trained weights: give --pretrained or --checkpoint"
        found[needs] = getattr(config, name) and not starts
    return found
