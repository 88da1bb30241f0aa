"""The plan of --budget: spend little, and more only where it pays.

The heads are cross-validated on the frozen backbone's features of the training images, first at a
small size. A larger size is tried while the error is high, the images have the pixels, and the last
step has gained. Fine-tuning comes last, if the error is still high. It learns through a pooled
classifier, so it is unlikely to gain where the patch head has beaten pooling, as on small defects.

The *heads* are two small classifiers on the backbone: one reads pooled features, and one reads each
patch. plan_search.py measures their error, plan_rules.py has the limits, and this file turns both
into settings.

`settings.resolve(config, plan=...)` sets only values that the user has left open.
`config.gradient_epochs` are the epochs that fine-tune the backbone, and may be none.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from common import settings, watchdog
from common.images.splits import ImageData, Split
from common.images.tuning import invariance, plan
from common.images.tuning.views import asks_for_centre_crop
from pytorch_fixres_npu.config import SIDE_STEP, Config
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import batch_sizing, cross_validation, plan_rules
from pytorch_fixres_npu.engine.head_fitting import Trial
from pytorch_fixres_npu.engine.plan_search import Findings, Plan, Search
from pytorch_fixres_npu.modeling import networks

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
    "max_epoch_samples",
)
_WORST_ERROR = 1  # assumed where no heads have been tried
_JITTER_IF_FAR = 0.3


def _plan_view(config: Config, group: ProcessGroup, train: Split, outcome: Plan) -> Config:
    """Return the config with its crop, its aspect ratio and its balancing of classes planned.

    These follow from the images' shapes and the classes' sizes. `outcome` collects the reasons.
    """
    is_unequal = plan_rules.needs_class_balance(config, train)
    is_whole = not asks_for_centre_crop(config)
    config = settings.resolve(
        config, plan={"whole_picture": is_whole, "class_balanced": is_unequal}
    )
    if config.class_balanced and is_unequal:
        _, counts = np.unique(train.labels, return_counts=True)
        outcome.note(
            group,
            f"The classes are unequal ({counts.min()} to {counts.max()} images), so training "
            "weighs them alike.",
        )
    if not plan_rules.list_needs_for_a_square(config):
        ratio = plan_rules.choose_aspect_ratio(
            train.file_facts["width"], train.file_facts["height"]
        )
        config = settings.resolve(config, plan={"aspect_ratio": ratio})
        if config.aspect_ratio == ratio != 1:  # no flag has set another, and it is no square
            outcome.note(
                group,
                f"The images are long, with a width of {ratio:g} times their height, so the "
                "network's input has that shape.",
            )
    return config


def _choose_augmentation(config: Config, findings: Findings) -> dict[str, Any]:
    """Return the settings of fine-tuning's flips, crops and jitter that the findings allow.

    Where crops keep the labels, training also uses a smaller image size than testing, as in FixRes.
    """
    train_size = config.image_size
    if findings.may_crop and not networks.has_fixed_size(config.model):
        # A backbone shrinks each side by the factor SIDE_STEP, so it needs that many pixels.
        smallest_side = min(SIDE_STEP, config.image_size)
        train_size = max(plan.choose_train_side(config.image_size), smallest_side)
    return {
        "flip": bool(findings.may_flip),
        "flip_vertical": bool(findings.may_flip_vertically),
        "crop_scale": invariance.CROP_SCALE if findings.may_crop else (1, 1),
        "train_size": train_size,
        "jitter": _JITTER_IF_FAR if findings.error > plan_rules.FAR_ERROR else 0,
    }


def _explain_effort(config: Config, findings: Findings) -> str:
    """Return a sentence on why the backbone is fine-tuned or left as it is."""
    if not config.gradient_epochs:
        if not config.budget:
            return "--budget 0 leaves the backbone as it is."
        if not findings.can_spare_images:
            return "The images are too few to judge a fine-tuning, so the backbone stays as it is."
        if findings.is_local and findings.error > plan_rules.ERROR_FOR_FINE_TUNING:
            budget = plan_rules.BUDGET_TO_FINE_TUNE_IF_LOCAL
            return (
                "Small details decide, on which fine-tuning seldom beats the patch head, so the "
                f"backbone stays as it is. --budget {budget} tries it."
            )
        return "Fine-tuning is unlikely to repay its time, so the backbone stays as it is."
    if findings.error > plan_rules.FAR_ERROR:
        return "The images are far from what the backbone knows, so most of it is fine-tuned."
    return "Fine-tuning the later stages may gain on that."


def _choose_effort(
    config: Config,
    group: ProcessGroup,
    backbone: nn.Module,
    image_count: int,
    error: float,
    *,
    is_local: bool = False,
) -> dict[str, Any]:
    """Return the settings of `plan_rules.choose_effort`, with a batch that the device can hold."""
    has_accelerator = group.device.kind != "cpu"
    effort = plan_rules.choose_effort(
        config, image_count, error, has_accelerator=has_accelerator, is_local=is_local
    )
    if has_accelerator:
        wanted = effort["batch_size"]
        effort["batch_size"] = batch_sizing.fit_to_memory(config, group, backbone, wanted)
    return effort


def apply_plan(
    config: Config, group: ProcessGroup, data: ImageData, backbone: nn.Module, *, is_size_open: bool
) -> tuple[Config, ImageData, Plan]:
    """Plan the settings that the user has left open, and log why. Every rank calls this.

    `is_size_open` says that the plan may choose the image size too.
    """
    outcome = Plan()
    config = _plan_view(config, group, data.train, outcome)
    if not settings.get_starting_weights(config):  # heads on random weights would say nothing
        effort = _choose_effort(config, group, backbone, len(data.train), _WORST_ERROR)
        return settings.resolve(config, plan=effort), data, outcome

    sizes = [config.image_size]
    if is_size_open:
        facts = data.train.file_facts
        # The side of a square with the median image's area.
        sizes = plan_rules.list_sizes(
            np.median(np.sqrt(facts["width"].astype(float) * facts["height"]))
        )
    findings = Findings()
    with watchdog.suspend_timeout():
        if group.is_main:
            findings = Search(config, group, data, backbone, outcome).run(sizes)
        group.barrier()
    # The other ranks' findings are zero, so a sum hands on the main rank's.
    findings = Findings(*group.all_reduce_sum(np.array(findings, float)).tolist())

    if is_size_open:
        config = settings.overrule(config, plan={"image_size": round(findings.size)})
    effort = _choose_effort(
        config,
        group,
        backbone,
        len(data.train),
        findings.error_to_mend,
        is_local=bool(findings.is_local),
    )
    config = settings.resolve(config, plan=effort | plan_rules.choose_rates(backbone))
    outcome.note(group, _explain_effort(config, findings))
    if config.gradient_epochs:
        config = settings.resolve(config, plan=_choose_augmentation(config, findings))
        data = _group_look_alikes(group, data, outcome.trial)
    return config, data, outcome


def _group_look_alikes(group: ProcessGroup, data: ImageData, trial: Trial | None) -> ImageData:
    """Put repeated shots into one group, so that the calibration split takes all or none."""
    group_ids = np.zeros(len(data.train), np.intp)  # on the other ranks, for the sum
    # Only the main rank has a trial. If that took just a sample of the images, the others have no
    # features to compare, so the groups stay as they are.
    if trial and trial.sample is data.train:
        group_ids = cross_validation.group_look_alikes(data.train, trial.features.last.numpy())
    elif trial:
        group_ids = data.train.get_group_ids()
    group_ids = group.all_reduce_sum(group_ids).astype(np.intp)
    return replace(data, train=replace(data.train, group_ids=group_ids))


def describe(config: Config, image_count: int) -> str:
    """Return the plan as a sentence."""
    sentence = plan.describe(config, image_count).removesuffix(".")
    fitted = "the heads" if config.heads else "the classifier"
    sentence = sentence.replace("the classifier", fitted)
    if config.gradient_epochs and config.adapt:
        return f"{sentence}, then fit {fitted} again at the test size."
    return f"{sentence}."
