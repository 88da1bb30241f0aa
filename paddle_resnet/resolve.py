"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.resolve` takes offers by their origin, and
`settings.ORIGINS` has the order in which origins win. `settings.overrule` wins regardless.
A function named `offer_...` returns such offers: values for settings, keyed by their origin.

`saved` has the stored settings of a run that resumes, and is empty for a new run. A `source` is
weights that a flag names. It has a `manifest`, with their settings, only if this app wrote it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from common import machine, settings
from common.distributed import sizing
from common.errors import UsageError
from common.images import classification, sources
from common.images.splits import ImageData
from common.images.tuning import (
    augmentation_check,
    flag_checks,
    inheritance,
    plan,
    probe_guard,
    views,
)
from common.images.tuning.linear_probe import FeatureExtractor
from common.logging import Log
from common.run import resuming, run_folder
from paddle_resnet import APP
from paddle_resnet.config import NETWORK, PREPROCESSING, Config, ConfigT
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import weight_loader
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.distributed import devices
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import backends, precision, probe
from paddle_resnet.modeling import resnet

_CROP_SETTINGS = ("train_size", "crop_scale", "rand_crop_ratio")
_FROM_CHECKPOINT_SETTINGS = ("from_checkpoint", "last_epoch_of_checkpoint")
_CORES_PER_LOADER_THREAD = 8  # on a CPU the network needs the same cores, and takes far longer
_PLACEHOLDER_CLASSES = 2  # for a network of which only the features are used


class Training(NamedTuple):
    config: Config
    data: ImageData
    source: WeightSource | None  # the weights to start from; None from scratch or when resuming


class Evaluation(NamedTuple):
    config: Config
    data: ImageData
    source: WeightSource


def resolve_training(config: Config, group: ProcessGroup) -> Training:
    """Add the settings of the resumed run or of the starting weights, and then of the data."""
    saved = resuming.read_saved_settings(config, APP)  # empty unless the run resumes
    config = _apply_cpu_defaults(config, group)
    # A resumed run does not read its starting weights again, so it restores their settings too.
    config = resuming.restore_settings(config, saved, (*NETWORK, *PREPROCESSING))

    source = None if saved else weight_loader.load(config, group.info)
    if source:
        if source.is_export:
            raise UsageError(
                f"{source.path} is an export. Training starts from a run or a checkpoint."
            )
        config = _adopt_network_settings(config, source)
    parent = source.manifest if source else None
    if saved:
        config = _drop_unusable_residual_units(config, group)
        config = _resume_amp_on_old_gpus(config, group)
    backends.require(config, group)

    config = sources.resolve_data_folder(config)
    data = classification.load_for_training(config, group, parent, scoring=config.is_evaluated)
    config, data = _plan_fine_tuning(config, group, data, saved, source)
    config = _drop_harmful_augmentations(config, group, data, saved)

    # NVIDIA's reference resumes with --from-checkpoint. Here the run's own checkpoint has that job.
    if saved:
        if config.from_checkpoint:
            group.info(f"{config.out} has its own checkpoints, so --from-checkpoint is not read.")
        config = settings.overrule(
            config, checkpoint=settings.pick(saved, _FROM_CHECKPOINT_SETTINGS)
        )
    config = sizing.resolve_replicas(config, saved, group.size)
    return Training(config, data, source)


def _drop_unusable_residual_units(config: Config, group: ProcessGroup) -> Config:
    """Let a run resume without --fuse-resunit, if it has moved to a device that lacks the units."""
    obstacle = config.fuse_resunit and backends.find_obstacle("resunit", config, group)
    if not obstacle:
        return config
    group.info(f"Unused: --fuse-resunit, which {obstacle}. The run resumes without it.")
    return settings.overrule(config, fallback={"fuse_resunit": False})


def _resume_amp_on_old_gpus(config: Config, group: ProcessGroup) -> Config:
    """Let a run with --amp resume on GPUs before Volta, without the operators that need float16."""
    obstacle = config.amp and devices.explain_no_float16(config.nproc)
    if not obstacle:
        return config
    group.info(f"{obstacle}. The run resumes in float32.")
    return settings.resolve(config, fallback={"backend": "static"})


def _plan_fine_tuning(
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    saved: Mapping[str, Any],
    source: WeightSource | None,
) -> tuple[Config, ImageData]:
    """Inherit from the starting weights' run, and fit epochs, crops and flips to the data.

    Some training images may come back held out, to tell later whether the fine-tuning has beaten
    a classifier that was fitted alone.

    `saved` has the stored settings of a run that resumes, and is empty for a new run. `source` is a
    new run's starting weights, if it has any.
    """
    is_transfer = config.freeze_backbone  # as the user asked, before anything is inherited
    flag_checks.check_class_limit(config, len(data.classes))

    frozen_settings: tuple[str, ...] = inheritance.FROZEN
    if not config.asp:  # a wholly frozen backbone would leave --asp nothing to prune
        frozen_settings += ("freeze_backbone",)
    parent = source.manifest if source else None
    inherited = inheritance.offer_inherited(config, saved, parent, _CROP_SETTINGS, frozen_settings)
    config = settings.resolve(config, **inherited)
    config = settings.resolve(config, **plan.offer_plan(config, len(data.train), saved))

    # --budget has the settings planned from the data.
    has_budget = config.budget is not None
    if (has_budget or is_transfer) and settings.get_starting_weights(config):
        # If crops do harm, a planned run trains at the full image size.
        if_uncropped = {"train_size": config.image_size} if has_budget else {}
        create_extractor = partial(_create_extractor, group, source)
        # The starting weights' features show which flips and crops keep the images' classes.
        offers, data = views.offer_views(config, group, data, saved, create_extractor, if_uncropped)
        config = settings.resolve(config, **offers)
    return config, probe_guard.hold_out_if_needed(config, data)


def _create_extractor(
    group: ProcessGroup, source: WeightSource | None, config: Config
) -> FeatureExtractor:
    """Return the function that computes images' features with the starting weights."""
    assert source, "only a new run asks for features, and then it has starting weights"
    weights = weight_loader.fit_input_channels(config, source.weights)
    network = resnet.create(config, source.output_count or _PLACEHOLDER_CLASSES, weights)
    precision.cast_network(config, network)
    log = Log(active=group.is_main)
    return probe.create_extractor(config, group, network, Loader(config, group), log)


def _drop_harmful_augmentations(
    config: Config, group: ProcessGroup, data: ImageData, saved: Mapping[str, Any]
) -> Config:
    """Switch off mirroring or cropping if it would turn images of one class into another's."""
    candidates = [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    harmful = augmentation_check.find_harmful(config, group, data.train, saved, candidates)
    # `offers` yield to values from stronger origins, and `overrides` replace any value.
    config = settings.resolve(config, **harmful.offers)
    return settings.overrule(config, **harmful.overrides)


def resolve_export_scoring(config: Config) -> Config:
    """Return a training's config for running its export, which takes only float32 images."""
    return replace(config, amp=False, dali_output_fp16=False)


def resolve_export(config: Config, warn: Callable[[str], None]) -> tuple[Config, WeightSource]:
    """Load the named weights, and add the settings that they were trained with."""
    source = weight_loader.load_with_classifier(config, warn)
    return _adopt_trained_form(config, source), source


def resolve_prediction(config: Config, group: ProcessGroup) -> tuple[Config, WeightSource]:
    """Load the named weights, and add their settings and a batch size that suits the device."""
    config = _apply_cpu_defaults(config, group, batch_size=16)
    return resolve_export(config, group.info)


def resolve_evaluation(config: Config, group: ProcessGroup) -> Evaluation:
    """Load the named weights with their settings, and the images to score them on.

    Those are the named data, or else the data of the run that trained the weights.
    """
    config, source = resolve_prediction(config, group)
    config, data = sources.load_for_evaluation(
        config, group, source.path, source.manifest, source.output_count
    )
    return Evaluation(config, data, source)


@contextmanager
def resolve_benchmark(config: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield the config and a description of its data, which may last only for the `with` block."""
    config = _apply_cpu_defaults(
        config, group, batch_size=8, benchmark_steps=12, benchmark_warmup_steps=2
    )
    backends.require(config, group)
    with sources.provide_benchmark_data(config, group.size) as (config, description):
        yield config, description


def resolve_timed_scope(config: Config, group: ProcessGroup) -> tuple[Config, WeightSource | None]:
    """Return the config and any named weights for --benchmark, which times training or evaluation.

    Each rank is one replica there, so a step is one batch on each rank.
    """
    source = weight_loader.load(config, group.info)
    # A training may choose --qat itself, but an evaluation takes it from the weights.
    if source and config.run_scope == "train_only":
        config = _adopt_network_settings(config, source)
    elif source:
        config = _adopt_trained_form(config, source)
    if config.run_scope == "train_only":
        backends.require(config, group)
    config = _apply_cpu_defaults(config, group)
    config = sources.resolve_data_folder(config)
    return replace(config, replicas=group.size), source


def resolve_serving(
    config: ConfigT, group: ProcessGroup, source: WeightSource, *, reads_images: bool
) -> ConfigT:
    """Settle the inference command, whose images are by default those of the export's run.

    `source` is the export. `reads_images` is false if the command times random inputs.
    """
    config = _adopt_network_settings(config, source)
    config = _apply_cpu_defaults(
        config, group, batch_size=16, benchmark_steps=24, benchmark_warmup_steps=2
    )
    if not reads_images:
        return config
    is_in_run = (source.path.parent / run_folder.CONFIG).exists()
    if not (config.data or config.dataset or is_in_run):
        config = settings.resolve(config, fallback={"data": "/imagenet"})  # as NVIDIA's reference
    return sources.resolve_data_of_run(config, source.path, source.manifest)


def _apply_cpu_defaults(config: ConfigT, group: ProcessGroup, **cpu_defaults: int) -> ConfigT:
    """On a CPU, return the config with fewer loader threads and with the `cpu_defaults`.

    The usual defaults are meant for an 80 GB GPU. Values from flags or a recipe stay as they are.
    """
    if group.has_gpu:
        return config
    threads = 1 + machine.count_cores() // _CORES_PER_LOADER_THREAD
    return settings.resolve(config, fallback={"dali_num_threads": threads, **cpu_defaults})


def _adopt_network_settings(config: ConfigT, source: WeightSource) -> ConfigT:
    """Add the weights' network and preprocessing, and refuse flags that the weights cannot meet."""
    stored: dict[str, Any] = {"model": source.architecture}
    if source.manifest:
        stored |= source.manifest.network
        stored |= source.manifest.preprocessing
    config = settings.resolve(config, weights=stored)
    if config.model != source.architecture:
        raise UsageError(
            f"{source.path} holds a {source.architecture}, not a {config.model}. "
            f"Pass --model {source.architecture}, or give other weights."
        )
    if source.is_export:  # its graph is fixed
        config = settings.overrule(config, weights={"data_layout": stored["data_layout"]})
        if list(config.image_shape) != stored["image_shape"]:
            raise UsageError(f"{source.path} takes only {stored['image_shape']}. Use a checkpoint.")
    return config


def _adopt_trained_form(config: Config, source: WeightSource) -> Config:
    """Add the weights' network and preprocessing, and set --qat as they were trained.

    Only weights from quantisation-aware training (--qat) have `weight_bits`.
    """
    if config.qat and not source.weight_bits:
        raise UsageError(f"{source.path} was not trained with --qat. Give a run that was.")
    config = _adopt_network_settings(config, source)
    quantisation = {
        "qat": bool(source.weight_bits),
        "weight_bits": source.weight_bits or Config.weight_bits,
    }
    return settings.overrule(config, weights=quantisation)
