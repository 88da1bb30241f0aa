"""A task's training and validation splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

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
    flips,
    hold_out,
    layouts,
    task,
    whole_scans,
)
from tensorflow_vnet.dataloading.auto import intensities, patches, planning, survey
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.cases import Batch
from tensorflow_vnet.dataloading.folds import Assignment
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.dataloading.whole_scans import Cases
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.files import profiles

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
    original_identity: Mapping[str, Any] | None = (
        None  # the run's identity, if cases have gone since
    )
    record: Seen = field(default_factory=Seen)  # of weights that have trained on this
    overlap: Overlap = Overlap()
    has_scribbles: bool = False  # the masks label only some strokes of each structure

    @property
    def skipped(self) -> int:
        return self.train.skipped + self.val.skipped

    @property
    def used_classes(self) -> list[str]:
        """None, since the masks' contents identify the labels."""
        return []

    def list_files(self) -> FileList:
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


def _resumed_split(found: Task, manifest: Manifest, began: FileList) -> Assignment | None:
    """Return the split of a run that resumes, whatever the rules and the task's folds now are."""
    names = {case.name for case in found.cases}
    if not all(name in names for marks in began.values() for name in marks):
        is_val = np.array([case.name in began["val"] for case in found.cases])
        return Assignment(~is_val, is_val)
    held_out = (manifest.held_out or {}).get("cases", ())
    is_val = np.array([digests.hash_text(case.name) in held_out for case in found.cases])
    is_same = held_out and ((~is_val).sum(), is_val.sum()) == (
        manifest.training.data["train"],
        len(held_out),
    )
    return Assignment(~is_val, is_val) if is_same else None


def record_from_names(found: Task, held_out: Mapping[str, Any]) -> Seen | None:
    """Weights without a record still know their task, and which of its cases they held out.

    Names alone do not tell, since many tasks call their cases case_001 and so on. An export has
    only the digests of the scans that trained.
    """
    trained_scans = set(held_out.get("trained", ()))
    trained = [case.digest for case in found.cases if case.digest[:16] in trained_scans]
    has_same_names = held_out.get("sha256") == cases.digest_names(sorted(found.cases))
    if not has_same_names or (trained_scans and not trained):
        return Seen(digest_each(trained)) if trained else None
    is_val = {case: digests.hash_text(case.name) in held_out["cases"] for case in found.cases}
    train, val = ([c.digest for c in found.cases if is_val[c] == side] for side in (False, True))
    return Seen(digest_each(train), digest_each(val))


def _as_begun(data: Data, began: FileList, stored: Mapping[str, Any]) -> Data:
    """Let the data pass for the run's own if cases have gone and nothing else has changed."""
    own = [Case(name, Path(), Path()) for name in began["train"]]
    is_same_task = stored["sha256"] == cases.digest_names(
        own, data.task.labels, data.task.modalities
    )
    if not (
        is_same_task and (warning := fingerprints.describe_if_only_gone(began, data.list_files()))
    ):
        return data
    return replace(data, warnings=(*data.warnings, warning), original_identity=stored)


def has_scribbles(split: Split) -> bool:
    """Return whether the masks label only some strokes. Only a survey can tell."""
    return isinstance(split, SurveyedCases) and planning.are_scribbles(split.measures)


def load_split(config: Config, found: Task, chosen: Sequence[Case], group: ProcessGroup) -> Split:
    """Check cases that are to be scored."""
    if config.uses_patches:
        return survey.survey(config, found, chosen, group.info, show_progress=group.is_main)
    return whole_scans.load_splits(
        config, found, [chosen], group.info, show_progress=group.is_main
    )[0]


def training_batches(
    config: Config, train: Split, epoch: int, group: ProcessGroup, first: int = 0
) -> Iterator[Batch]:
    if isinstance(train, Cases):
        return whole_scans.training_batches(config, train, epoch, group.rank, group.size, first)
    return patches.training_batches(config, train, epoch, group.rank, group.size, first)


def plan_and_prepare(
    config: Config, found: Task, sides: Sequence[Sequence[Case]], group: ProcessGroup
) -> tuple[Config, Data]:
    """Plan from both sides, so that all folds share one plan, and prepare the first."""
    train, val = (
        survey.survey(config, found, side, group.info, show_progress=group.is_main)
        for side in sides
    )
    warnings = discovery.check_presence(found.labels, train.presence)
    by_case = sorted(zip(train.cases + val.cases, train.measures + val.measures, strict=True))
    measures = [one for _, one in by_case]
    found = intensities.with_modalities(found, measures, group.info)
    config = planning.plan(config, found, measures, group.smallest_gpu())
    for case, one in by_case:
        resampling.check_size(config, case.image, one.shape, one.spacing)
    are_scribbles = planning.are_scribbles(measures)
    if are_scribbles:
        warnings.append(SCRIBBLE_WARNING)
    train = survey.prepare_cases(config, found, train, show_progress=group.is_main)
    return config, Data(found, train, val, tuple(warnings), has_scribbles=are_scribbles)


def _divide(
    config: Config, found: Task, own: Manifest | None, began: FileList, parent: Manifest | None
) -> hold_out.TrainingCases:
    record = find_seen_record(config, resumes=bool(own)) or record_from_names(
        found, (parent.held_out if parent else None) or {}
    )
    before = settings.pick(parent.settings if parent else {}, SPLIT)
    is_same_split = all(getattr(config, name) == value for name, value in before.items())
    resumed = _resumed_split(found, own, began) if own else None
    return hold_out.for_training(
        config, found, record or Seen(), inherit_val=is_same_split, resumed=resumed
    )


def load(config: Config, group: ProcessGroup, parent: Manifest | None) -> tuple[Config, Data]:
    """Return the data, and the configuration with its plan if it trains on patches.

    `parent` is the manifest of the starting weights.
    """
    found = layouts.read(config)
    for note in found.notes:
        group.info(note)
    if config.exec_mode == "train_and_predict":
        task.require_tests(found)
    manifest = checkpoints.find_manifest(config.out) if config.out else None
    is_lenient = manifest and config.skip_bad_files
    began = fingerprints.read_file_list(config.out) if config.out and is_lenient else {}
    found = cases.add_digests(discovery.complete_task(found, config.regions))
    train, val, record, overlap, notes = _divide(config, found, manifest, began, parent)
    for note in (*notes, *discovery.describe_labels(found)):
        group.info(note)
    if config.uses_patches:
        config, data = plan_and_prepare(config, found, (train, val), group)
    else:
        if not manifest:  # a run that resumes keeps its flips
            config = flips.without_harmful_flips(config, found, train, group.info)
        loaded = whole_scans.load_splits(
            config, found, [train, val], group.info, show_progress=group.is_main
        )
        warnings = discovery.check_presence(found.labels, loaded[0].presence)
        data = Data(found, loaded[0], loaded[1], tuple(warnings))
    for note in profiles.describe_reading(
        data.train.profiles + data.val.profiles, data.task.modalities
    ):
        group.info(note)
    data = replace(data, record=record, overlap=overlap)
    return config, _as_begun(data, began, manifest.training.data) if manifest and began else data
