"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from common import checkpoints, settings
from common.data import seen
from common.distributed import sizing
from common.errors import UsageError
from common.images import sources
from common.images.splits import ImageData
from common.images.tuning import (
    augmentation_check,
    inheritance,
    linear_probe,
    plan,
    views,
)
from common.images.tuning.label_loss import Candidate
from common.run import resuming
from mindspore_slb import APP
from mindspore_slb.config import FLOAT, NETWORK, PREPROCESSING, Config, with_defaults
from mindspore_slb.dataloading import cifar, splits
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.deploy import weight_loader
from mindspore_slb.deploy.weight_loader import Weights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine import transfer

FLOAT_FOLDER = "float"
_MOST_FROZEN = 2  # ResNet-18's last stage alone gains nothing over the linear probe
_SMALLEST_REDUCED_SIDE = 160


def for_training(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights | None]:
    """Return the config, the data and the weights to start from.

    A run that resumes reads --pretrained again, for its teacher, and no other weights.
    """
    own, source = resuming.read_saved_settings(config, APP), None
    config = sources.resolve_data_folder(config, splits.locate)
    if config.pretrained:
        source = weight_loader.load_pretrained(config)
        config = _with_float_weights(
            resuming.restore_settings(config, own, sources.SPLIT_SETTINGS), source
        )
    elif settings.get_starting_weights(config) and not own:
        source = weight_loader.load(config, group.info)
        config = _with_parent(config, source)
    else:
        names = (*NETWORK, *PREPROCESSING, "search", *inheritance.FROZEN)
        config = with_defaults(resuming.restore_settings(config, own, names))
    config = settings.overrule(config, checkpoint=settings.pick(own, ["checkpoint_path"]))
    config = sizing.resolve_replicas(_with_transforms(config), own, group.size)
    if config.boost_mode != "O0" and config.replicas != group.size:
        raise UsageError(
            f"--boost-mode cannot accumulate gradients. Pass --nproc {config.replicas}."
        )
    data = _load(config, group, source)
    if source and config.pretrained:
        config = _planned(config, source, data, own)
        if config.budget is not None and config.transforms == "imagenet":
            extractor = partial(transfer.extractor, group=group, weights=source.arrays)
            uncropped = {"image_size": config.eval_image_size}
            offers, data = views.offer_views(config, group, data, own, extractor, uncropped)
            config = settings.resolve(config, **offers)
    augmentations = _augmentations(config)
    begun = own or _settings_of_float_stage(config)
    harmful = augmentation_check.find_harmful(config, group, data.train, begun, augmentations)
    config = settings.resolve(config, **harmful.offers)
    config = settings.overrule(config, **harmful.overrides)
    return config, data, source


def _settings_of_float_stage(config: Config) -> dict[str, Any]:
    """Return those of a run that was stopped before its search began, or {}."""
    assert config.out
    return resuming.read_saved_settings(replace(config, out=config.out / FLOAT_FOLDER), APP)


def _augmentations(config: Config) -> list[Candidate]:
    """Return what may destroy the labels. CIFAR-10's own files keep the reference's transforms."""
    if config.transforms == "imagenet":
        return [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    return [] if config.data and cifar.is_in(config.data) else [augmentation_check.MIRROR]


def _load(config: Config, group: ProcessGroup, source: Weights | None) -> ImageData:
    """What a teacher has seen counts as seen, and the data is read as the teacher read it."""
    if not config.teacher:
        return splits.load_for_training(config, group, manifest=source.manifest if source else None)
    if source and seen.of_weights(source.path):
        raise UsageError("with --teacher, --pretrained takes the hub's weights or a lone file.")
    export = checkpoints.open_export(config.teacher)
    as_parent = replace(config, pretrained=str(export.folder))
    data = splits.load_for_training(as_parent, group, manifest=export.manifest)
    Teacher(export.folder, data.classes)  # a misfit is refused before any work
    return data


def for_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    source = weight_loader.load(config, warn)
    return _with_weights(config, source), replace(source, arrays=source.weights)


def for_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights]:
    config, source = for_inference(config, group.info)
    config, data = splits.for_evaluation(
        config, group, source.path, source.manifest, source.outputs
    )
    return _with_transforms(config), data, source


@contextmanager
def for_benchmark(config: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield the config and a description of its data."""
    with sources.provide_benchmark_data(config, group.size) as (config, origin):
        yield _with_transforms(config), origin


def has_classes(config: Config, source: Weights, data: ImageData) -> bool:
    """Return whether a search can start from these weights without fine-tuning them."""
    is_same = sorted(source.classes) == sorted(data.classes)
    return is_same and not config.filter_weight and config.quant_type != FLOAT


def float_stage(config: Config) -> Config:
    """Return the fine-tuning that a search starts from, which is a run of its own."""
    assert config.out and config.float_epochs
    rules = settings.get_rules(Config).items()
    names = [name for name, rule in rules if rule.group in ("search", "form")]
    unused = {name: getattr(Config, name) for name in names}
    config = replace(config, **unused, epochs=config.float_epochs, out=config.out / FLOAT_FOLDER)
    return replace(config, quant_type=FLOAT, expected=None)


def require_transforms(config: Config, source: Weights) -> None:
    if config.transforms == "auto":
        raise UsageError(
            f"{source.path} is away from its manifest, which has the preprocessing. "
            "Give its folder, or the --recipe that trained it."
        )


def _with_transforms(config: Config) -> Config:
    """Decide --transforms auto by the kind of data."""
    if config.transforms != "auto":
        return config
    is_cifar = config.data is not None and cifar.is_in(config.data)
    chosen, expected = "cifar10" if is_cifar else "imagenet", config.expected
    if expected and expected.settings["transforms"] == "auto":  # so that this is no departure
        expected = replace(expected, settings=expected.settings | {"transforms": chosen})
    return settings.overrule(replace(config, expected=expected), plan={"transforms": chosen})


def _with_weights(config: Config, source: Weights, keep_quant_type: bool = False) -> Config:
    network = weight_loader.network_of(source)
    if keep_quant_type:
        del network["quant_type"]
    stored = network | settings.pick(
        (source.manifest.preprocessing if source.manifest else {}), PREPROCESSING
    )
    config = settings.resolve(config, weights=stored)
    if config.transforms == "auto":
        config = settings.overrule(config, weights=settings.pick(stored, ["transforms"]))
    for name, value in network.items():
        if getattr(config, name) != value:
            is_float = value == FLOAT and not config.pretrained
            raise UsageError(
                f"{source.path} holds a {value} network, not {getattr(config, name)}. Pass "
                f"{settings.flag(name)} {value}, or "
                + ("train with --pretrained to quantise it." if is_float else "give other weights.")
            )
    return config


def _with_parent(config: Config, source: Weights) -> Config:
    """Take a warm start's network, preprocessing, form of search and frozen layers."""
    config = _with_weights(config, source)
    if config.quant_type == FLOAT:
        frozen = settings.pick(
            (source.manifest.settings if source.manifest else {}), inheritance.FROZEN
        )
        return settings.resolve(config, parent=frozen)
    search = "latent" if "conv1.latent" in source.arrays else "scores"
    config = with_defaults(settings.resolve(config, weights={"search": search}))
    if config.search != search and not source.is_packed:
        raise UsageError(f"{source.path} is of another search. Pass --search {search}.")
    if search == "latent" and config.optimizer != "AdamW":
        raise UsageError(f"{source.path} is of a latent search. Pass --optimizer AdamW.")
    return config


def _with_float_weights(config: Config, source: Weights) -> Config:
    """Read the data as the float weights did."""
    config = _with_weights(config, source, keep_quant_type=True)
    return settings.resolve(config, weights=source.stored.get("reading") or {})


def _planned(config: Config, source: Weights, data: ImageData, own: dict[str, Any]) -> Config:
    """Plan a training under --pretrained. A run that resumes keeps what it began with."""
    side = config.eval_image_size
    usual = plan.choose_for_size(
        len(data.train), side, 1 if config.budget is None else config.budget
    )
    chosen = {"float_epochs": usual["epochs"]}
    if config.budget is not None:
        if config.transforms == "imagenet":  # only random crops make up for a smaller size
            side = max(usual["train_size"], min(side, _SMALLEST_REDUCED_SIDE))
        chosen |= settings.pick(usual, ("epochs", "eval_interval", "batch_size", "keep_probe"))
        chosen |= {"frozen_stages": min(usual["frozen_stages"], _MOST_FROZEN)}
        chosen |= {"image_size": side, "crop_fraction": 1}
    config = settings.resolve(config, checkpoint=settings.pick(own, chosen), plan=chosen)
    if has_classes(config, source, data):
        return config
    limit, is_folded = linear_probe.MAX_CLASSES, source.stored.get("is_folded")
    if len(data.classes) > limit:
        raise UsageError(f"--pretrained has a limit of {limit} new classes: {len(data.classes)}.")
    if is_folded and not config.freeze_bn:
        raise UsageError(f"{source.path} has no statistics of its own to train. Pass --freeze-bn.")
    return config
