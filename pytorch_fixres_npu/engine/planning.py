"""The plan of --budget: a probe is tried on the training pictures, and its score decides."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Transpose
from torch import nn

from common import settings
from common.distributed import collectives
from common.images.splits import ImageData, Split
from common.images.tuning import invariance, linear_probe, plan
from common.images.tuning.views import asks_for_centre_crop
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import cross_validation, probe, scores
from pytorch_fixres_npu.modeling import fine_tuning, networks

# What a run that resumes takes from its own checkpoint.
PLANNED = (
    *("epochs", "eval_interval", "frozen_stages", "batch_size", "lr", "layer_decay", "keep_probe"),
    *("train_size", "crop_scale", "flip", "flip_vertical", "jitter", "class_balanced"),
)
# A probe's error below which fine-tuning does not pay, and above which the pictures are far from
# what the backbone knows.
_LITTLE_LEFT, _FAR = 0.04, 0.2
_SAMPLES_IF_NEAR, _SAMPLES_IF_FAR, _FEWEST_EPOCHS, _MOST_EPOCHS = 2500, 3500, 2, 12
_ON_A_CARD = 4  # times the effort
_JITTER = 0.3


def _rates(network: nn.Module) -> dict[str, float]:
    """Batch normalisation makes large steps safe, and attention makes them unsafe."""
    if any("attn" in name for name, _ in network.named_modules()):
        return {"lr": 5e-5, "layer_decay": 0.9}
    return {"lr": 2e-3} if fine_tuning.last_bn(network) else {"lr": 3e-4, "layer_decay": 0.92}


def _effort(config: Config, is_card: bool, pictures: int, error: float) -> dict[str, Any]:
    budget = (config.budget or 0) * (_ON_A_CARD if is_card else 1)
    samples = _SAMPLES_IF_FAR if error > _FAR else _SAMPLES_IF_NEAR
    tuning = round(budget * min(max(samples / pictures, _FEWEST_EPOCHS), _MOST_EPOCHS))
    tuning *= error * budget > _LITTLE_LEFT or not config.fit_classifier
    epochs = max(1, bool(config.fit_classifier) + tuning + (config.adapt and tuning > 0))
    frozen = (1 if error > _FAR else 2) - is_card
    return {
        "epochs": epochs,
        "eval_interval": epochs,
        "keep_probe": tuning > 0,
        "frozen_stages": frozen if settings.get_starting_weights(config) else 0,
        "batch_size": 16 if pictures < 2000 else 32 if pictures < 10_000 else 64,
    }


def _views(
    config: Config,
    group: ProcessGroup,
    sample: Split,
    features_of: invariance.SplitFeatures,
    is_far: bool,
) -> dict[str, Any]:
    """Choose those flips and crops that keep the labels."""
    features: Any = sample.features
    tests: dict[str, Callable[..., bool]] = {
        "flip": invariance.may_mirror,
        "flip_vertical": partial(invariance.may_mirror, flip=Transpose.FLIP_TOP_BOTTOM),
        "crop_scale": invariance.may_crop,
    }
    group.info("Trying whether mirrored and cropped pictures keep their classes")
    closed = settings.get_given_names(config) | ({"crop_scale"} if config.multi_label else set())
    chosen: dict[str, Any] = {
        name: name not in closed
        and bool(collectives.broadcast_from_main(group, test(sample, features, features_of)))
        for name, test in tests.items()
    }
    crops = (
        config.crop_scale[0] < 1
        if "crop_scale" in settings.get_given_names(config)
        else chosen["crop_scale"]
    )
    chosen["crop_scale"] = invariance.CROP_SCALE if crops else (1, 1)
    is_smaller = crops and not networks.has_fixed_size(config.model)
    chosen["train_size"] = (
        plan.choose_train_side(config.image_size) if is_smaller else config.image_size
    )
    return chosen | {"jitter": _JITTER if is_far else 0}


def planned(
    config: Config, group: ProcessGroup, data: ImageData, network: nn.Module
) -> tuple[Config, ImageData]:
    """Offer the plan, and say why. The data comes back with the starting `network`'s features."""
    is_unequal = scores.are_unequal(data.train.labels) and not config.multi_label
    is_whole = not asks_for_centre_crop(config)
    config = settings.resolve(
        config, plan={"whole_picture": is_whole, "class_balanced": is_unequal}
    )
    log, is_card = Log(active=group.is_main), group.device.kind != "cpu"
    if config.class_balanced and is_unequal:
        counts = np.unique(data.train.labels, return_counts=True)[1]
        log.info(f"Classes have {counts.min()} to {counts.max()} pictures, so they are balanced.")
    effort = partial(_effort, config, is_card, len(data.train))
    if not settings.get_starting_weights(config):
        return settings.resolve(config, plan=effort(1)), data
    config = settings.resolve(config, plan=effort(1) | _rates(network))
    features_of = probe.extractor(config, group, network, log)
    sample = linear_probe.draw_sample(data.train, config.seed)
    features = features_of(sample)
    held = cross_validation.out_of_fold(config, sample, features, len(data.classes), log)
    score = float(group.all_reduce_sum(np.array([held.score(config) * group.is_main]))[0])
    config = settings.resolve(config, plan=effort(1 - score))
    verdict = "Little is left for fine-tuning to gain" if config.budget else "--budget 0 keeps it"
    if config.gradient_epochs:
        views = _views(
            config, group, replace(sample, features=features), features_of, score < 1 - _FAR
        )
        config = settings.resolve(config, plan=views)
        verdict = "The pictures are far from what the backbone knows, so most of it is fine-tuned"
        verdict = verdict if score < 1 - _FAR else "Fine-tuning the later stages may gain on that"
    log.info(
        f"Cross-validated on the training pictures, a linear probe's {scores.lead_name(config)} is "
        f"{score:.3f}. {verdict}."
    )
    known = replace(
        sample, features=features, group_ids=cross_validation.units_of(sample, features)
    )
    return config, replace(data, train=known) if sample is data.train else data


def describe(config: Config, pictures: int) -> str:
    adapts = config.gradient_epochs and config.adapt
    ending = ", then fit the classifier again at the test size." if adapts else "."
    return plan.describe(config, pictures).removesuffix(".") + ending
