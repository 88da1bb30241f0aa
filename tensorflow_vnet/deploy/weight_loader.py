"""The trained network that --checkpoint names: a checkpoint, an export, or the original's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.metrics import weights_sha256
from common.run import run_folder, summaries
from common.run.weights import manifest_of
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import masks, profiles, task
from tensorflow_vnet.dataloading.auto import resampling
from tensorflow_vnet.dataloading.profiles import Profile
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import original
from tensorflow_vnet.modeling.networks import Network, build_network
from tensorflow_vnet.modeling.vnet import VNet, weights_of

FOLD = "fold-"  # a run of all folds has a run in each fold-N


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

    def has_labels(self, labels: dict[int, str]) -> bool:
        """Whether the last layer is for these labels. The original's has no names to compare."""
        if self.manifest.get("original"):
            return list(labels) == list(self.labels)
        ours, theirs = (
            {v: masks.folded(n) for v, n in own.items()} for own in (self.labels, labels)
        )
        return ours == theirs

    def check_fit(self, config: Config, path: Path, profile: Profile) -> list[str]:
        """Refuse, or warn of, a scan that is unlike those that this network trained on."""
        trained = dict(self.manifest.get("trained_on", {}))
        if list(config.ct_window) != self.manifest["preprocessing"].get("ct_window"):
            trained.pop("intensities", None)  # the user has allowed for them
        return profiles.check_fit(config, path, profile, self.modalities, trained)

    def with_network(self, config: Config) -> Config:
        """Return `config` with the settings of this network, whatever it had."""
        stored = self.manifest["network"]
        return settings.overrule(config, weights=stored)

    def network(self, config: Config) -> Network:
        network = build_network(config, len(self.modalities), len(self.labels))
        if self.manifest.get("original") and isinstance(network, VNet):
            original.restore(network, Path(self.prefix))
            return network
        status = tf.train.Checkpoint(network=network).read(self.prefix)
        status.expect_partial().assert_existing_objects_matched()
        return network


def describe(config: Config, found: Task, network: Network) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = manifest_of(APP, config, config.stored_network, config.stored_preprocessing)
    manifest["preprocessing"] |= {"modalities": found.modalities, "orientation": "RAS"}
    manifest["preprocessing"] |= {"method": resampling.METHOD} if config.uses_patches else {}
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
    if stored := checkpoints.find(place, APP, warn):
        return Weights(stored.folder, stored.manifest)
    if prefix := original.find(place):
        return Weights(prefix.parent, original.describe(prefix))
    if folds := fold_runs(place):
        raise UsageError(f"{place} holds a network for each fold. Give one, such as {folds[0]}.")
    raise UsageError(f"{place} holds no checkpoint of this app. Check the path.")


def fold_runs(place: Path) -> list[Path]:
    runs = [] if checkpoints.newest_manifest(place) else place.glob(f"{FOLD}[0-9]*")
    return sorted(run for run in runs if checkpoints.newest_manifest(run))


def conflict(first: dict[int, str], second: dict[int, str]) -> bool:
    """Whether two sets of labels differ in their values, or in names that both have."""
    if list(first) != list(second):
        return True
    if task.is_unnamed(first) or task.is_unnamed(second):
        return False
    return any(
        masks.folded(first[value]) != masks.folded(second[value]) for value in first if value
    )


def for_task(source: Weights, found: Task) -> Task:
    """Check a task against the network's labels and channels, and fill in those that it lacks."""
    if found.labels and conflict(source.labels, found.labels):
        raise UsageError(
            f"the network's labels are {source.labels}, the data's {found.labels}. If they mean "
            "the same, give the data's labels the network's names."
        )
    if found.modalities and len(found.modalities) != len(source.modalities):
        raise UsageError(f"the network takes {source.modalities}; the data has {found.modalities}.")
    return replace(found, labels=found.labels or source.labels, modalities=source.modalities)


def load_ensemble(config: Config, warn: Callable[[str], None]) -> list[Weights]:
    """Load each network that is named; a run of all folds stands for those."""
    assert config.checkpoint
    named = dict.fromkeys((config.checkpoint, *config.ensemble))
    for place in filter(fold_runs, named):
        if not run_folder.read_summary(place):
            warn(f"Warning: {place} has not finished its folds. Run its training again to go on.")
    places = [run for place in named for run in fold_runs(place) or [place]]
    sources = [load(replace(config, checkpoint=place), warn) for place in places]
    if places != [config.checkpoint]:
        warn(f"An ensemble of {', '.join(str(summaries.shown(one.folder)) for one in sources)}")
    return sources
