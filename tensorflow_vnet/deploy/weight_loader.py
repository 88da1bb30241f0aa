"""The trained network that --checkpoint names: a checkpoint, an export, or the original's.

The *original* is NVIDIA's V-Net. A `warn` parameter is a function that prints a warning.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.data import seen
from common.errors import UsageError
from common.manifests import Manifest
from common.run import run_folder
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy.records import VNetManifest
from tensorflow_vnet.imaging import channels, sequences
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.profiles import Profile
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.sequences import Channel
from tensorflow_vnet.imaging.synonyms import StoredSynonyms, Synonyms

FOLD = "fold-"  # a run of all folds has a run in each fold-N
# An ensemble's networks share these. The first network's other settings suit the rest too.
_ENSEMBLE_SETTINGS = (
    "fit",
    "flat",
    "image_side",
    "spacing",
    "normalization",
    "ct_window",
    "ct_statistics",
    "input_shape",
)


@dataclass(frozen=True)
class Weights(Checkpoint):
    """A trained network's folder and manifest."""

    @property
    def record(self) -> VNetManifest:
        """V-Net's own keys of the manifest."""
        return self.manifest.read_part(VNetManifest)

    @property
    def labels(self) -> Labels:
        names = tuple(self.manifest.classes)
        regions = self.record.regions
        synonyms = Synonyms(self.manifest.read_part(StoredSynonyms).synonyms)
        colours = (self.record.label_colours or {}).items()
        return Labels(
            names,
            self.record.label_values,
            regions.order,
            regions.members,
            synonyms=synonyms,
            colours=tuple((int(value), colour) for value, colour in colours),
        )

    @property
    def modalities(self) -> list[str]:
        return list(self.record.preprocessing.modalities)

    @property
    def input_channels(self) -> list[Channel]:
        """The `modalities`, with the words by which the training chose their series or files."""
        return sequences.restore_channels(self.manifest.preprocessing)

    @property
    def whole_labels(self) -> tuple[int, ...]:
        """The labels that training found to gain from keeping only their largest component."""
        return self.record.preprocessing.whole_labels or ()

    def choose_whole_labels(self, config: Config) -> tuple[int, ...]:
        """Return `whole_labels`, or none if the user has decided with --largest-component."""
        if config.origins.get("largest_component") == "flags":
            return ()
        return self.whole_labels

    @property
    def has_variables(self) -> bool:
        """Whether TensorFlow's variables are there, as they are in all but an ONNX-only export."""
        return any(name.endswith(".index") for name in self.manifest.files)

    def require_variables(self) -> None:
        if not self.has_variables:
            raise UsageError(f"{self.folder} holds ONNX alone. Give a checkpoint or a SavedModel.")

    @property
    def prefix(self) -> str:
        """TensorFlow's name for the files of the variables."""
        self.require_variables()
        return str(self.file(".index").with_suffix(""))

    def check_fit(self, config: Config, path: Path, profile: Profile) -> list[str]:
        """Refuse, or return warnings about, a scan unlike those that this network trained on."""
        ranges = dict(self.record.trained_on or {})
        # A window other than the training's suggests that the user knows the scan's values differ.
        if config.ct_window != self.record.preprocessing.ct_window:
            ranges.pop("intensities", None)  # the user has allowed for them
        return profiles.check_fit(config, path, profile, self.modalities, ranges)

    def list_wanted_channels(self, entries: Sequence[str]) -> list[Channel]:
        """Return the channels to look for: the user's `entries` of --modality, or the network's."""
        if not entries:
            return self.input_channels
        wanted = sequences.parse_channels(entries)
        channels.find_order(self.modalities, [channel.name for channel in wanted])  # or refuse them
        return wanted

    def choose_reading_rules(
        self, config: Config, names: Sequence[str], scan: Path | None = None
    ) -> Rules:
        """Return the rules for reading a scan, which put its channels into this network's order.

        `names` are the scan's channels as the user gave them. Without any, they come from a
        dataset.json near the file `scan`, or else are taken to be the network's.
        """
        if not names and scan and len(self.modalities) > 1:
            listed = channels.read_names_beside(scan)
            # With another count, the task is not this scan's, or reading the scan refuses it.
            names = listed if len(listed) == len(self.modalities) else []
        order = channels.find_order(self.modalities, names or self.modalities)
        return Rules.from_config(config)._replace(channel_order=order)


def _add_held_out_names(stored: Checkpoint) -> Manifest:
    """Return the manifest, for an export inside its run with what the run knows of its split.

    An export has no digests of names. For a run of release 0.1, they may be the only record.
    """
    run = seen.find_checkpoint_of_export(stored.folder)
    of_run = checkpoints.find_manifest(run) if run else None
    return replace(stored.manifest, held_out=of_run.held_out) if of_run else stored.manifest


def load(config: Config, warn: Callable[[str], None]) -> Weights:
    """Open `config.checkpoint`, which this app or NVIDIA's original may have written."""
    assert config.checkpoint
    index = Path(f"{config.checkpoint}.index")  # TensorFlow names a checkpoint by its prefix
    place = index if index.is_file() else config.checkpoint
    if stored := checkpoints.find(place, APP, warn):
        return Weights(stored.folder, _add_held_out_names(stored))
    from tensorflow_vnet.deploy import original  # it needs TensorFlow, as nothing else here does

    if prefix := original.find_prefix(place):
        return Weights(prefix.parent, original.infer_manifest(prefix))
    if folds := find_fold_runs(place):
        raise UsageError(f"{place} holds a network for each fold. Give one, such as {folds[0]}.")
    raise UsageError(f"{place} holds no checkpoint of this app. Check the path.")


def find_fold_runs(place: Path) -> list[Path]:
    """Return the folds that have a checkpoint, if `place` is a run of all folds."""
    if checkpoints.find_manifest(place):
        return []
    return sorted(run for run in place.glob(f"{FOLD}[0-9]*") if checkpoints.find_manifest(run))


def match_task(source: Weights, task: Task) -> Task:
    """Check a task against the network's labels and channels, and fill in those that it lacks."""
    if task.labels and source.labels.conflicts_with(task.labels):
        raise UsageError(
            f"the network's labels are {source.labels}, the data's {task.labels}. If they mean "
            "the same, give the data's labels the network's names."
        )
    rules = task.rules
    if task.modalities:
        order = channels.find_order(source.modalities, task.modalities)
        rules = rules._replace(channel_order=order)
    # `order` is that in which overlapping labels are painted, and is empty if they cannot overlap.
    labels = replace(task.labels or source.labels, order=source.labels.order)
    labels = replace(labels, colours=labels.colours or source.labels.colours)
    return replace(task, labels=labels, modalities=source.modalities, rules=rules)


def _has_same_channels(first: Weights, second: Weights) -> bool:
    """Whether two networks take the same channels in the same order."""
    try:
        order = channels.find_order(first.modalities, second.modalities)
    except UsageError:
        return False
    # `order` has the second network's index for each channel of the first.
    return order == tuple(sorted(order))


def list_ensemble(named: Sequence[Path], warn: Callable[[str], None]) -> list[Path]:
    """Return the place of each network. A run of all folds stands for its folds."""
    places = []
    for place in dict.fromkeys(named):
        folds = find_fold_runs(place)
        if folds and not run_folder.read_summary(place):
            warn(f"Warning: {place} has not finished its folds. Run its training again to go on.")
        places += folds or [place]
    return places


def check_ensemble(sources: Sequence[Weights], configs: Sequence[Config]) -> None:
    """Refuse networks that cannot be averaged. `configs` has each network's settings."""
    first = sources[0]
    for other, other_config in zip(sources[1:], configs[1:], strict=True):
        differences = [
            settings.flag(name)
            for name in _ENSEMBLE_SETTINGS
            if getattr(other_config, name) != getattr(configs[0], name)
        ]
        has_other_outputs = first.labels.outputs != other.labels.outputs
        if has_other_outputs or first.labels.conflicts_with(other.labels):
            differences.append("labels")
        if not _has_same_channels(first, other):
            differences.append("channels")
        if differences:
            raise UsageError(
                f"{first.folder} and {other.folder} differ in {', '.join(differences)}. The "
                "networks of an ensemble share their labels and their preprocessing."
            )
