"""The trained network that --checkpoint names: a checkpoint or an export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.metrics import weights_sha256
from common.run.weights import manifest_of
from tensorflow_vnet import APP
from tensorflow_vnet.config import NETWORK, PREPROCESSING, Config
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.modeling.vnet import VNet, weights_of


@dataclass(frozen=True)
class Weights(Checkpoint):
    @property
    def labels(self) -> dict[int, str]:
        return dict(zip(self.manifest["label_values"], self.manifest["classes"], strict=True))

    @property
    def modalities(self) -> list[str]:
        return list(self.manifest["preprocessing"]["modalities"])

    @property
    def has_variables(self) -> bool:
        """Whether TensorFlow's variables are there, as they are in all but an ONNX-only export."""
        return any(name.endswith(".index") for name in self.manifest["files"])

    @property
    def prefix(self) -> str:
        """TensorFlow's name for the files of the variables."""
        if not self.has_variables:
            raise UsageError(f"{self.folder} holds ONNX alone. Give a checkpoint or a SavedModel.")
        return str(self.file(".index").with_suffix(""))

    def network(self, config: Config) -> VNet:
        network = VNet(config, len(self.modalities), len(self.labels))
        status = tf.train.Checkpoint(network=network).read(self.prefix)
        status.expect_partial().assert_existing_objects_matched()
        return network


def describe(config: Config, found: Task, network: VNet) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = manifest_of(APP, config, NETWORK, PREPROCESSING)
    manifest["preprocessing"] |= {"modalities": found.modalities, "orientation": "RAS"}
    return manifest | {
        "loss": config.loss,
        "weights_sha256": weights_sha256(weights_of(network)),
        "classes": list(found.labels.values()),
        "label_values": list(found.labels),
    }


def load(config: Config, warn: Callable[[str], None]) -> Weights:
    assert config.checkpoint
    index = Path(f"{config.checkpoint}.index")  # TensorFlow names a checkpoint by its prefix
    place = index if index.is_file() else config.checkpoint
    if not (stored := checkpoints.find(place, APP, warn)):
        raise UsageError(f"{place} holds no checkpoint of this app. Check the path.")
    return Weights(stored.folder, stored.manifest)


def adopt(config: Config, source: Weights) -> Config:
    """Take the source's network and preprocessing, where recipe and flags leave them open."""
    network = source.manifest["network"]
    stored = {**network, **source.manifest["preprocessing"]}
    config = settings.inherit(config, stored, (*NETWORK, *PREPROCESSING))
    for name in NETWORK:
        if settings.to_json_value(getattr(config, name)) != network[name]:
            raise UsageError(
                f"{source.folder} has {settings.flag(name)} {network[name]}. "
                "Pass that or leave the setting out, or give other weights."
            )
    config.check_network()
    return config


def for_task(source: Weights, found: Task) -> Task:
    """Check a task against the network's labels and channels, and fill in those that it lacks."""
    if found.labels and list(found.labels) != list(source.labels):
        raise UsageError(f"the network's labels are {source.labels}, the data's {found.labels}.")
    if found.modalities and len(found.modalities) != len(source.modalities):
        raise UsageError(f"the network takes {source.modalities}; the data has {found.modalities}.")
    return replace(found, labels=found.labels or source.labels, modalities=source.modalities)
