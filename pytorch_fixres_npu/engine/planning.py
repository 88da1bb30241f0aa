"""The plan of --budget: spend little, and more only where it pays.

The heads are cross-validated on the frozen backbone's features of the training images, first at a
small size. A larger size is tried while the error is high, the images have the pixels, and the last
step has gained. Fine-tuning comes last, if the error is still high. It learns through a pooled
classifier, so it is unlikely to gain where the patch head has beaten pooling, as on small defects.

The *heads* are two small classifiers on the backbone: one reads pooled features, and one reads each
patch. A *trial* is their cross-validation at one size, and their *error* is 1 minus its score.

`settings.resolve(config, plan=...)` sets only values that the user has left open.
`config.gradient_epochs` are the epochs that fine-tune the backbone, and may be none.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Transpose
from torch import nn

from common import settings, watchdog
from common.images.splits import ImageData, Split
from common.images.tuning import calibration_split, invariance, plan
from common.images.tuning.views import asks_for_centre_crop
from common.logging import Log
from pytorch_fixres_npu.config import SIDE_STEP, Config
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import cross_validation, head_fitting, scores
from pytorch_fixres_npu.engine.extraction import Extractor, can_grow
from pytorch_fixres_npu.engine.head_fitting import Trial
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
    "max_epoch_samples",
)
_SIZES = (160, 256, 384)  # in pixels; each costs about two and a half times the one before
_SMALLEST_SIZE = 64
_LARGEST_ENLARGEMENT = 2  # of small images at the first size, so the feature map is not tiny
_SMALLEST_SIZE_STEP = 1.4  # a size that is less than this times the last is not worth a pass
_LONG_RATIO = 1.6  # images whose sides differ by more than this keep their shape
# Errors of the heads, for --budget 1.
_ERROR_FOR_LARGER_SIZE = 0.06
_ERROR_FOR_FINE_TUNING = 0.1
_FAR_ERROR = 0.2  # above which the images are far from what the backbone knows
_WORST_ERROR = 1  # assumed where no heads have been tried
_BUDGET_TO_FINE_TUNE_IF_LOCAL = 2
_LEAST_GAIN = 0.1  # the share of the error that a larger size must remove, for the next to be tried
# Fine-tuning sees about this many images, within the limits on the epochs, for each unit of budget.
_SAMPLES_IF_NEAR = 2500
_SAMPLES_IF_FAR = 3500
_FEWEST_EPOCHS = 2
_MOST_EPOCHS = 12
_MOST_EPOCH_SAMPLES = 10_000  # on a CPU, where more would take many hours
_ACCELERATOR_BUDGET_FACTOR = 4  # a GPU or an NPU gets this many times a CPU's effort
_JITTER_IF_FAR = 0.3
_BATCH_SIZE_BELOW = {2_000: 16, 10_000: 32, np.inf: 64}  # by the number of training images


@dataclass
class Plan:
    """What planning has found, besides the settings. Only the main rank has it all."""

    reasons: list[str] = field(default_factory=list)  # the decisions and their causes, as sentences
    trial: Trial | None = None  # of the heads at the chosen size

    def note(self, group: ProcessGroup, reason: str) -> None:
        self.reasons.append(reason)
        group.info(reason)

    def take_trial(self) -> Trial | None:
        """Return the trial and forget it, since its features may take gigabytes."""
        trial = self.trial
        self.trial = None
        return trial


class _Findings(NamedTuple):
    """What the main rank has measured, as numbers that it can send to the others."""

    size: float = 0
    error: float = 0
    is_local: float = 0  # whether the patch head has beaten the pooled head
    can_spare_images: float = 0  # whether some can be kept out of fine-tuning, to judge it by
    may_flip: float = 0
    may_flip_vertically: float = 0
    may_crop: float = 0

    @property
    def error_to_mend(self) -> float:
        """The error that fine-tuning may go after. It is not tried where it cannot be judged."""
        return self.error if self.can_spare_images else 0


def _scale_budget(config: Config, *, has_accelerator: bool) -> float:
    """Return --budget, multiplied for a GPU or an NPU, which does more in the same time."""
    budget = config.budget or 0
    return budget * _ACCELERATOR_BUDGET_FACTOR if has_accelerator else budget


def _choose_rates(network: nn.Module) -> dict[str, float]:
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
    budget = _scale_budget(config, has_accelerator=has_accelerator)
    is_far = error > _FAR_ERROR
    samples = _SAMPLES_IF_FAR if is_far else _SAMPLES_IF_NEAR
    epochs_per_budget = min(max(samples / image_count, _FEWEST_EPOCHS), _MOST_EPOCHS)
    finetune_epochs = round(budget * epochs_per_budget)
    is_unlikely_to_gain = is_local and (config.budget or 0) < _BUDGET_TO_FINE_TUNE_IF_LOCAL
    if config.fit_classifier and (error * budget <= _ERROR_FOR_FINE_TUNING or is_unlikely_to_gain):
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


def _plan_view(config: Config, group: ProcessGroup, train: Split, outcome: Plan) -> Config:
    """Return the config with its crop, its aspect ratio and its balancing of classes planned.

    These follow from the images' shapes and the classes' sizes. `outcome` collects the reasons.
    """
    is_unequal = scores.has_unequal_classes(train.labels) and not config.multi_label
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
    if not list_needs_for_a_square(config):
        ratio = choose_aspect_ratio(train.file_facts["width"], train.file_facts["height"])
        config = settings.resolve(config, plan={"aspect_ratio": ratio})
        if config.aspect_ratio == ratio != 1:  # no flag has set another, and it is no square
            outcome.note(
                group,
                f"The images are long, with a width of {ratio:g} times their height, so the "
                "network's input has that shape.",
            )
    return config


def list_needs_for_a_square(config: Config) -> list[str]:
    """Return what in this training works only on a square input."""
    needs = [settings.flag(name) for name in ("cutmix", "random_erasing") if getattr(config, name)]
    if not config.whole_picture:
        needs.append("a centre crop")
    if networks.has_fixed_size(config.model):
        needs.append(config.model)
    return needs


class _Search:
    """The measurements behind a plan, which the main rank makes alone."""

    def __init__(
        self, config: Config, group: ProcessGroup, data: ImageData, backbone: Any, outcome: Plan
    ) -> None:
        self._config = config
        self._group = group
        self._data = data
        self._backbone = backbone
        self._outcome = outcome
        self._has_accelerator = group.device.kind != "cpu"

    def _make_extractor(self, size: int) -> Extractor:
        config = replace(self._config, image_size=size)
        return Extractor(config, self._group, self._backbone, Log(), uses_cache=True)

    def _try_size(self, size: int) -> Trial:
        """Cross-validate the heads on images of that size, and note their scores."""
        config = self._config
        train = self._data.train
        extractor = self._make_extractor(size)
        sample = extractor.draw_affordable_sample(train)
        features = extractor.extract(sample)
        trial = head_fitting.try_heads(config, sample, features, len(self._data.classes), Log())
        images = "the" if sample is train else f"{len(sample)} of the"
        listed = ", ".join(f"{score:.3f} with {mix.name}" for mix, score in trial.scores.items())
        self._outcome.note(
            self._group,
            f"At {size} px, cross-validation on {images} training images gives a "
            f"{scores.name_lead_score(config)} of {listed}.",
        )
        return trial

    def _choose_size(self, sizes: list[int]) -> tuple[int, Trial]:
        """Return the size to train at, and the heads' trial at that size.

        The `sizes` are tried from the smallest up, while the error is high and each step gains.
        """
        note = partial(self._outcome.note, self._group)
        budget = max(1, _scale_budget(self._config, has_accelerator=self._has_accelerator))
        size = sizes[0]
        trial = self._try_size(size)
        for larger_size in sizes[1:]:
            error = 1 - trial.score
            if error * budget <= _ERROR_FOR_LARGER_SIZE:
                note("That leaves little for a larger size to gain.")
                break
            if not can_grow(trial.features, len(self._data.classes), (larger_size / size) ** 2):
                note("With so many classes, the features of a larger size would not fit in memory.")
                break
            note("The error is still high and the images have the pixels for a larger size.")
            larger_trial = self._try_size(larger_size)
            gain = larger_trial.score - trial.score
            if gain <= 0:
                note(f"The larger size gains nothing, so the run keeps {size} px.")
                break
            size = larger_size
            trial = larger_trial
            if gain < _LEAST_GAIN * error:
                note("The gain is too small to try a still larger size.")
                break
        note(f"At {size} px, the probabilities are best with {trial.mix.name}.")
        return size, trial

    def _test_augmentation(self, size: int, trial: Trial) -> dict[str, bool]:
        """Return which flips and crops keep the labels. What the user has chosen is not tested."""
        config = self._config
        given = settings.get_given_names(config)
        # The images, their features in the backbone's last layer, and a function that computes
        # those features for altered images.
        inputs = (
            trial.sample,
            trial.features.last.numpy(),
            self._make_extractor(size).compute_last,
        )
        self._group.info("Trying whether mirrored and cropped images keep their classes")
        results = {}
        if "flip" not in given:
            results["may_flip"] = invariance.may_mirror(*inputs)
        if "flip_vertical" not in given:
            upside_down = Transpose.FLIP_TOP_BOTTOM
            results["may_flip_vertically"] = invariance.may_mirror(*inputs, flip=upside_down)
        if "crop_scale" in given:
            # The user's smallest crop, as a share of the image's area, says whether there are
            # crops.
            results["may_crop"] = config.crop_scale[0] < 1
        elif not config.multi_label:  # a crop could cut one of several labelled things away
            results["may_crop"] = invariance.may_crop(*inputs)
        return results

    def run(self, sizes: list[int]) -> _Findings:
        """Choose one of the `sizes` and, if fine-tuning will follow, test its augmentations."""
        size, trial = self._choose_size(sizes)
        self._outcome.trial = trial
        is_local = trial.scores.get(head_fitting.PATCHES, 0) > trial.scores[head_fitting.POOLED]
        spared = calibration_split.hold_out(self._config, self._data).is_calibration
        findings = _Findings(size, 1 - trial.score, is_local, can_spare_images=spared is not None)
        effort = choose_effort(
            self._config,
            len(self._data.train),
            findings.error_to_mend,
            has_accelerator=self._has_accelerator,
            is_local=is_local,
        )
        if not settings.resolve(self._config, plan=effort).gradient_epochs:
            return findings
        return findings._replace(**self._test_augmentation(size, trial))


def _choose_augmentation(config: Config, findings: _Findings) -> dict[str, Any]:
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
        "jitter": _JITTER_IF_FAR if findings.error > _FAR_ERROR else 0,
    }


def _explain_effort(config: Config, findings: _Findings) -> str:
    """Return a sentence on why the backbone is fine-tuned or left as it is."""
    if not config.gradient_epochs:
        if not config.budget:
            return "--budget 0 leaves the backbone as it is."
        if not findings.can_spare_images:
            return "The images are too few to judge a fine-tuning, so the backbone stays as it is."
        if findings.is_local and findings.error > _ERROR_FOR_FINE_TUNING:
            return (
                "Small details decide, on which fine-tuning seldom beats the patch head, so the "
                f"backbone stays as it is. --budget {_BUDGET_TO_FINE_TUNE_IF_LOCAL} tries it."
            )
        return "Fine-tuning is unlikely to repay its time, so the backbone stays as it is."
    if findings.error > _FAR_ERROR:
        return "The images are far from what the backbone knows, so most of it is fine-tuned."
    return "Fine-tuning the later stages may gain on that."


def apply_plan(
    config: Config, group: ProcessGroup, data: ImageData, backbone: nn.Module, *, is_size_open: bool
) -> tuple[Config, ImageData, Plan]:
    """Plan the settings that the user has left open, and log why. Every rank calls this.

    `is_size_open` says that the plan may choose the image size too.
    """
    outcome = Plan()
    config = _plan_view(config, group, data.train, outcome)
    choose = partial(
        choose_effort, config, len(data.train), has_accelerator=group.device.kind != "cpu"
    )
    if not settings.get_starting_weights(config):  # heads on random weights would say nothing
        return settings.resolve(config, plan=choose(_WORST_ERROR)), data, outcome

    sizes = [config.image_size]
    if is_size_open:
        facts = data.train.file_facts
        # The side of a square with the median image's area.
        sizes = list_sizes(np.median(np.sqrt(facts["width"].astype(float) * facts["height"])))
    findings = _Findings()
    with watchdog.suspend_timeout():
        if group.is_main:
            findings = _Search(config, group, data, backbone, outcome).run(sizes)
        group.barrier()
    # The other ranks' findings are zero, so a sum hands on the main rank's.
    findings = _Findings(*group.all_reduce_sum(np.array(findings, float)).tolist())

    if is_size_open:
        config = settings.overrule(config, plan={"image_size": round(findings.size)})
    effort = choose(findings.error_to_mend, is_local=bool(findings.is_local))
    config = settings.resolve(config, plan=effort | _choose_rates(backbone))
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
