"""The weights that --checkpoint names."""

from collections.abc import Callable
from pathlib import Path

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from tensorflow_epl_resnet import APP
from tensorflow_epl_resnet.config import NETWORK, PREPROCESSING, Config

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
    config = settings.inherit(config, stored, (*NETWORK, *PREPROCESSING))
    if config.depth != stored["depth"]:
        raise UsageError(
            f"{source.folder} holds a ResNet-{stored['depth']}. "
            f"Pass --depth {stored['depth']}, or give other weights."
        )
    return config, source
