"""A task's training and validation splits.

A *record* (`Seen`) is stored with weights, and lists the cases and groups that trained them and the
cases that were held out. The *plan* is the settings of a training on patches, such as the spacing
and the patch size, which are derived from the data. *Scribbles* are masks in which only some
strokes are labelled.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import checkpoints, settings
from common.data import digests, fingerprints
from common.data.fingerprints import FileList
from common.data.seen import Overlap, Seen, digest_each
from common.manifests import Manifest
from common.run.weights import find_seen_record
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading import (
    cases,
    discovery,
    hold_out,
    image_tasks,
    layouts,
    spellings,
    whole_scans,
)
from tensorflow_vnet.dataloading.auto import intensities, patches, planning, survey
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.cases import Batch
from tensorflow_vnet.dataloading.folds import Assignment
from tensorflow_vnet.dataloading.task import Case, Task, require_tests
from tensorflow_vnet.dataloading.whole_scans import Cases
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.sequences import restore_channels

_SCAN_DIGEST_LENGTH = 16  # a case's digest starts with that of its scan

Split = Cases | SurveyedCases
SCRIBBLE_WARNING = (
    "The masks are scribbles, so the scores cover only the scribbled voxels and say little about "
    "borders. To score those, give eval some full masks."
)


@dataclass(frozen=True)
class Data:
    task: Task
    train: Split
    val: Split
    warnings: tuple[str, ...] = ()
    original_identity: Mapping[str, Any] | None = None  # the run's, if cases have gone since
    record: Seen = field(default_factory=Seen)  # of weights that have trained on this
    overlap: Overlap = Overlap()
    has_scribbles: bool = False  # the masks label only some strokes of each structure

    @property
    def skipped(self) -> int:
        return self.train.skipped + self.val.skipped

    @property
    def used_classes(self) -> list[str]:
        """An empty list of class names, since the masks' contents identify the labels."""
        return []

    def list_files(self) -> FileList:
        """Return the digest of each case, by split and by the case's name."""
        return self._file_list

    @cached_property
    def _file_list(self) -> FileList:
        splits = {"train": self.train, "val": self.val}
        return {name: {c.name: c.digest for c in split.cases} for name, split in splits.items()}

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        digest = cases.digest_names(self.train.cases, self.task.labels, self.task.modalities)
        now = {"train": len(self.train), "sha256": digest} | fingerprints.hash_splits(
            self.list_files()
        )
        return dict(self.original_identity or now)


def _restore_split(task: Task, manifest: Manifest, original_files: FileList) -> Assignment | None:
    """Return the split that a resuming run began with, or None if it cannot be recovered.

    If cases have gone, it comes from `original_files`, the run's list of cases by split. Otherwise
    it comes from the manifest's digests of the held-out names, provided that both splits keep their
    sizes.
    """
    names = [case.name for case in task.cases]
    # Some case that the run began with is no longer in the task.
    if set().union(*original_files.values()) - set(names):
        is_val = np.array([name in original_files["val"] for name in names])
        return Assignment(~is_val, is_val)
    held_out = (manifest.held_out or {}).get("cases", ())
    if not held_out:
        return None
    is_val = np.array([digests.hash_text(name) in held_out for name in names])
    if is_val.sum() != len(held_out) or (~is_val).sum() != manifest.training.data["train"]:
        return None
    return Assignment(~is_val, is_val)


def record_from_names(task: Task, held_out: Mapping[str, Any]) -> Seen | None:
    """Return a record for weights that were stored without one, or None if nothing is known.

    `held_out` is from their manifest. Its "sha256" is a digest of all names of their task, and its
    "cases" has a digest of each held-out name. Names alone prove little, since many tasks call
    their cases case_001 and so on. So if it has "trained", the digests of the training scans, some
    of those scans must be in this task too.
    """
    trained_scans = set(held_out.get("trained", ()))
    trained = [
        case.digest for case in task.cases if case.digest[:_SCAN_DIGEST_LENGTH] in trained_scans
    ]
    has_same_names = held_out.get("sha256") == cases.digest_names(sorted(task.cases))
    lacks_trained_scans = trained_scans and not trained
    if not has_same_names or lacks_trained_scans:
        return Seen(digest_each(trained)) if trained else None
    train_digests = []
    val_digests = []
    for case in task.cases:
        if digests.hash_text(case.name) in held_out["cases"]:
            val_digests.append(case.digest)
        else:
            train_digests.append(case.digest)
    return Seen(digest_each(train_digests), digest_each(val_digests))


def _accept_missing_cases(
    data: Data, original_files: FileList, identity: Mapping[str, Any]
) -> Data:
    """Give the data a run's stored `identity` if cases have gone and nothing else has changed."""
    # Only the names enter the digest, so the paths are left empty. An equal digest shows that the
    # labels and the channels are unchanged.
    original_cases = [Case(name, Path(), Path()) for name in original_files["train"]]
    digest = cases.digest_names(original_cases, data.task.labels, data.task.modalities)
    if digest != identity["sha256"]:
        return data
    warning = fingerprints.describe_if_only_gone(original_files, data.list_files())
    if not warning:
        return data
    return replace(data, warnings=(*data.warnings, warning), original_identity=identity)


def has_scribbles(split: Split) -> bool:
    """Return whether a split's masks are scribbles. Only cases measured for patches can tell."""
    return isinstance(split, SurveyedCases) and planning.are_scribbles(split.measures)


def load_split(config: Config, task: Task, chosen: Sequence[Case], group: ProcessGroup) -> Split:
    """Read and check the chosen cases: measured for patches, or else loaded whole."""
    if config.uses_patches:
        return survey.survey(config, task, chosen, group.info, show_progress=group.is_main)
    (split,) = whole_scans.load_splits(
        config, task, [chosen], group.info, show_progress=group.is_main
    )
    return split


def load_training_batches(
    config: Config, train: Split, epoch: int, group: ProcessGroup, first: int = 0
) -> Iterator[Batch]:
    """Yield this rank's batches of an epoch, from its step `first` on."""
    if isinstance(train, Cases):
        return whole_scans.load_training_batches(
            config, train, epoch, group.rank, group.size, first
        )
    return patches.load_training_batches(config, train, epoch, group.rank, group.size, first)


class SurveyedSplits(NamedTuple):
    """Both splits of a training on patches, measured but not yet prepared."""

    task: Task
    train: SurveyedCases
    val: SurveyedCases
    warnings: list[str]
    cases: list[Case]  # of both splits, sorted by name so that all folds get one plan
    measures: list[survey.Measures]  # of those cases


def survey_splits(
    config: Config, task: Task, train_and_val: Sequence[Sequence[Case]], group: ProcessGroup
) -> SurveyedSplits:
    """Measure the cases of both splits, so that a plan can be made from them."""
    train, val = (
        survey.survey(config, task, chosen, group.info, show_progress=group.is_main)
        for chosen in train_and_val
    )
    warnings = discovery.check_presence(task.labels, train.presence)
    by_name = sorted(zip(train.cases + val.cases, train.measures + val.measures, strict=True))
    sorted_cases = [case for case, _ in by_name]
    measures = [case_measures for _, case_measures in by_name]
    task = intensities.infer_modalities(task, measures, group.info)
    return SurveyedSplits(task, train, val, warnings, sorted_cases, measures)


def prepare_patches(config: Config, surveyed: SurveyedSplits, group: ProcessGroup) -> Data:
    """Put the training cases into the cache, on the grid that the planned `config` has."""
    for case, measures in zip(surveyed.cases, surveyed.measures, strict=True):
        resampling.check_size(config, case.image, measures.shape, measures.spacing)
    warnings = list(surveyed.warnings)
    are_scribbles = planning.are_scribbles(surveyed.measures)
    if are_scribbles:
        warnings.append(SCRIBBLE_WARNING)
    task = surveyed.task
    train = survey.prepare_cases(config, task, surveyed.train, show_progress=group.is_main)
    return Data(task, train, surveyed.val, tuple(warnings), has_scribbles=are_scribbles)


def load_whole_scans(
    config: Config, task: Task, train_and_val: Sequence[Sequence[Case]], group: ProcessGroup
) -> Data:
    """Load both splits, with each scan fitted whole to the network's input shape."""
    train, val = whole_scans.load_splits(
        config, task, train_and_val, group.info, show_progress=group.is_main
    )
    return Data(task, train, val, tuple(discovery.check_presence(task.labels, train.presence)))


def _choose_cases(
    config: Config,
    task: Task,
    manifest: Manifest | None,
    original_files: FileList,
    parent: Manifest | None,
) -> hold_out.TrainingCases:
    """Divide the task into training and validation cases.

    `manifest` is that of the run if it resumes, and `parent` that of its starting weights.
    """
    record = find_seen_record(config, resumes=bool(manifest))
    if not record and parent:
        record = record_from_names(task, parent.held_out or {})
    parent_split = settings.pick(parent.settings, SPLIT) if parent else {}
    # The parent's held-out cases are held out again only if the settings of the split are its own.
    is_same_split = all(getattr(config, name) == value for name, value in parent_split.items())
    resumed = _restore_split(task, manifest, original_files) if manifest else None
    return hold_out.divide_for_training(
        config, task, record or Seen(), inherit_val=is_same_split, resumed=resumed
    )


class Selection(NamedTuple):
    """A training's cases, divided but not yet loaded."""

    task: Task
    chosen: hold_out.TrainingCases
    manifest: Manifest | None  # of the run, if it resumes
    original_files: FileList  # only read where a run may resume without some cases


def select_cases(config: Config, group: ProcessGroup, parent: Manifest | None) -> Selection:
    """List the task and divide it. `parent` is the manifest of the starting weights."""
    manifest = checkpoints.find_manifest(config.out) if config.out else None
    network = manifest or parent
    channels = restore_channels(network.preprocessing) if network else ()
    task = layouts.read(config, network_channels=channels)
    for note in task.notes:
        group.info(note)
    if config.exec_mode == "train_and_predict":
        require_tests(task)
    if config.out and manifest:
        spellings.require_unchanged(task.labels.synonyms, manifest, config.out)
    else:
        spellings.require_settled(config, task.labels, task.cases, spellings.ASK_DOCTOR)
    original_files: FileList = {}
    if config.out and manifest and config.skip_bad_files:
        original_files = fingerprints.read_file_list(config.out)

    task = cases.add_digests(discovery.complete_task(task, regions=config.regions))
    if config.out and manifest:
        image_tasks.require_same_colours(task.labels, manifest, config.out)
    chosen = _choose_cases(config, task, manifest, original_files, parent)
    for note in (*chosen.notes, *discovery.describe_labels(task)):
        group.info(note)
    return Selection(task, chosen, manifest, original_files)


def complete_data(data: Data, selection: Selection, group: ProcessGroup) -> Data:
    """Return the data with the record of what the weights will have trained on.

    This also prints what reading has repaired, and lets a run resume if cases have only gone.
    """
    all_profiles = data.train.profiles + data.val.profiles
    for note in profiles.describe_reading(all_profiles, data.task.modalities):
        group.info(note)
    data = replace(data, record=selection.chosen.record, overlap=selection.chosen.overlap)
    if selection.manifest and selection.original_files:
        identity = selection.manifest.training.data
        data = _accept_missing_cases(data, selection.original_files, identity)
    return data
