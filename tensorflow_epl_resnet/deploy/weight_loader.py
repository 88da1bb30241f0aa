"""The weights that --checkpoint names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import checkpoints
from common.checkpoints import Checkpoint
from common.deploy import inference
from common.errors import UsageError
from common.run.weights import start_manifest
from tensorflow_epl_resnet import APP
from tensorflow_epl_resnet.config import NETWORK, PREPROCESSING, Config

PREFIX = "model.ckpt"


def prefix(source: Checkpoint) -> Path:
    return source.folder / PREFIX


def is_export(source: Checkpoint) -> bool:
    return bool(source.manifest.is_export)


def load(config: Config, warn: Callable[[str], None]) -> Checkpoint:
    place = config.checkpoint
    assert place, "the arguments name weights for every command that needs them"
    source = checkpoints.find(place.parent if place.name == PREFIX else place, APP, warn)
    if source is None:
        raise UsageError(f"{place} holds no checkpoint. Check the path.")
    return source


def describe(config: Config) -> dict[str, Any]:
    """Return the manifest's keys that say how to use the weights."""
    manifest = start_manifest(APP, config, NETWORK, PREPROCESSING)
    return manifest | inference.to_manifest(config.test_transform)
