"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.

With --budget, a training is *planned*: its settings are chosen from the data. The *heads* are two
small classifiers on the backbone's features, which modeling/heads.py describes.

`settings.resolve` takes values under the name of their origin, such as `plan=` or `weights=`, and
leaves a setting alone if its origin is stronger. `settings.overrule` sets it in any case.
`saved_settings` are those of the run that resumes, or {}, and `source` the weights to start from.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from common import checkpoints, settings
from common.distributed import sizing
from common.errors import UsageError
from common.images import classification, sources
from common.images.splits import ImageData
from common.images.tuning import (
    augmentation_check,
    calibration_split,
    inheritance,
    probe_guard,
)
from common.images.tuning.flag_checks import check_class_limit
from common.images.tuning.views import asks_for_centre_crop
from common.manifests import Manifest
from common.run import resuming
from pytorch_fixres_npu import APP, flag_checks
from pytorch_fixres_npu.config import PREPROCESSING, Config
from pytorch_fixres_npu.dataloading import candidates, sampler
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.deploy.stored_parts import BackbonePart
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import batch_sizing, plan_rules, planning, target_recall
from pytorch_fixres_npu.engine.plan_search import Plan
from pytorch_fixres_npu.modeling import networks

_CROP_SETTINGS = ("train_size", "crop_scale", "jitter", "flip_vertical")
# What the starting weights decided when a run began. A run that resumes does not read those again.
_FROM_STARTING_WEIGHTS = ("model", "pretrained", "fit_classifier", *PREPROCESSING)
# The largest image sizes that a planned training takes from weights of one size, in pixels.
_LARGEST_ON_A_CPU = 224
_LARGEST_ON_AN_ACCELERATOR = 384
_SHARE_FOR_TEMPERATURE = 0.05  # of the training images; one number needs few
_FEWEST_FOR_TEMPERATURE = 200  # a smaller set cannot spare enough images
_BENCHMARK_ON_A_CPU = {"benchmark_steps": 4, "benchmark_warmup_steps": 1}


class TrainingInputs(NamedTuple):
    config: Config
    data: ImageData
    source: Weights | None  # to start from; None from scratch, and when the run resumes
    plan: Plan


class EvaluationInputs(NamedTuple):
    config: Config
    data: ImageData
    source: Weights


def resolve_training(config: Config, group: ProcessGroup) -> TrainingInputs:
    """Settle a training's settings from its checkpoint, its starting weights and its data."""
    saved_settings = resuming.read_saved_settings(config, APP)  # empty unless the run resumes
    config = resuming.restore_settings(config, saved_settings, _FROM_STARTING_WEIGHTS)

    source = None if saved_settings else weight_loader.load(config, group.info)
    parent_manifest = source.manifest if source else None
    if source:
        config = _resolve_starting_weights(config, source, group.device.kind)
    elif not settings.get_starting_weights(config):
        config = settings.resolve(config, weights=networks.find_preprocessing(config.model))

    config = _resolve_data(config, saved_settings, source)
    # `takes_several` accepts images with several labels.
    data = classification.load_for_training(config, group, parent_manifest, takes_several=True)
    config = _resolve_classifier(config, data, saved_settings, source)
    check_class_limit(config, len(data.classes))
    config = _resolve_target_recall(config, data, source)
    # A training inherits settings from the run that wrote its starting weights. FixRes's
    # fine-tuning has crops of its own, so it inherits none of those.
    crop_settings = () if config.is_finetune else _CROP_SETTINGS
    inherited = inheritance.offer_inherited(config, saved_settings, parent_manifest, crop_settings)
    config = settings.resolve(config, **inherited)

    _check_input_shape(config)  # before the plan spends time
    config, data, plan = _resolve_plan(config, group, data, saved_settings, source)
    config = _turn_off_harmful_augmentation(config, group, data, saved_settings)
    _check_training(config, data)

    latest_manifest = parent_manifest
    if saved_settings and config.out:
        latest_manifest = checkpoints.find_manifest(config.out)
    data = _choose_calibration_split(config, data, latest_manifest)
    config = sizing.resolve_replicas(config, saved_settings, group.size)
    config = _grow_batch(config, group, data, saved_settings)
    # The few images that a temperature takes should not add a whole epoch.
    counted_split = data.train if config.ends_with_temperature else data.finetune_split
    config = _extend_to_min_steps(config, len(counted_split))
    return TrainingInputs(config, data, source, plan)


def _resolve_starting_weights(config: Config, source: Weights, device_kind: str) -> Config:
    """Take the architecture and the preprocessing of the weights that a training starts from.

    Under --budget, the image size that timm states for them is capped, to bound the time.
    """
    offered = _find_timm_preprocessing(source)
    if config.budget is not None and "image_size" in offered:
        largest = _LARGEST_ON_A_CPU if device_kind == "cpu" else _LARGEST_ON_AN_ACCELERATOR
        offered["image_size"] = min(offered["image_size"], largest)
    return _resolve_from_weights(config, source, offered)


def _find_timm_preprocessing(source: Weights) -> dict[str, Any]:
    """Return the size, crop and normalisation that timm states for the weights, if it has them."""
    return networks.find_preprocessing(source.timm_name) if source.timm_name else {}


def _resolve_from_weights(config: Config, source: Weights, offered: dict[str, Any]) -> Config:
    """Take the `offered` settings and those that the weights store. Refuse another --model."""
    values = {"model": source.architecture, **offered}
    if source.manifest:
        values |= settings.pick(source.manifest.preprocessing, PREPROCESSING)
    config = settings.resolve(config, weights=values)
    if config.model != source.architecture:
        raise UsageError(
            f"{source.path} holds a {source.architecture}, not a {config.model}. "
            f"Pass --model {source.architecture}, or give other weights."
        )
    return config


def _resolve_data(config: Config, saved_settings: dict[str, Any], source: Weights | None) -> Config:
    """Name the folder of the data. Without --data, fine-tuning takes that of the first stage."""
    if config.is_finetune and source:
        config = sources.resolve_data_of_run(config, source.path, source.manifest)
    elif config.is_finetune:
        names = (*sources.DATA_SETTINGS, *sources.SPLIT_SETTINGS)
        config = settings.resolve(config, checkpoint=settings.pick(saved_settings, names))
    return sources.resolve_data_folder(config)


def _resolve_classifier(
    config: Config, data: ImageData, saved_settings: dict[str, Any], source: Weights | None
) -> Config:
    """Decide whether an image may have several labels, and how the classifier is fitted.

    --fit-classifier begins the run with a fit of the classifier alone, and --adapt ends it with
    one. --calibrate cross-validates those fits, to give probabilities that can be trusted. Weights
    that were calibrated have a `confidence`.
    """
    if saved_settings:
        names = ["multi_label", "calibrate", "adapt"]
        if config.is_finetune:
            names.append("class_balanced")
        if config.origins.get("fit_temperature") == "recipe":  # it may have gained that since
            had_temperature = saved_settings.get("fit_temperature", False)
            config = settings.overrule(config, checkpoint={"fit_temperature": had_temperature})
        return settings.resolve(config, checkpoint=settings.pick(saved_settings, names))
    if data.source and data.source.description.is_multi_label:
        config = settings.resolve(config, plan={"multi_label": True})
    was_calibrated = False
    if source and config.is_finetune:
        was_calibrated = source.confidence is not None
        if was_calibrated:
            config = _resolve_class_balance(config, data, source)
        if not source.has_classifier_for(data.classes):
            # A few steps at fine-tuning's rate would leave a new classifier at chance.
            config = settings.resolve(config, plan={"fit_classifier": True})
    # --adapt ends the run with a fit of the classifier alone, which is the one to calibrate.
    can_calibrate = config.adapt and config.resize == "shorter"
    is_planned = config.budget is not None
    if (is_planned and can_calibrate) or was_calibrated or config.multi_label:
        config = settings.resolve(config, plan={"calibrate": True})
    if config.calibrate:
        config = settings.resolve(config, plan={"adapt": True})
    wants_heads = source is not None and (is_planned or source.has_heads)
    if config.calibrate and wants_heads:
        return settings.overrule(config, plan={"heads": True})
    return settings.overrule(config, default={"heads": False})


def _resolve_class_balance(config: Config, data: ImageData, source: Weights) -> Config:
    """Weigh the classes as the starting weights' run did or, if it is unknown, as a plan would."""
    if source.manifest and source.manifest.has_settings:
        inherited = settings.pick(source.manifest.settings, ["class_balanced"])
        return settings.resolve(config, parent=inherited)
    is_unequal = plan_rules.needs_class_balance(config, data.train)
    return settings.resolve(config, plan={"class_balanced": is_unequal})


def _find_target_recall(source: Weights) -> str | None:
    """Return the --target-recall that the weights' thresholds were chosen for, if any."""
    # Only calibrated weights have a `confidence`, which holds their thresholds.
    if not (source.confidence and source.manifest):
        return None
    return target_recall.format_targets(source.confidence, source.manifest.classes)


def _resolve_target_recall(config: Config, data: ImageData, source: Weights | None) -> Config:
    """Inherit --target-recall from starting weights of the same classes, and check it."""
    if source and config.calibrate and source.has_classifier_for(data.classes):
        config = settings.resolve(config, parent={"target_recall": _find_target_recall(source)})
    if config.target_recall:
        if not config.calibrate:
            raise UsageError(
                "--target-recall needs the cross-validation of --calibrate. Use --recipe own-data."
            )
        target_recall.find_targets(config.target_recall, data)  # it refuses an unknown class
    return config


def _resolve_plan(
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    saved_settings: dict[str, Any],
    source: Weights | None,
) -> tuple[Config, ImageData, Plan]:
    """With --budget, plan the training. A run that resumes keeps its plan, whatever today's is."""
    if config.budget is None:
        return config, data, Plan()
    if saved_settings:
        saved_plan = settings.pick(saved_settings, planning.PLANNED)
        return settings.resolve(config, checkpoint=saved_plan), data, Plan()
    if source:
        network = source.build_backbone(config.image_size)
    else:
        network = networks.create(config.model, networks.ANY_CLASS_COUNT)
    # Weights of one of our runs bring their size, and a transformer has only one.
    is_size_open = not (
        "image_size" in settings.get_given_names(config)
        or (source and source.manifest)
        or networks.has_fixed_size(config.model)
    )
    backbone = group.device.place_network(network)
    return planning.apply_plan(config, group, data, backbone, is_size_open=is_size_open)


def _turn_off_harmful_augmentation(
    config: Config, group: ProcessGroup, data: ImageData, saved_settings: dict[str, Any]
) -> Config:
    """Turn off the flips, crops or jitter that would destroy this data's labels."""
    # Its `offers` give way to settings of a stronger origin, and its `overrides` do not.
    harmful = augmentation_check.find_harmful(
        config, group, data.train, saved_settings, candidates.list_candidates(config)
    )
    config = settings.resolve(config, **harmful.offers)
    return settings.overrule(config, **harmful.overrides)


def _check_input_shape(config: Config) -> None:
    """Refuse a rectangular input where only a square works."""
    if config.aspect_ratio == 1:
        return
    if config.budget is not None:
        # The plan will make this choice later, and the check must allow for it.
        config = settings.resolve(config, plan={"whole_picture": not asks_for_centre_crop(config)})
    needs = plan_rules.list_needs_for_a_square(config)
    flag_checks.refuse_if_any(
        [f"{need} needs a square input: give --aspect-ratio 1" for need in needs]
    )


def _check_training(config: Config, data: ImageData) -> None:
    """Refuse the conflicts that show only once the weights and the data are known."""
    # `data.source` is the table of images and labels that the data was read from.
    if data.source and not config.multi_label:
        classification.require_one_label(data.source)
    problems = []
    other_sizes = {config.train_size, config.start_size} - {None, config.image_size}
    if other_sizes and networks.has_fixed_size(config.model):
        problems.append(
            f"{config.model} takes one size, so leave out --train-size and --start-size"
        )
    if config.calibrate and not (config.adapt and config.resize == "shorter"):
        problems.append("--calibrate needs --adapt, and --resize shorter")
    if config.multi_label and not config.calibrate:
        problems.append("--multi-label needs --calibrate, which chooses the thresholds")
    flag_checks.refuse_if_any(problems)


def _choose_calibration_split(
    config: Config, data: ImageData, manifest: Manifest | None
) -> ImageData:
    """Keep some training images out of the gradient steps, if the run must judge itself on them.

    Calibration needs images that the backbone has not learnt. So it takes those that the
    backbone's `manifest` lists as kept out, and draws new ones only if the data has none of them.
    """
    has_temperature = config.ends_with_temperature and len(data.train) >= _FEWEST_FOR_TEMPERATURE
    if not (config.calibrate or has_temperature):
        return probe_guard.hold_out_if_needed(config, data)
    is_backbone_untrained = not (config.gradient_epochs or config.checkpoint)
    if is_backbone_untrained:  # on these images, so cross-validation can use them all
        return data
    backbone = manifest.read_part(BackbonePart) if manifest else BackbonePart()
    if backbone.never_fine_tuned and not config.gradient_epochs:
        return data
    is_listed = np.isin(data.train.file_digests(), backbone.set_aside)
    if is_listed.any() and not is_listed.all():
        return replace(data, is_calibration=is_listed)
    if has_temperature:
        return calibration_split.hold_out(config, data, _SHARE_FOR_TEMPERATURE)
    return calibration_split.hold_out(config, data)


def _grow_batch(
    config: Config, group: ProcessGroup, data: ImageData, saved_settings: dict[str, Any]
) -> Config:
    """Apply --max-batch-size, unless --batch-size was typed. A run that resumes keeps its batch."""
    largest = config.max_batch_size
    if not largest:
        return config
    # The run's config.yaml then states the batch alone, so that as a recipe it repeats the run.
    config = settings.overrule(config, default={"max_batch_size": None})
    if config.origins.get("batch_size") == "flags":
        return config
    if saved_settings:
        return settings.overrule(config, checkpoint=settings.pick(saved_settings, ["batch_size"]))
    steps = len(config.gradient_epochs) * sampler.count_steps(config, len(data.finetune_split))
    grown = batch_sizing.grow(config.batch_size, largest, steps)
    if group.device.kind == "cpu" or grown == config.batch_size:
        return config
    network = networks.create(config.model, len(data.classes), size=config.image_size)
    fitting = batch_sizing.fit_to_memory(config, group, group.device.place_network(network), grown)
    return settings.overrule(config, plan={"batch_size": fitting})


def _extend_to_min_steps(config: Config, image_count: int) -> Config:
    """Raise the epochs until they have --min-steps steps, unless --epochs was typed."""
    epochs = math.ceil(config.min_steps / sampler.count_steps(config, image_count))
    if epochs <= config.epochs or config.origins.get("epochs") == "flags":
        return config
    return settings.overrule(config, plan={"epochs": epochs})


def resolve_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    """Read the weights, and take the model and the preprocessing that they were trained with."""
    source = weight_loader.require(config, warn)
    offered = _find_timm_preprocessing(source)
    multi_label = source.description.network.multi_label
    if multi_label is not None:
        offered["multi_label"] = multi_label
    config = settings.overrule(config, weights={"target_recall": _find_target_recall(source)})
    return _resolve_from_weights(config, source, offered), source


def resolve_evaluation(config: Config, group: ProcessGroup) -> EvaluationInputs:
    """Read the weights and their settings, and load the images to score.

    Those are the images of --data or, without it, of the run that wrote the weights.
    """
    config, source = resolve_inference(config, group.info)
    config, data = sources.load_for_evaluation(
        config, group, source.path, source.manifest, source.class_count
    )
    return EvaluationInputs(config, data, source)


@contextmanager
def resolve_benchmark(request: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield the config and a description of its data, which is generated if none is named."""
    request = settings.resolve(request, weights=networks.find_preprocessing(request.model))
    with sources.provide_benchmark_data(request, group.size) as (config, data_description):
        if group.device.kind == "cpu":
            config = settings.resolve(config, fallback=_BENCHMARK_ON_A_CPU)
        if config.data and not request.data:  # a generated sample's cache goes when the sample does
            config = replace(config, cache_dir=config.data / ".cache")
        yield config, data_description
