"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.resolve` takes values under the name of their
origin, and keeps a setting's value if its origin is stronger; `settings.ORIGINS` has the order.
`settings.overrule` sets a value whatever its origin was.

`saved` are the settings of the run in --out, or {} if it is new. `source` are the weights that a
flag names.

The *search* is the training that chooses a level for each low-bit weight.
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
from common.images.tuning import augmentation_check, inheritance, linear_probe, plan, views
from common.images.tuning.label_loss import Candidate
from common.run import resuming
from mindspore_slb import APP
from mindspore_slb.config import (
    FLOAT,
    FLOAT_FOLDER,
    NETWORK,
    NO_BOOST,
    PREPROCESSING,
    Config,
    choose_search_defaults,
)
from mindspore_slb.dataloading import cifar, splits
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.deploy import weight_loader
from mindspore_slb.deploy.saved_weights import SavedWeights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine import transfer

_MAX_FROZEN_STAGES = 2  # ResNet-18's last stage alone gains nothing over the linear probe
_MIN_REDUCED_SIDE = 160  # pixels; the plan trains on no smaller crops than these


def resolve_training(
    config: Config, group: ProcessGroup
) -> tuple[Config, ImageData, SavedWeights | None]:
    """Settle a training's settings. Return them, the data, and any weights to start from."""
    saved = resuming.read_saved_settings(config, APP)
    config = sources.resolve_data_folder(config, splits.locate)
    config, source = _resolve_starting_point(config, saved, group)
    # A run that resumes keeps the name of its checkpoints' folder, whatever the flags say.
    config = settings.overrule(config, checkpoint=settings.pick(saved, ["checkpoint_path"]))
    config = _resolve_transforms(config)
    config = sizing.resolve_replicas(config, saved, group.size)
    # `replicas` is the number of batches in a step. With fewer ranks, gradients are accumulated.
    if config.boost_mode != NO_BOOST and config.replicas != group.size:
        raise UsageError(
            f"--boost-mode cannot accumulate gradients. Pass --nproc {config.replicas}."
        )
    data = _load_training_data(config, group, source)
    if source and config.pretrained:
        config = _resolve_plan(config, data, saved)
        _check_classifier_can_be_fitted(config, source, data)
        config, data = _resolve_views(config, group, data, source, saved)
    config = _resolve_augmentation(config, group, data, saved)
    return config, data, source


def resolve_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, SavedWeights]:
    """Load the named weights without their training state, and take their settings."""
    source = weight_loader.load(config, warn)
    config = _resolve_network(config, source)
    return config, replace(source, arrays=source.inference_weights)


def resolve_evaluation(
    config: Config, group: ProcessGroup
) -> tuple[Config, ImageData, SavedWeights]:
    """Return the config, the data and the weights to score."""
    config, source = resolve_inference(config, group.info)
    config, data = splits.load_for_evaluation(
        config, group, source.path, source.manifest, source.output_count
    )
    return _resolve_transforms(config), data, source


@contextmanager
def resolve_benchmark(config: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield a benchmark's config, and a description of its data for the log.

    The data may be temporary files, which last only until the `with` block ends.
    """
    with sources.provide_benchmark_data(config, group.size) as (config, data_description):
        yield _resolve_transforms(config), data_description


def resolve_float_stage(config: Config) -> Config:
    """Return the config of the fine-tuning that a search starts from, which is a run of its own."""
    assert config.out and config.float_epochs
    # The settings of the search go back to their defaults, since a float network has none.
    search_defaults = {
        name: getattr(Config, name)
        for name, rule in settings.get_rules(Config).items()
        if rule.group in ("search", "form")
    }
    return replace(
        config,
        **search_defaults,
        quant_type=FLOAT,
        epochs=config.float_epochs,
        out=config.out / FLOAT_FOLDER,
        expected=None,
    )


def is_ready_for_search(config: Config, source: SavedWeights, data: ImageData) -> bool:
    """Return whether a low-bit search can start from these float weights without fine-tuning.

    That is so if they have the data's classes, and --filter-weight asks for no new classifier.
    """
    has_same_classes = sorted(source.classes) == sorted(data.classes)
    return has_same_classes and not config.filter_weight and not config.is_float


def require_transforms(config: Config, source: SavedWeights) -> None:
    """Refuse weights whose preprocessing is unknown.

    Only commands without a data set need this. The others decide --transforms auto by their data.
    """
    if config.transforms == "auto":
        raise UsageError(
            f"{source.path} is away from its manifest, which has the preprocessing. "
            "Give its folder, or the --recipe that trained it."
        )


def _resolve_starting_point(
    config: Config, saved: dict[str, Any], group: ProcessGroup
) -> tuple[Config, SavedWeights | None]:
    """Load the weights that a training starts from, if any, and take the settings that they fix.

    A run that resumes reads --pretrained again, since it needs those weights throughout. It reads
    no others, and takes its own settings instead.
    """
    if config.pretrained:
        source = weight_loader.load_pretrained(config)
        config = resuming.restore_settings(config, saved, sources.SPLIT_SETTINGS)
        config = _resolve_network(config, source, takes_quant_type=False)
        # The images are decoded as those of the float weights were.
        return settings.resolve(config, weights=source.export_part.reading or {}), source
    if settings.get_starting_weights(config) and not saved:
        source = weight_loader.load(config, group.info)
        return _resolve_warm_start(config, source), source
    # A new run from scratch has nothing to restore. FROZEN names the settings that freeze layers.
    names = (*NETWORK, *PREPROCESSING, "search", *inheritance.FROZEN)
    config = resuming.restore_settings(config, saved, names)
    return settings.resolve(config, fallback=choose_search_defaults(config)), None


def _resolve_network(
    config: Config, source: SavedWeights, *, takes_quant_type: bool = True
) -> Config:
    """Return the config with the network and the preprocessing that the weights were made with.

    A flag that asks for another network is refused. If `takes_quant_type` is false, --quant-type is
    left alone and may differ from the weights', as when float weights are to be quantised.
    """
    network = weight_loader.identify_network(source)._asdict()
    if not takes_quant_type:
        del network["quant_type"]
    preprocessing = source.manifest.preprocessing if source.manifest else {}
    stored = network | settings.pick(preprocessing, PREPROCESSING)
    config = settings.resolve(config, weights=stored)
    if config.transforms == "auto":  # even if a flag or the recipe says so
        config = settings.overrule(config, weights=settings.pick(stored, ["transforms"]))
    for name, stored_value in network.items():
        requested_value = getattr(config, name)
        if requested_value == stored_value:
            continue
        alternative = "give other weights"
        if stored_value == FLOAT and not config.pretrained:
            alternative = "train with --pretrained to quantise it"
        raise UsageError(
            f"{source.path} holds a {stored_value} network, not {requested_value}. Pass "
            f"{settings.flag(name)} {stored_value}, or {alternative}."
        )
    return config


def _resolve_warm_start(config: Config, source: SavedWeights) -> Config:
    """Return the config of a training that starts from the weights of another run.

    It takes that run's network and preprocessing. A float network also inherits which layers are
    frozen, and a low-bit one the form of its search, scores or latent.
    """
    config = _resolve_network(config, source)
    if config.is_float:
        parent_settings = source.manifest.settings if source.manifest else {}
        return settings.resolve(config, parent=settings.pick(parent_settings, inheritance.FROZEN))
    search = "latent" if "conv1.latent" in source.arrays else "scores"
    config = settings.resolve(config, weights={"search": search})
    config = settings.resolve(config, fallback=choose_search_defaults(config))
    if config.search != search and not source.is_packed:  # a packed file is refused later
        raise UsageError(f"{source.path} is of another search. Pass --search {search}.")
    if search == "latent" and config.optimizer != "AdamW":
        raise UsageError(f"{source.path} is of a latent search. Pass --optimizer AdamW.")
    return config


def _resolve_transforms(config: Config) -> Config:
    """Decide --transforms auto by the kind of data."""
    if config.transforms != "auto":
        return config
    choice = {"transforms": "cifar10" if cifar.has_cifar_files(config.data) else "imagenet"}
    # `expected` is the score that the recipe promises, with the settings for which it holds.
    expected = config.expected
    if expected and expected.settings["transforms"] == "auto":
        # Those settings get the choice too, or the run would seem to depart from its recipe.
        config = replace(config, expected=replace(expected, settings=expected.settings | choice))
    return settings.overrule(config, plan=choice)


def _load_training_data(
    config: Config, group: ProcessGroup, source: SavedWeights | None
) -> ImageData:
    """Load the data, split and decoded as it was for the teacher or else for the starting weights.

    The images that a teacher has been trained on count as seen, and so are never scored.
    """
    if not config.teacher:
        return splits.load_for_training(config, group, source.manifest if source else None)
    # Only the teacher's training images are kept from scoring, so `source` must not list any.
    if source and seen.read_for_weights(source.path):
        raise UsageError("with --teacher, --pretrained takes the hub's weights or a lone file.")
    export = checkpoints.open_export(config.teacher)
    as_if_from_teacher = replace(config, pretrained=str(export.folder))
    data = splits.load_for_training(as_if_from_teacher, group, export.manifest)
    Teacher(export.folder, data.classes)  # refuses one that does not fit, before any work is done
    return data


def _resolve_plan(config: Config, data: ImageData, saved: dict[str, Any]) -> Config:
    """Plan a training under --pretrained from the size of the data.

    Without --budget, only the float epochs are planned. A run that resumes keeps its first plan.

    --budget is a factor on the usual number of epochs. The *float epochs* are those of the
    fine-tuning that comes before the search for low-bit weights.
    """
    budget = 1 if config.budget is None else config.budget
    usual = plan.choose_for_size(len(data.train), config.eval_image_size, budget)
    planned = {"float_epochs": usual["epochs"]}
    if config.budget is not None:
        side = config.eval_image_size
        if config.transforms == "imagenet":  # only random crops make up for a smaller size
            # `train_size` is the side of training crops that are smaller than the test's, for
            # speed.
            side = max(usual["train_size"], min(side, _MIN_REDUCED_SIDE))
        planned |= settings.pick(usual, ("epochs", "eval_interval", "batch_size", "keep_probe"))
        planned["frozen_stages"] = min(usual["frozen_stages"], _MAX_FROZEN_STAGES)
        planned["image_size"] = side
        planned["crop_fraction"] = 1  # the test crop spans the image's whole shorter side
    return settings.resolve(config, checkpoint=settings.pick(saved, planned), plan=planned)


def _check_classifier_can_be_fitted(config: Config, source: SavedWeights, data: ImageData) -> None:
    """Refuse float weights that would have to be fine-tuned on this data, and cannot be."""
    if is_ready_for_search(config, source, data):
        return
    limit = linear_probe.MAX_CLASSES
    if len(data.classes) > limit:
        raise UsageError(f"--pretrained has a limit of {limit} new classes: {len(data.classes)}.")
    # An export may have batch normalisation folded into its convolutions, without statistics.
    if source.is_bn_folded and not config.freeze_bn:
        raise UsageError(f"{source.path} has no statistics of its own to train. Pass --freeze-bn.")


def _resolve_views(
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    source: SavedWeights,
    saved: dict[str, Any],
) -> tuple[Config, ImageData]:
    """Under --budget, choose how images are cropped and flipped, by trying the float weights.

    It returns the config with that choice, and the data, which now also holds the features that
    were computed for the trial.
    """
    if config.budget is None or config.transforms != "imagenet":
        return config, data
    build_extractor = partial(transfer.build_feature_extractor, group=group, weights=source.arrays)
    # If random crops turn out to do harm, training takes the size of the test.
    without_crops = {"image_size": config.eval_image_size}
    offers, data = views.offer_views(config, group, data, saved, build_extractor, without_crops)
    return settings.resolve(config, **offers), data


def _resolve_augmentation(
    config: Config, group: ProcessGroup, data: ImageData, saved: dict[str, Any]
) -> Config:
    """Turn off flips and crops that would destroy the labels. A resumed run keeps its choice."""
    assert config.out
    if not saved:  # it may have been stopped in its float stage, which has made the choice
        saved = resuming.read_saved_settings(replace(config, out=config.out / FLOAT_FOLDER), APP)
    candidates = _list_augmentations(config)
    harmful = augmentation_check.find_harmful(config, group, data.train, saved, candidates)
    # Both are keyed by origin. `offers` give way to stronger origins, and `overrides` do not.
    config = settings.resolve(config, **harmful.offers)
    return settings.overrule(config, **harmful.overrides)


def _list_augmentations(config: Config) -> list[Candidate]:
    """Return the augmentations that may destroy the labels."""
    if config.transforms == "imagenet":
        return [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    if cifar.has_cifar_files(config.data):
        return []  # CIFAR-10's own files keep the published transforms
    return [augmentation_check.MIRROR]
