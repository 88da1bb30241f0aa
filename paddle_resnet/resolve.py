"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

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
from paddle_resnet.config import NETWORK, PREPROCESSING, Config, Some
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import weight_loader
from paddle_resnet.deploy.weight_loader import Weights
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import precision, probe
from paddle_resnet.modeling import resnet

_CROPS = ("train_size", "crop_scale", "rand_crop_ratio")
_CONTINUING = ("from_checkpoint", "last_epoch_of_checkpoint")


def for_training(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights | None]:
    """Return the config, the data and, unless the run resumes, the weights to start from."""
    own = resuming.read_saved_settings(config, APP)
    config = resuming.restore_settings(on_device(config, group), own, (*NETWORK, *PREPROCESSING))
    source = None if own else weight_loader.load(config, group.info)
    parent = source.manifest if source else None
    if source and source.is_export:
        raise UsageError(f"{source.path} is an export. Training starts from a run or a checkpoint.")
    if source:
        config = with_weights(config, source)
    config, is_scored = sources.resolve_data_folder(config), config.run_scope != "train_only"
    data = classification.load_for_training(config, group, parent, scoring=is_scored)
    # A wholly frozen backbone would leave --asp nothing to prune.
    frozen = inheritance.FROZEN if config.asp else (*inheritance.FROZEN, "freeze_backbone")

    def extractor(planned: Config) -> FeatureExtractor:
        assert source
        network = resnet.create(
            planned, source.outputs or 2, weight_loader.fit(planned, source.weights)
        )
        precision.cast_network(planned, network)
        log = Log(active=group.is_main)
        return probe.extractor(planned, group, network, Loader(planned, group), log)

    is_transfer = config.freeze_backbone
    flag_checks.check_class_limit(config, len(data.classes))
    config = settings.resolve(
        config, **inheritance.offer_inherited(config, own, parent, _CROPS, frozen)
    )
    config = settings.resolve(config, **plan.offer_plan(config, len(data.train), own))
    if (config.budget is not None or is_transfer) and settings.get_starting_weights(config):
        uncropped = {} if config.budget is None else {"train_size": config.image_size}
        offers, data = views.offer_views(config, group, data, own, extractor, uncropped)
        config = settings.resolve(config, **offers)
    data = probe_guard.hold_out_if_needed(config, data)
    augmentations = [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    harmful = augmentation_check.find_harmful(config, group, data.train, own, augmentations)
    config = settings.resolve(config, **harmful.offers)
    config = settings.overrule(config, **harmful.overrides)
    if own:  # the reference resumes with these flags; here the run's own checkpoint has that job
        if config.from_checkpoint:
            group.info(f"{config.out} has its own checkpoints, so --from-checkpoint is not read.")
        config = settings.overrule(config, checkpoint=settings.pick(own, _CONTINUING))
    return sizing.resolve_replicas(config, own, group.size), data, source


def for_export(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    source = weight_loader.require(config, warn)
    return _as_trained(config, source), source


def for_inference(config: Config, group: ProcessGroup) -> tuple[Config, Weights]:
    return for_export(on_device(config, group, batch_size=16), group.info)


def for_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights]:
    config, source = for_inference(config, group)
    config, data = sources.load_for_evaluation(
        config, group, source.path, source.manifest, source.outputs
    )
    return config, data, source


@contextmanager
def for_benchmark(config: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield the config and a description of its data."""
    config = on_device(config, group, batch_size=8, benchmark_steps=12, benchmark_warmup_steps=2)
    with sources.provide_benchmark_data(config, group.size) as found:
        yield found


def for_timed_scope(config: Config, group: ProcessGroup) -> tuple[Config, Weights | None]:
    if source := weight_loader.load(config, group.info):
        config = (with_weights if config.run_scope == "train_only" else _as_trained)(config, source)
    return replace(
        sources.resolve_data_folder(on_device(config, group)), replicas=group.size
    ), source


def for_serving(config: Some, group: ProcessGroup, source: Weights, reads_images: bool) -> Some:
    config = with_weights(config, source)
    config = on_device(config, group, batch_size=16, benchmark_steps=24, benchmark_warmup_steps=2)
    if not reads_images:
        return config
    if not (config.data or config.dataset or (source.path.parent / run_folder.CONFIG).exists()):
        config = settings.resolve(config, fallback={"data": "/imagenet"})  # the reference's
    return sources.resolve_data_of_run(config, source.path, source.manifest)


def on_device(config: Some, group: ProcessGroup, **on_a_cpu: int) -> Some:
    """Replace the reference's defaults, which are for an 80 GB GPU, with those for a CPU."""
    if group.gpu is not None:
        return config
    threads = (
        1 + machine.count_cores() // 8
    )  # the network needs the same cores, and takes far longer
    return settings.resolve(config, fallback={"dali_num_threads": threads, **on_a_cpu})


def with_weights(config: Some, source: Weights) -> Some:
    stored: dict[str, Any] = {"model": source.architecture}
    stored |= (source.manifest.network if source.manifest else {}) | (
        source.manifest.preprocessing if source.manifest else {}
    )
    config = settings.resolve(config, weights=stored)
    if source.is_export:  # its graph is fixed
        config = settings.overrule(config, weights={"data_layout": stored["data_layout"]})
    if config.model != source.architecture:
        raise UsageError(
            f"{source.path} holds a {source.architecture}, not a {config.model}. "
            f"Pass --model {source.architecture}, or give other weights."
        )
    if source.is_export and list(config.image_shape) != stored["image_shape"]:
        raise UsageError(f"{source.path} takes only {stored['image_shape']}. Use a checkpoint.")
    return config


def _as_trained(config: Config, source: Weights) -> Config:
    """Like `with_weights`, and also switch on quantisation if the weights were trained with it."""
    if config.qat and not source.weight_bits:
        raise UsageError(f"{source.path} was not trained with --qat. Give a run that was.")
    bits = {
        "qat": bool(source.weight_bits),
        "weight_bits": source.weight_bits or Config.weight_bits,
    }
    return settings.overrule(with_weights(config, source), weights=bits)
