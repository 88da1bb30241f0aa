"""A task's training and validation splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from common import checkpoints, watchdog
from common.data import fingerprints
from common.data.fingerprints import Index
from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, folds, layouts, profiles, task
from tensorflow_vnet.dataloading.auto import patches, planning, resampling, survey
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.cases import Batch, Cases
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.process_group import ProcessGroup

Split = Cases | SurveyedCases


@dataclass(frozen=True)
class Data:
    task: Task
    train: Split
    val: Split
    warnings: tuple[str, ...] = ()
    began_as: Mapping[str, Any] | None = None  # the run's identity, if cases have gone since

    @property
    def skipped(self) -> int:
        return self.train.skipped + self.val.skipped

    @property
    def used_classes(self) -> list[str]:
        """None, since the masks' contents identify the labels."""
        return []

    def index(self) -> Index:
        return self._index

    @cached_property
    def _index(self) -> Index:
        with watchdog.busy():
            return {
                name: {c.name: cases.digest(self.task, c) for c in split.cases}
                for name, split in (("train", self.train), ("val", self.val))
            }

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        digest = cases.fingerprint(self.train.cases, self.task.labels, self.task.modalities)
        now = {"train": len(self.train), "sha256": digest} | fingerprints.by_split(self.index())
        return dict(self.began_as or now)


def _divide(config: Config, found: Task, manifest: Mapping[str, Any]) -> folds.Sides:
    """A run that resumes keeps the cases that it held out, whatever the task's folds now are."""
    if held_out := set(manifest.get("held_out", {}).get("cases", ())):
        val = [case for case in found.cases if case.name in held_out]
        train = [case for case in found.cases if case.name not in held_out]
        if (len(train), len(val)) == (manifest["data"]["train"], len(held_out)):
            return train, val
    return folds.divide(config, found)


def _split(config: Config, found: Task, manifest: Mapping[str, Any], began: Index) -> folds.Sides:
    """Divide the cases. If some have gone, the rest stay on the sides where the run began."""
    left = {case.name: case for case in found.cases}
    if all(name in left for marks in began.values() for name in marks):
        return _divide(config, found, manifest)
    train, val = ([left.pop(n) for n in began[side] if n in left] for side in ("train", "val"))
    return [*train, *left.values()], val


def _as_begun(data: Data, began: Index, stored: Mapping[str, Any]) -> Data:
    """Let the data pass for the run's own if cases have gone and nothing else has changed."""
    own = [Case(name, Path(), Path()) for name in began["train"]]
    is_same_task = stored["sha256"] == cases.fingerprint(
        own, data.task.labels, data.task.modalities
    )
    if not (is_same_task and (warning := fingerprints.if_only_gone(began, data.index()))):
        return data
    return replace(data, warnings=(*data.warnings, warning), began_as=stored)


def load_split(config: Config, found: Task, chosen: Sequence[Case], group: ProcessGroup) -> Split:
    """Check cases that are to be scored."""
    if config.uses_patches:
        return survey.survey(config, found, chosen, group.info, group.is_main)
    return cases.load_splits(config, found, [chosen], group.info, group.is_main)[0]


def training_batches(
    config: Config, train: Split, epoch: int, group: ProcessGroup
) -> Iterator[Batch]:
    if isinstance(train, Cases):
        return cases.training_batches(config, train, epoch, group.rank, group.size)
    return patches.training_batches(config, train.folders, epoch, group.rank, group.size)


def named_profiles(*splits: Split) -> dict[str, profiles.Profile]:
    return {c.name: p for one in splits for c, p in zip(one.cases, one.profiles, strict=True)}


def planned(
    config: Config, found: Task, sides: Sequence[Sequence[Case]], group: ProcessGroup
) -> tuple[Config, Data]:
    """Plan from both sides, so that all folds share one plan, and prepare the first."""
    train, val = (survey.survey(config, found, side, group.info, group.is_main) for side in sides)
    if not train.has_foreground:
        raise UsageError(cases.NO_FOREGROUND)
    by_case = sorted(zip(train.cases + val.cases, train.measures + val.measures, strict=True))
    measures = [one for _, one in by_case]
    found = planning.with_modalities(found, measures, group.info)
    config = planning.plan(config, found, measures)
    for case, one in by_case:
        resampling.check_size(config, case.image, one.shape, one.spacing)
    return config, Data(found, survey.prepared(config, found, train, group.is_main), val)


def load(config: Config, group: ProcessGroup) -> tuple[Config, Data]:
    """Return the data, and the configuration with its plan if it trains on patches."""
    found = layouts.read(config)
    for note in found.notes:
        group.info(note)
    if config.exec_mode == "train_and_predict":
        task.require_tests(found)
    manifest = checkpoints.newest_manifest(config.out) if config.out else {}
    is_lenient = manifest and config.skip_bad_files
    began = fingerprints.read_index(config.out) if config.out and is_lenient else {}
    train, val = _split(config, found, manifest, began)
    if not train or (not val and (config.train_split < 1 or config.fold is not None)):
        raise UsageError(
            f"{len(found.cases)} cases leave {len(train)} to train on and {len(val)} to score. "
            "Add cases, or choose another --train-split."
        )
    if left_out := len(found.cases) - len(train) - len(val):
        group.info(f"{left_out} cases are on neither side of this fold, and are left out.")
    found = cases.completed(found)
    for note in cases.unmatched_names(found):
        group.info(note)
    if config.uses_patches:
        config, data = planned(config, found, (train, val), group)
    else:
        loaded = cases.load_splits(config, found, [train, val], group.info, group.is_main)
        data = Data(found, loaded[0], loaded[1])
        if not data.train.has_foreground:
            raise UsageError(cases.NO_FOREGROUND)
    warnings = profiles.warnings(config, named_profiles(data.train, data.val), data.task.modalities)
    data = replace(data, warnings=tuple(warnings))
    return config, _as_begun(data, began, manifest["data"]) if began else data
