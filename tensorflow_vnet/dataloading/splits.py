"""A task's training and validation splits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from common import checkpoints, watchdog
from common.data import fingerprints
from common.data.fingerprints import Index, hash_file
from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, task
from tensorflow_vnet.dataloading.cases import Cases
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.process_group import ProcessGroup


@dataclass(frozen=True)
class Data:
    task: Task
    train: Cases
    val: Cases
    warnings: tuple[str, ...] = ()
    began_as: Mapping[str, Any] | None = None  # the run's identity, if cases have gone since

    @property
    def skipped(self) -> int:
        return self.train.skipped + self.val.skipped

    def index(self) -> Index:
        return self._index

    @cached_property
    def _index(self) -> Index:
        with watchdog.busy():
            return {
                name: {c.name: hash_file(c.image) + hash_file(c.mask) for c in split.cases}
                for name, split in (("train", self.train), ("val", self.val))
            }

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        digest = cases.fingerprint(self.train.cases, self.task.labels, self.task.modalities)
        now = {"train": len(self.train), "sha256": digest} | fingerprints.by_split(self.index())
        return dict(self.began_as or now)


def _split(config: Config, found: Task, began: Index) -> tuple[list[Case], list[Case]]:
    """Divide the cases. If some have gone, the rest stay on the sides where the run began."""
    left = {case.name: case for case in found.cases}
    if all(name in left for marks in began.values() for name in marks):
        return task.split(config, found.cases)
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
    return replace(data, warnings=(warning,), began_as=stored)


def load_data(config: Config, group: ProcessGroup) -> Data:
    found = task.read(config)
    for note in found.notes:
        group.info(note)
    if config.exec_mode == "train_and_predict":
        task.require_tests(found)
    out = config.out if config.skip_bad_files else None
    manifest = checkpoints.newest_manifest(out) if out else {}
    began = fingerprints.read_index(out) if out and manifest else {}
    train, val = _split(config, found, began)
    if not train or (not val and (config.train_split < 1 or config.fold is not None)):
        raise UsageError(
            f"{len(found.cases)} cases leave {len(train)} to train on and {len(val)} to score. "
            "Add cases, or choose another --train-split."
        )
    found = cases.completed(found)
    loaded = cases.load_splits(config, found, [train, val], group.info, group.is_main)
    data = Data(found, loaded[0], loaded[1])
    return _as_begun(data, began, manifest["data"]) if began else data
