"""Finding the checkpoint or export that --checkpoint names, and describing saved weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import checkpoints
from common.checkpoints import Checkpoint
from common.deploy import inference
from common.errors import UsageError
from common.run.weights import start_manifest
from tensorflow_epl_resnet import APP
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy.manifest_part import NETWORK_SETTINGS, PREPROCESSING_SETTINGS

PREFIX = "model.ckpt"  # TensorFlow names a checkpoint by the common start of its files' names


def get_prefix(source: Checkpoint) -> Path:
    """Return the path by which TensorFlow opens the checkpoint in this folder."""
    return source.folder / PREFIX


def find_weights(config: Config, warn: Callable[[str], None]) -> Checkpoint:
    """Return what --checkpoint names: a run, a checkpoint, its TensorFlow prefix, or an export."""
    path = config.checkpoint
    assert path, "the arguments name weights for every command that needs them"
    folder = path.parent if path.name == PREFIX else path
    source = checkpoints.find(folder, APP, warn)
    if source is None:
        raise UsageError(f"{path} holds no checkpoint. Check the path.")
    return source


def describe_weights(config: Config) -> dict[str, Any]:
    """Return the manifest's keys that say how to use the weights."""
    manifest = start_manifest(APP, config, NETWORK_SETTINGS, PREPROCESSING_SETTINGS)
    # The further key says how to prepare an image for the exported network.
    return manifest | inference.to_manifest(config.test_transform)
