"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from common import checkpoints, settings
from common.distributed import sizing
from common.errors import UsageError
from common.images import classification, sources
from common.images.splits import ImageData
from common.images.tuning import (
    augmentation_check,
    calibration_split,
    flag_checks,
    inheritance,
    probe_guard,
)
from common.manifests import Manifest
from common.run import resuming
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import PREPROCESSING, Config
from pytorch_fixres_npu.dataloading import candidates, sampler
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import planning
from pytorch_fixres_npu.modeling import networks

_CROPS = ("train_size", "crop_scale", "jitter", "flip_vertical")
_LARGEST_ON_A_CPU, _LARGEST_ON_A_CARD = 224, 384  # sides in a planned training
_BENCHMARK_ON_A_CPU = {"benchmark_steps": 4, "benchmark_warmup_steps": 1}


def for_training(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights | None]:
    """Return the config, the data and, unless the run resumes, the weights to start from."""
    own = resuming.read_saved_settings(config, APP)
    config = resuming.restore_settings(
        config, own, ("model", "pretrained", "fit_classifier", *PREPROCESSING)
    )
    source = None if own else weight_loader.load(config, group.info)
    parent = source.manifest if source else None
    if source:
        config = _with_weights(config, source, group.device.kind)
    elif not settings.get_starting_weights(config):
        config = settings.resolve(config, weights=networks.test_settings(config.model))
    if config.is_finetune and source:
        config = sources.resolve_data_of_run(config, source.path, parent)
    elif config.is_finetune:
        config = settings.resolve(
            config, checkpoint=settings.pick(own, (*sources.DATA_SETTINGS, *sources.SPLIT_SETTINGS))
        )
    config = sources.resolve_data_folder(config)
    data = classification.load_for_training(config, group, parent, takes_several=True)
    config = _with_classifier(config, data, own, source)
    flag_checks.check_class_limit(config, len(data.classes))
    crops = () if config.is_finetune else _CROPS
    config = settings.resolve(config, **inheritance.offer_inherited(config, own, parent, crops))
    if config.budget is not None and own:  # it keeps its plan, whatever today's rules are
        config = settings.resolve(config, checkpoint=settings.pick(own, planning.PLANNED))
    elif config.budget is not None:
        network = source.backbone(config.image_size) if source else networks.create(config.model, 2)
        config, data = planning.planned(config, group, data, group.device.adopt(network))
    augmentations = candidates.list_candidates(config)
    harmful = augmentation_check.find_harmful(config, group, data.train, own, augmentations)
    config = settings.resolve(config, **harmful.offers)
    config = settings.overrule(config, **harmful.overrides)
    _check(config, data)
    data = _with_check(
        config, data, checkpoints.find_manifest(config.out) if own and config.out else parent
    )
    config = sizing.resolve_replicas(config, own, group.size)
    return _with_enough_steps(config, len(data.finetune_split)), data, source


def _with_enough_steps(config: Config, size: int) -> Config:
    epochs = math.ceil(config.min_steps / sampler.steps(config, size))
    if epochs <= config.epochs or config.origins.get("epochs") == "flags":
        return config
    return settings.overrule(config, plan={"epochs": epochs})


def _with_classifier(
    config: Config, data: ImageData, own: dict[str, Any], source: Weights | None
) -> Config:
    """Decide whether a picture may have several labels, and how the classifier is fitted."""
    if own:
        names = ("multi_label", "calibrate", "adapt")
        return settings.resolve(config, checkpoint=settings.pick(own, names))
    has_sets = bool(data.source and data.source.description.is_multi_label)
    config = settings.resolve(config, plan={"multi_label": True} if has_sets else {})
    if source and config.is_finetune and not source.has_classifier_for(data.classes):
        # A few steps at fine-tuning's rate would leave a new classifier at chance.
        config = settings.resolve(config, plan={"fit_classifier": True})
    was_calibrated = source and source.confidence and config.is_finetune
    is_usual = config.budget is not None and config.adapt and config.resize == "shorter"
    if is_usual or was_calibrated or config.multi_label:
        config = settings.resolve(config, plan={"calibrate": True})
    return settings.resolve(config, plan={"adapt": True} if config.calibrate else {})


def _with_check(config: Config, data: ImageData, manifest: Manifest | None) -> ImageData:
    """Calibration needs pictures that the backbone has not learnt. Its `manifest` may list some."""
    if not config.calibrate:
        return probe_guard.hold_out_if_needed(config, data)
    if not (config.gradient_epochs or config.checkpoint):
        return data
    is_listed = np.isin(
        data.train.file_digests(), manifest.stored.get("set_aside", []) if manifest else []
    )
    if is_listed.any() and not is_listed.all():
        return replace(data, is_calibration=is_listed)
    return calibration_split.hold_out(config, data)


def _check(config: Config, data: ImageData) -> None:
    if data.source and not config.multi_label:
        classification.require_one_label(data.source)
    is_resized = {config.train_size, config.start_size} - {None, config.image_size}
    settings.refuse(
        {
            f"{config.model} takes one size, so leave out --train-size and --start-size": (
                is_resized and networks.has_fixed_size(config.model)
            ),
            "--calibrate needs --adapt, and --resize shorter": (
                config.calibrate and not (config.adapt and config.resize == "shorter")
            ),
            "--multi-label needs --calibrate, which chooses the thresholds": (
                config.multi_label and not config.calibrate
            ),
        }
    )


def for_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    source = weight_loader.require(config, warn)
    return _with_weights(config, source), source


def for_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights]:
    config, source = for_inference(config, group.info)
    config, data = sources.load_for_evaluation(
        config, group, source.path, source.manifest, source.outputs
    )
    return config, data, source


@contextmanager
def for_benchmark(named: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield the config and a description of its data."""
    named = settings.resolve(named, weights=networks.test_settings(named.model))
    with sources.provide_benchmark_data(named, group.size) as (config, origin):
        if group.device.kind == "cpu":
            config = settings.resolve(config, fallback=_BENCHMARK_ON_A_CPU)
        if config.data and not named.data:  # a generated sample's cache goes when the sample does
            config = replace(config, cache_dir=config.data / ".cache")
        yield config, origin


def _with_weights(config: Config, source: Weights, device: str = "") -> Config:
    """A planned training on that `device` limits the size that the hub's weights ask for."""
    stored = networks.test_settings(source.name) if source.name else {}
    if device and config.budget is not None and "image_size" in stored:
        largest = _LARGEST_ON_A_CPU if device == "cpu" else _LARGEST_ON_A_CARD
        stored["image_size"] = min(stored["image_size"], largest)
    stored |= settings.pick(
        (source.manifest.preprocessing if source.manifest else {}), PREPROCESSING
    )
    if not device:
        stored |= settings.pick(
            (source.manifest.network if source.manifest else {}), ["multi_label"]
        )
    config = settings.resolve(config, weights={"model": source.architecture, **stored})
    if config.model != source.architecture:
        raise UsageError(
            f"{source.path} holds a {source.architecture}, not a {config.model}. "
            f"Pass --model {source.architecture}, or give other weights."
        )
    return config
