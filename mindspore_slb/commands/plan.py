"""The settings of a training under --pretrained: from its weights, its data's size and --budget."""

from dataclasses import replace
from typing import Any

from common import checkpoints, settings
from common.checkpoints import revision_of
from common.data.image_folders import ImageData, was_divided
from common.data.pixels import stored_reading
from common.errors import UsageError
from common.tuning import linear_probe, plan
from mindspore_slb.config import FLOAT, Config
from mindspore_slb.deploy import weight_loader
from mindspore_slb.deploy.weight_loader import Weights

FLOAT_FOLDER = "float"
_MOST_FROZEN = 2  # ResNet-18's last stage alone gains nothing over the linear probe
_SMALLEST_REDUCED_SIDE = 160


def with_source(config: Config) -> tuple[Config, Weights]:
    """Load the float weights, and read the data as they did, so that none of it changes sides."""
    config = weight_loader.with_hub_name(config)
    source = weight_loader.load_pretrained(config)
    config = weight_loader.adopt(config, source, keep_quant_type=True)
    if not (manifest := source.manifest).get("classes"):
        return config, source
    reading = stored_reading(manifest.get("reading"), revision := revision_of(manifest))
    stored = vars(reading) | {
        "crop_fraction": Config.crop_fraction
    }  # the first release stored none
    config = settings.inherit(config, stored, stored)
    assert config.data
    held_out, table = manifest.get("held_out"), config.train_labels
    if held_out and was_divided(
        config.data, manifest["classes"], held_out, train_labels=table, revision=revision
    ):
        config = settings.inherit(config, held_out, ("val_fraction", "seed"))
    return config, source


def has_classes(config: Config, source: Weights, data: ImageData) -> bool:
    """Return whether a search can start from these weights without fine-tuning them."""
    is_same = sorted(source.manifest.get("classes", ())) == sorted(data.classes)
    return is_same and not config.filter_weight and config.quant_type != FLOAT


def complete(config: Config, source: Weights, data: ImageData) -> Config:
    """Fill in what is open. A run that resumes keeps what it began with."""
    assert config.out
    budget = 1 if config.budget is None else config.budget
    usual = plan.for_size(len(data.train), config.eval_image_size, budget)
    chosen: dict[str, Any] = {name: usual[name] for name in ("epochs", "eval_interval")}
    chosen |= {"float_epochs": usual["epochs"], "batch_size": usual["batch_size"]}
    chosen |= {"frozen_stages": min(usual["frozen_stages"], _MOST_FROZEN)}
    side = config.eval_image_size
    if config.transforms == "imagenet":  # only random crops make up for a smaller size
        side = max(usual["train_size"], min(side, _SMALLEST_REDUCED_SIDE))
    chosen |= {"train_image_size": side, "crop_fraction": 1}
    names = ["float_epochs"] if config.budget is None else [*chosen]
    own = checkpoints.newest_manifest(config.out).get("settings", {})
    config = settings.inherit(config, chosen | own, names)
    if has_classes(config, source, data):
        return config
    limit, is_folded = linear_probe.MAX_CLASSES, source.manifest.get("is_folded")
    if len(data.classes) > limit:
        raise UsageError(f"--pretrained has a limit of {limit} new classes: {len(data.classes)}.")
    if is_folded and not config.freeze_bn:
        raise UsageError(f"{source.path} has no statistics of its own to train. Pass --freeze-bn.")
    return config


def float_stage(config: Config) -> Config:
    """Return the fine-tuning that a search starts from, which is a run of its own."""
    assert config.out and config.float_epochs
    rules = settings.rules(Config).items()
    names = [name for name, rule in rules if rule.group in ("search", "form")]
    unused = {name: getattr(Config, name) for name in names}
    config = replace(config, **unused, epochs=config.float_epochs, out=config.out / FLOAT_FOLDER)
    return replace(config, quant_type=FLOAT, expected=None)


def describe(config: Config, source: Weights, data: ImageData) -> str:
    steps = []
    if not has_classes(config, source, data):
        steps.append("fit the classifier to features that are computed once")
        if epochs := (config if config.quant_type == FLOAT else float_stage(config)).epochs - 1:
            steps.append(f"fine-tune for {epochs} epochs with {config.frozen_stages} stages frozen")
    if config.quant_type != FLOAT:
        steps.append(f"fit {config.quant_type} weights layer by layer")
        steps += [f"search for {config.epochs - 1} epochs"] * (config.epochs > 1)
    return f"Plan for {len(data.train)} images, from {config.pretrained}: {', then '.join(steps)}."
