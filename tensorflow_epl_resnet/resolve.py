"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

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
from common.logging import Log
from common.run import resuming
from tensorflow_epl_resnet import APP
from tensorflow_epl_resnet.config import NETWORK, PREPROCESSING, Config
from tensorflow_epl_resnet.deploy import hub_weights, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import epoch
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards

Start = Checkpoint | hub_weights.Arrays | None


def copies(config: Config, group: ProcessGroup) -> int:
    """Return how many copies of the network the workers hold."""
    if group.size % config.stages:
        raise UsageError(
            f"{config.stages} stages need --nproc {config.stages}, or a multiple of it."
        )
    return group.size // config.stages


def for_training(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Start]:
    """Return the config, the data and, unless the run resumes, the weights to start from."""
    own = resuming.read_saved_settings(config, APP)
    config = resuming.restore_settings(config, own, (*NETWORK, *PREPROCESSING))
    start: Start = None
    if config.checkpoint and not own:
        config, start = for_inference(config, group.info)
        if weight_loader.is_export(start):
            raise UsageError(f"{start.folder} is an export. Training starts from a checkpoint.")
    elif config.pretrained and not own:
        model, start = hub_weights.read(fetch_pretrained(config.pretrained))
        stored = {"model": model, "resnet_version": "torchvision"}
        config = _with_weights(config, stored, config.pretrained)
    config, parent = (
        sources.resolve_data_folder(config),
        start.manifest if isinstance(start, Checkpoint) else None,
    )
    data = classification.load_for_training(config, group, parent)

    def extractor(planned: Config) -> FeatureExtractor:
        backbone = resnet.in_float32(planned)
        if isinstance(start, Checkpoint):
            shards.restore(weight_loader.prefix(start), shards.weight_entries(backbone, None))
        elif start:
            hub_weights.load(backbone, start)
        return epoch.extractor(planned, group, backbone, Log(active=group.is_main))

    crops = ("train_size", "crop_scale")
    flag_checks.check_class_limit(config, len(data.classes))
    config = settings.resolve(config, **inheritance.offer_inherited(config, own, parent, crops))
    config = settings.resolve(config, **plan.offer_plan(config, len(data.train), own))
    if config.budget is not None and settings.get_starting_weights(config):
        uncropped = {"train_size": config.image_size}
        offers, data = views.offer_views(config, group, data, own, extractor, uncropped)
        config = settings.resolve(config, **offers)
    data = probe_guard.hold_out_if_needed(config, data)
    augmentations = [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    harmful = augmentation_check.find_harmful(config, group, data.train, own, augmentations)
    config = settings.resolve(config, **harmful.offers)
    config = settings.overrule(config, **harmful.overrides)
    return sizing.resolve_replicas(config, own, copies(config, group)), data, start


def for_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Checkpoint]:
    source = weight_loader.load(config, warn)
    stored = source.manifest.network | source.manifest.preprocessing
    return _with_weights(config, stored, source.folder), source


def for_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Checkpoint]:
    config, source = for_inference(config, group.info)
    weights, outputs = weight_loader.prefix(source), len(source.manifest.classes)
    config, data = sources.load_for_evaluation(config, group, weights, source.manifest, outputs)
    return config, data, source


def for_row(config: Config, group: ProcessGroup) -> Config:
    """Return the config of one row of benchmark --compare."""
    warm_up = max(config.benchmark_warmup_steps, 1)
    return replace(
        config, replicas=copies(config, group), amp_debug_log=False, benchmark_warmup_steps=warm_up
    )


def _with_weights(config: Config, stored: dict[str, Any], origin: object) -> Config:
    config = settings.resolve(config, weights=stored)
    for name in NETWORK:
        if getattr(config, name) != stored[name]:
            raise UsageError(
                f"{origin} holds a {stored['model']} in {stored['resnet_version']}'s form. "
                f"Pass {settings.flag(name)} {stored[name]}, or give other weights."
            )
    return config
