"""The plan of --budget: the settings of a training, chosen from how well a linear probe does.

The probe is cross-validated on the training images, with the starting network's features. If its
error is small, it is the result. Otherwise the network is fine-tuned, and for longer and in more
of its stages if the error is so large that the images are far from what the backbone knows.
"""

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
    "epochs",
    "eval_interval",
    "frozen_stages",
    "batch_size",
    "lr",
    "layer_decay",
    "keep_probe",
    "train_size",
    "crop_scale",
    "flip",
    "flip_vertical",
    "jitter",
    "class_balanced",
)
_GOOD_ENOUGH_ERROR = 0.04  # of the probe, below which fine-tuning does not pay
_FAR_ERROR = 0.2  # of the probe, above which the images are far from what the backbone knows
_WORST_ERROR = 1  # assumed where no probe has been tried
# Fine-tuning sees about this many images, within the limits on the epochs, for each unit of budget.
_SAMPLES_IF_NEAR = 2500
_SAMPLES_IF_FAR = 3500
_FEWEST_EPOCHS = 2
_MOST_EPOCHS = 12
_ACCELERATOR_BUDGET_FACTOR = 4  # a GPU or an NPU gets this many times a CPU's effort
_JITTER_IF_FAR = 0.3
_BATCH_SIZE_BELOW = {2_000: 16, 10_000: 32, np.inf: 64}  # by the number of training images


def _choose_rates(network: nn.Module) -> dict[str, float]:
    """Return learning rates. Batch normalisation makes large steps safe, and attention unsafe."""
    has_attention = any("attn" in name for name, _ in network.named_modules())
    if has_attention:
        return {"lr": 5e-5, "layer_decay": 0.9}
    if fine_tuning.find_last_batch_norm(network):
        return {"lr": 2e-3}
    return {"lr": 3e-4, "layer_decay": 0.92}


def _choose_effort(
    config: Config, image_count: int, error: float, *, has_accelerator: bool
) -> dict[str, Any]:
    """Return the epochs, the frozen stages and the batch size that suit a probe's `error`."""
    budget = config.budget or 0
    if has_accelerator:
        budget *= _ACCELERATOR_BUDGET_FACTOR
    is_far = error > _FAR_ERROR
    samples = _SAMPLES_IF_FAR if is_far else _SAMPLES_IF_NEAR
    epochs_per_budget = min(max(samples / image_count, _FEWEST_EPOCHS), _MOST_EPOCHS)
    finetune_epochs = round(budget * epochs_per_budget)
    if config.fit_classifier and error * budget <= _GOOD_ENOUGH_ERROR:
        finetune_epochs = 0
    probe_epochs = 1 if config.fit_classifier else 0
    refit_epochs = 1 if config.adapt and finetune_epochs else 0
    epochs = max(1, probe_epochs + finetune_epochs + refit_epochs)

    frozen_stages = 0
    if settings.get_starting_weights(config):
        frozen_stages = 1 if is_far else 2
        if has_accelerator:
            frozen_stages -= 1
    batch_size = next(size for limit, size in _BATCH_SIZE_BELOW.items() if image_count < limit)
    return {
        "epochs": epochs,
        "eval_interval": epochs,
        "keep_probe": finetune_epochs > 0,
        "frozen_stages": frozen_stages,
        "batch_size": batch_size,
    }


def _choose_augmentation(
    config: Config,
    group: ProcessGroup,
    sample: Split,
    extract: invariance.SplitFeatures,
    *,
    is_far: bool,
) -> dict[str, Any]:
    """Return the flips and crops that keep the labels of `sample`, which has its features."""
    features: Any = sample.features
    given = settings.get_given_names(config)

    def passes(setting: str, test: Callable[..., bool]) -> bool:
        """Run the test, unless the user has chosen the setting. Rank 0's answer holds."""
        if setting in given:
            return False
        return bool(collectives.broadcast_from_main(group, test(sample, features, extract)))

    group.info("Trying whether mirrored and cropped images keep their classes")
    flips = passes("flip", invariance.may_mirror)
    may_turn_over = partial(invariance.may_mirror, flip=Transpose.FLIP_TOP_BOTTOM)
    flips_vertically = passes("flip_vertical", may_turn_over)
    if "crop_scale" in given:
        crops = config.crop_scale[0] < 1
    elif config.multi_label:  # a crop could cut one of the labelled things away
        crops = False
    else:
        crops = passes("crop_scale", invariance.may_crop)
    train_size = config.image_size
    if crops and not networks.has_fixed_size(config.model):
        train_size = plan.choose_train_side(config.image_size)
    return {
        "flip": flips,
        "flip_vertical": flips_vertically,
        "crop_scale": invariance.CROP_SCALE if crops else (1, 1),
        "train_size": train_size,
        "jitter": _JITTER_IF_FAR if is_far else 0,
    }


def _explain_plan(config: Config, *, is_far: bool) -> str:
    if not config.gradient_epochs:
        return "Little is left for fine-tuning to gain" if config.budget else "--budget 0 keeps it"
    if is_far:
        return "The images are far from what the backbone knows, so most of it is fine-tuned"
    return "Fine-tuning the later stages may gain on that"


def apply_plan(
    config: Config, group: ProcessGroup, data: ImageData, network: nn.Module
) -> tuple[Config, ImageData]:
    """Plan the settings that the user has left open, and log why.

    If the probe took all training images, the data comes back with their features.
    """
    log = Log(active=group.is_main)
    is_unequal = scores.has_unequal_classes(data.train.labels) and not config.multi_label
    is_whole = not asks_for_centre_crop(config)
    config = settings.resolve(
        config, plan={"whole_picture": is_whole, "class_balanced": is_unequal}
    )
    if config.class_balanced and is_unequal:
        _, counts = np.unique(data.train.labels, return_counts=True)
        log.info(
            f"The classes are unequal ({counts.min()} to {counts.max()} images), so training "
            "weighs them alike."
        )
    choose_effort = partial(
        _choose_effort, config, len(data.train), has_accelerator=group.device.kind != "cpu"
    )
    config = settings.resolve(config, plan=choose_effort(_WORST_ERROR))
    if not settings.get_starting_weights(config):  # a probe on random weights would say nothing
        return config, data
    config = settings.resolve(config, plan=_choose_rates(network))

    extract = probe.make_extractor(config, group, network, log)
    sample = linear_probe.draw_sample(data.train, config.seed)
    is_all_data = sample is data.train
    features = extract(sample)
    held_out = cross_validation.cross_validate(config, sample, features, len(data.classes), log)
    score = float(collectives.broadcast_from_main(group, held_out.score(config)))
    is_far = score < 1 - _FAR_ERROR
    config = settings.resolve(config, plan=choose_effort(1 - score))

    sample = replace(sample, features=features)
    if config.gradient_epochs:
        augmentation = _choose_augmentation(config, group, sample, extract, is_far=is_far)
        config = settings.resolve(config, plan=augmentation)
    log.info(
        "Cross-validated on the training images, a linear probe's "
        f"{scores.name_lead_score(config)} is {score:.3f}. {_explain_plan(config, is_far=is_far)}."
    )
    if is_all_data:
        group_ids = cross_validation.group_look_alikes(sample, features)
        data = replace(data, train=replace(sample, group_ids=group_ids))
    return config, data


def describe(config: Config, image_count: int) -> str:
    """Return the plan as a sentence."""
    sentence = plan.describe(config, image_count).removesuffix(".")
    if config.gradient_epochs and config.adapt:
        return f"{sentence}, then fit the classifier again at the test size."
    return f"{sentence}."
