"""The rules of --budget: which sizes to try, and how much fine-tuning an error is worth.

The *heads* are two small classifiers on the backbone's features. Their *error* is 1 minus their
cross-validated score, without the images that seem to be labelled wrongly.
"""

import math
from typing import Any

import numpy as np
from torch import nn

from common import settings
from common.images.splits import Split
from pytorch_fixres_npu.config import SIDE_STEP, Config
from pytorch_fixres_npu.engine import scores
from pytorch_fixres_npu.modeling import fine_tuning, networks

_SIZES = (160, 256, 384)  # in pixels; each costs about two and a half times the one before
_SMALLEST_SIZE = 64
_LARGEST_ENLARGEMENT = 2  # of small images at the first size, so the feature map is not tiny
_SMALLEST_SIZE_STEP = 1.4  # a size that is less than this times the last is not worth a pass
_LONG_RATIO = 1.6  # images whose sides differ by more than this keep their shape
# Errors of the heads, for --budget 1.
ERROR_FOR_LARGER_SIZE = 0.035
ERROR_FOR_FINE_TUNING = 0.07
FAR_ERROR = 0.14  # above which the images are far from what the backbone knows
BUDGET_TO_FINE_TUNE_IF_LOCAL = 2
# Fine-tuning sees about this many images, within the limits on the epochs, for each unit of budget.
_SAMPLES_IF_NEAR = 2500
_SAMPLES_IF_FAR = 3500
_FEWEST_EPOCHS = 2
_MOST_EPOCHS = 12
_MOST_EPOCH_SAMPLES = 10_000  # on a CPU, where more would take many hours
_ACCELERATOR_BUDGET_FACTOR = 4  # a GPU or an NPU gets this many times a CPU's effort
_ACCELERATOR_BATCH_FACTOR = 2  # there, a step on twice the images takes hardly longer
_BATCH_SIZE_BELOW = {2_000: 16, 10_000: 32, np.inf: 64}  # by the number of training images


def scale_budget(config: Config, *, has_accelerator: bool) -> float:
    """Return --budget, multiplied for a GPU or an NPU, which does more in the same time."""
    budget = config.budget or 0
    return budget * _ACCELERATOR_BUDGET_FACTOR if has_accelerator else budget


def choose_rates(network: nn.Module) -> dict[str, float]:
    """Return the settings `lr` and `layer_decay` that suit this kind of network.

    Batch normalisation makes large steps safe, and attention makes them unsafe.
    """
    has_attention = any("attn" in name for name, _ in network.named_modules())
    if has_attention:
        return {"lr": 5e-5, "layer_decay": 0.9}
    if fine_tuning.find_last_batch_norm(network):
        return {"lr": 2e-3}
    return {"lr": 3e-4, "layer_decay": 0.92}


def choose_effort(
    config: Config, image_count: int, error: float, *, has_accelerator: bool, is_local: bool = False
) -> dict[str, Any]:
    """Return the epochs, the frozen stages and the batch size that suit the heads' `error`.

    `is_local` says that the patch head alone did best, so that small details decide the class.

    A larger budget fine-tunes for longer, and at a smaller error. With --fit-classifier an epoch
    that fits only the classifier comes first, and with --adapt another one follows the fine-tuning.
    """
    budget = scale_budget(config, has_accelerator=has_accelerator)
    is_far = error > FAR_ERROR
    samples = _SAMPLES_IF_FAR if is_far else _SAMPLES_IF_NEAR
    epochs_per_budget = min(max(samples / image_count, _FEWEST_EPOCHS), _MOST_EPOCHS)
    finetune_epochs = round(budget * epochs_per_budget)
    is_unlikely_to_gain = is_local and (config.budget or 0) < BUDGET_TO_FINE_TUNE_IF_LOCAL
    if config.fit_classifier and (error * budget <= ERROR_FOR_FINE_TUNING or is_unlikely_to_gain):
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
    if has_accelerator:
        batch_size *= _ACCELERATOR_BATCH_FACTOR
    effort = {
        "epochs": epochs,
        "eval_interval": epochs,
        "keep_probe": finetune_epochs > 0,
        "frozen_stages": frozen_stages,
        "batch_size": batch_size,
    }
    if not has_accelerator and image_count > _MOST_EPOCH_SAMPLES:
        effort["max_epoch_samples"] = _MOST_EPOCH_SAMPLES
    return effort


def list_sizes(image_side: float) -> list[int]:
    """Return the sizes that may be tried on images with the area of a square of that side.

    They are multiples of SIDE_STEP pixels, in rising order. Only the first may enlarge the images.
    """

    def round_to_step(side: float) -> int:
        return SIDE_STEP * round(side / SIDE_STEP)

    first = min(_SIZES[0], round_to_step(_LARGEST_ENLARGEMENT * image_side))
    sizes = [max(first, _SMALLEST_SIZE)]
    for usual_size in _SIZES[1:]:
        size = min(usual_size, round_to_step(image_side))
        if size >= _SMALLEST_SIZE_STEP * sizes[-1]:
            sizes.append(size)
    return sizes


def choose_aspect_ratio(widths: Any, heights: Any) -> float:
    """Return the images' median width over height if most are long in one direction, or else 1."""
    ratio = math.exp(np.median(np.log(widths / heights)))
    if 1 / _LONG_RATIO <= ratio <= _LONG_RATIO:
        return 1
    # The result must lie within the limits of --aspect-ratio.
    rule = settings.get_rules(Config)["aspect_ratio"]
    return min(max(round(ratio, 3), rule.low), rule.high)


def needs_class_balance(config: Config, train: Split) -> bool:
    """Return whether the classes are so unequal that a training should weigh them alike."""
    return scores.has_unequal_classes(train.labels) and not config.multi_label


def list_needs_for_a_square(config: Config) -> list[str]:
    """Return what in this training works only on a square input."""
    needs = [settings.flag(name) for name in ("cutmix", "random_erasing") if getattr(config, name)]
    if not config.whole_picture:
        needs.append("a centre crop")
    if networks.has_fixed_size(config.model):
        needs.append(config.model)
    return needs
