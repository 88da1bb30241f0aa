"""The weights that --checkpoint or --pretrained name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.data import datasets
from common.errors import UsageError
from tensorflow_epl_resnet import APP
from tensorflow_epl_resnet.config import NETWORK, PREPROCESSING, Config
from tensorflow_epl_resnet.deploy import hub_weights

PREFIX = "model.ckpt"


def prefix(source: Checkpoint) -> Path:
    return source.folder / PREFIX


def is_export(source: Checkpoint) -> bool:
    return bool(source.manifest["kind"] == "export")


def load(config: Config, warn: Callable[[str], None]) -> tuple[Config, Checkpoint]:
    """The weights, and the configuration with their network and size where it left them open."""
    place = config.checkpoint
    assert place, "the arguments name weights for every command that needs them"
    source = checkpoints.find(place.parent if place.name == PREFIX else place, APP, warn)
    if source is None:
        raise UsageError(f"{place} holds no checkpoint. Check the path.")
    stored = source.manifest["network"] | source.manifest["preprocessing"]
    config = _adopt(config, {"resnet_version": "slim"} | stored, source.folder)
    return config, source


def load_pretrained(config: Config) -> tuple[Config, hub_weights.Arrays]:
    assert config.pretrained
    depth, arrays = hub_weights.read(datasets.pretrained_file(config.pretrained))
    stored = {"depth": depth, "resnet_version": "torchvision"}
    return _adopt(config, stored, config.pretrained), arrays


def _adopt(config: Config, stored: dict[str, Any], origin: object) -> Config:
    config = settings.inherit(config, stored, (*NETWORK, *PREPROCESSING))
    for name in NETWORK:
        if getattr(config, name) != stored[name]:
            raise UsageError(
                f"{origin} holds a ResNet-{stored['depth']} in {stored['resnet_version']}'s form. "
                f"Pass {settings.flag(name)} {stored[name]}, or give other weights."
            )
    return config
