"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
This module does not import TensorFlow, since the launcher uses it too.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from common import settings
from common.checkpoints import Checkpoint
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
from common.images.tuning.pretrained import fetch_pretrained
from common.run import resuming
from tensorflow_epl_resnet import APP
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import torchvision_weights, weight_loader
from tensorflow_epl_resnet.deploy.manifest_part import (
    NETWORK_SETTINGS,
    PREPROCESSING_SETTINGS,
    Network,
    Preprocessing,
    WeightsPart,
)
from tensorflow_epl_resnet.distributed import devices, launch

if TYPE_CHECKING:
    from tensorflow_epl_resnet.distributed.process_group import ProcessGroup

# Another run's checkpoint, pretrained weights, or None for a run that resumes or starts at random.
InitialWeights = Checkpoint | torchvision_weights.StateDict | None
ExtractorFactory = Callable[[Config, "ProcessGroup", InitialWeights], FeatureExtractor]

_CROP_SETTINGS = ("train_size", "crop_scale")


class ResolvedTraining(NamedTuple):
    config: Config
    data: ImageData
    initial_weights: InitialWeights


class ResolvedEvaluation(NamedTuple):
    config: Config
    data: ImageData
    source: Checkpoint


def resolve_worker_count(config: Config) -> Config:
    """Return the config with a training's number of workers, --nproc, before any of them starts."""
    return sizing.resolve_nproc(
        config,
        resuming.read_saved_settings(config, APP),
        devices.count_gpus,
        is_rank=launch.is_worker(),
        processes_per_replica=config.stages,
    )


def resolve_device(command: str, config: Config) -> Config:
    """Return the config by which the process chooses its device. An export is made on the CPU."""
    return replace(config, device="cpu") if command == "export" else config


def resolve_training(
    config: Config, group: "ProcessGroup", make_extractor: ExtractorFactory
) -> ResolvedTraining:
    """Settle a training's settings, and load its data and the weights that it starts from.

    `make_extractor` gives those weights' features, from which --budget chooses the augmentation.

    A function named `offer_...` returns values for settings under the names of their origins, and
    `settings.resolve` takes each unless the setting has a value from a stronger origin.
    """
    saved_settings = resuming.read_saved_settings(config, APP)  # empty unless the run resumes
    stored_with_weights = (*NETWORK_SETTINGS, *PREPROCESSING_SETTINGS)
    config = resuming.restore_settings(config, saved_settings, stored_with_weights)
    initial_weights: InitialWeights = None
    if not saved_settings:
        config, initial_weights = _resolve_initial_weights(config, group.info)
    # The manifest of the run that this one starts from, which passes some of its settings on.
    parent = initial_weights.manifest if isinstance(initial_weights, Checkpoint) else None

    config = sources.resolve_data_folder(config)
    data = classification.load_for_training(config, group, parent)
    flag_checks.check_class_limit(config, len(data.classes))

    inherited = inheritance.offer_inherited(config, saved_settings, parent, _CROP_SETTINGS)
    config = settings.resolve(config, **inherited)
    config = settings.resolve(config, **plan.offer_plan(config, len(data.train), saved_settings))
    if config.budget is not None and settings.get_starting_weights(config):

        def make_initial_extractor(candidate: Config) -> FeatureExtractor:
            return make_extractor(candidate, group, initial_weights)

        uncropped = {"train_size": config.image_size}
        offers, data = views.offer_views(
            config, group, data, saved_settings, make_initial_extractor, uncropped
        )
        config = settings.resolve(config, **offers)
    data = probe_guard.hold_out_if_needed(config, data)
    config = _turn_off_harmful_augmentation(config, group, data, saved_settings)
    config = sizing.resolve_replicas(config, saved_settings, _count_copies(config, group))
    return ResolvedTraining(config, data, initial_weights)


def resolve_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Checkpoint]:
    """Find the weights of --checkpoint, and take the settings that they were stored with."""
    source = weight_loader.find_weights(config, warn)
    stored = source.manifest.read_part(WeightsPart)
    config = _adopt_settings(config, source.folder, stored.network, stored.preprocessing)
    return config, source


def resolve_evaluation(config: Config, group: "ProcessGroup") -> ResolvedEvaluation:
    """Like `resolve_inference`, and also load the images to score."""
    config, source = resolve_inference(config, group.info)
    manifest = source.manifest
    config, data = sources.load_for_evaluation(
        config, group, weight_loader.get_prefix(source), manifest, len(manifest.classes)
    )
    return ResolvedEvaluation(config, data, source)


def resolve_comparison_row(config: Config, group: "ProcessGroup") -> Config:
    """Return the config of one row of benchmark --compare, with one batch for each network copy."""
    return replace(
        config,
        replicas=_count_copies(config, group),
        amp_debug_log=False,  # it would print into the table
        benchmark_warmup_steps=max(config.benchmark_warmup_steps, 1),  # the first step traces
    )


def _resolve_initial_weights(
    config: Config, warn: Callable[[str], None]
) -> tuple[Config, InitialWeights]:
    """Read what --checkpoint or --pretrained names, and take the settings that come with it."""
    if config.checkpoint:
        config, source = resolve_inference(config, warn)
        if source.manifest.is_export:
            raise UsageError(f"{source.folder} is an export. Training starts from a checkpoint.")
        return config, source
    if config.pretrained:
        model, state_dict = torchvision_weights.read(fetch_pretrained(config.pretrained))
        network = Network(model, resnet_version="torchvision")
        return _adopt_settings(config, config.pretrained, network), state_dict
    return config, None


def _adopt_settings(
    config: Config,
    weights_name: object,
    network: Network,
    preprocessing: Preprocessing | None = None,
) -> Config:
    """Return the config with the `network` and `preprocessing` that some weights were made with.

    A flag that asks for another network is refused, and `weights_name` is for that message.
    """
    offered = asdict(network)
    if preprocessing:
        offered |= asdict(preprocessing)
    config = settings.resolve(config, weights=offered)
    for name, value in asdict(network).items():
        if getattr(config, name) != value:
            raise UsageError(
                f"{weights_name} holds a {network.model} in {network.resnet_version}'s form. "
                f"Pass {settings.flag(name)} {value}, or give other weights."
            )
    return config


def _turn_off_harmful_augmentation(
    config: Config, group: "ProcessGroup", data: ImageData, saved_settings: Mapping[str, Any]
) -> Config:
    """Turn off mirroring and cropping where the training images show that they change a label."""
    candidates = [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    harmful = augmentation_check.find_harmful(config, group, data.train, saved_settings, candidates)
    config = settings.resolve(config, **harmful.offers)
    return settings.overrule(config, **harmful.overrides)


def _count_copies(config: Config, group: "ProcessGroup") -> int:
    """Return how many copies of the network the workers hold, at one worker for each stage."""
    if group.size % config.stages:
        raise UsageError(
            f"{config.stages} stages need --nproc {config.stages}, or a multiple of it."
        )
    return group.size // config.stages
