"""The trained network that --checkpoint names: a checkpoint, an export, or the original's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.run import run_folder
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.imaging import channels
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.profiles import Profile
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.labels import Labels

FOLD = "fold-"  # a run of all folds has a run in each fold-N
# An ensemble's networks share these. The first network's other settings suit the rest too.
_OF_AN_ENSEMBLE = ("fit", "spacing", "normalization", "ct_window", "ct_statistics", "input_shape")


@dataclass(frozen=True)
class Weights(Checkpoint):
    @property
    def labels(self) -> Labels:
        return Labels.of_manifest(self.manifest.stored)

    @property
    def modalities(self) -> list[str]:
        return list(self.manifest.preprocessing["modalities"])

    @property
    def has_variables(self) -> bool:
        """Whether TensorFlow's variables are there, as they are in all but an ONNX-only export."""
        return any(name.endswith(".index") for name in self.manifest.files)

    @property
    def prefix(self) -> str:
        """TensorFlow's name for the files of the variables."""
        if not self.has_variables:
            raise UsageError(f"{self.folder} holds ONNX alone. Give a checkpoint or a SavedModel.")
        return str(self.file(".index").with_suffix(""))

    def has_labels(self, labels: Labels) -> bool:
        """Whether the last layer is for these labels. The original's has no names to compare."""
        if self.labels.are_regions != labels.are_regions or self.labels.conflicts_with(labels):
            return False
        return (
            bool(self.manifest.stored.get("original"))
            or self.labels.are_unnamed == labels.are_unnamed
        )

    def check_fit(self, config: Config, path: Path, profile: Profile) -> list[str]:
        """Refuse, or warn of, a scan that is unlike those that this network trained on."""
        trained = dict(self.manifest.stored.get("trained_on", {}))
        if list(config.ct_window) != self.manifest.preprocessing.get("ct_window"):
            trained.pop("intensities", None)  # the user has allowed for them
        return profiles.check_fit(config, path, profile, self.modalities, trained)

    def reading_rules(
        self, config: Config, names: Sequence[str], scan: Path | None = None
    ) -> Rules:
        """Return the rules to read a scan by, which put its channels into this network's order.

        Without `names`, those of the task that the scan lies in count, or else the network's.
        """
        if not names and scan and len(self.modalities) > 1:
            listed = channels.names_beside(scan)
            # With another count, the task is not this scan's, or reading the scan refuses it.
            names = listed if len(listed) == len(self.modalities) else []
        order = channels.find_order(self.modalities, names or self.modalities)
        return Rules.of(config)._replace(channel_order=order)

    def with_network(self, config: Config) -> Config:
        """Return `config` with the settings of this network, whatever it had."""
        stored = self.manifest.network
        return settings.overrule(config, weights=stored)

    def configure(self, config: Config, trains: bool = False) -> Config:
        """Take these weights' network and preprocessing, where recipe and flags leave them open.

        A training on patches keeps the network, and measures the rest on its own data.
        """
        network = self.manifest.network
        stored = {**network, **self.manifest.preprocessing}
        config = settings.resolve(config, weights=settings.pick(stored, ["fit"]))
        if config.uses_patches != (stored.get("fit") == "patch"):
            raise UsageError(
                f"{self.folder} has --fit {stored.get('fit', 'resize')}, and --fit {config.fit} "
                "takes another network. Give other weights, or the recipe that made these."
            )
        replans = trains and config.uses_patches
        names = config.stored_network + (() if replans else config.stored_preprocessing)
        if trains:  # a new run reads its cases by today's rules
            names = tuple(name for name in names if name not in ("case_rules", "correct_ct"))
        if config.origins.get("largest_component") == "flags":
            stored["whole_labels"] = None
        config = settings.resolve(config, weights=settings.pick(stored, names))
        for name in config.stored_network:
            if settings.to_json_value(getattr(config, name)) != network[name]:
                raise UsageError(
                    f"{self.folder} has {settings.flag(name)} {network[name]}. "
                    "Pass that or leave the setting out, or give other weights."
                )
        if not replans:
            config.check_network()
        return config


def load(config: Config, warn: Callable[[str], None]) -> Weights:
    assert config.checkpoint
    index = Path(f"{config.checkpoint}.index")  # TensorFlow names a checkpoint by its prefix
    place = index if index.is_file() else config.checkpoint
    if stored := checkpoints.find(place, APP, warn):
        return Weights(stored.folder, stored.manifest)
    from tensorflow_vnet.deploy import original  # it needs TensorFlow, as nothing else here does

    if prefix := original.find(place):
        return Weights(prefix.parent, original.describe(prefix))
    if folds := fold_runs(place):
        raise UsageError(f"{place} holds a network for each fold. Give one, such as {folds[0]}.")
    raise UsageError(f"{place} holds no checkpoint of this app. Check the path.")


def fold_runs(place: Path) -> list[Path]:
    runs = [] if checkpoints.find_manifest(place) else place.glob(f"{FOLD}[0-9]*")
    return sorted(run for run in runs if checkpoints.find_manifest(run))


def for_task(source: Weights, found: Task) -> Task:
    """Check a task against the network's labels and channels, and fill in those that it lacks."""
    if found.labels and source.labels.conflicts_with(found.labels):
        raise UsageError(
            f"the network's labels are {source.labels}, the data's {found.labels}. If they mean "
            "the same, give the data's labels the network's names."
        )
    rules = found.rules
    if found.modalities:
        rules = rules._replace(
            channel_order=channels.find_order(source.modalities, found.modalities)
        )
    labels = replace(found.labels or source.labels, order=source.labels.order)
    return replace(found, labels=labels, modalities=source.modalities, rules=rules)


def _takes_same_channels(first: Weights, second: Weights) -> bool:
    try:
        order = channels.find_order(first.modalities, second.modalities)
    except UsageError:
        return False
    return order == tuple(sorted(order))


def members(named: Sequence[Path], warn: Callable[[str], None]) -> list[Path]:
    """Return the place of each network. A run of all folds stands for those."""
    for place in filter(fold_runs, dict.fromkeys(named)):
        if not run_folder.read_summary(place):
            warn(f"Warning: {place} has not finished its folds. Run its training again to go on.")
    return [run for place in dict.fromkeys(named) for run in fold_runs(place) or [place]]


def shared_config(config: Config, sources: Sequence[Weights]) -> Config:
    """Return `config` with the settings of an ensemble's networks, which must agree."""
    first, wanted = sources[0], sources[0].configure(config)
    for other in sources[1:]:
        own = other.configure(config)
        differences = [
            settings.flag(n) for n in _OF_AN_ENSEMBLE if getattr(own, n) != getattr(wanted, n)
        ]
        if (
            first.labels.conflicts_with(other.labels)
            or first.labels.outputs != other.labels.outputs
        ):
            differences.append("labels")
        if not _takes_same_channels(first, other):
            differences.append("channels")
        if differences:
            raise UsageError(
                f"{first.folder} and {other.folder} differ in {', '.join(differences)}. The "
                "networks of an ensemble share their labels and their preprocessing."
            )
    return wanted
