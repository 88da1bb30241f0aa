"""A task's training and validation splits."""

from dataclasses import dataclass
from typing import Any

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, task
from tensorflow_vnet.dataloading.cases import Cases
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.distributed.process_group import ProcessGroup


@dataclass(frozen=True)
class Data:
    task: Task
    train: Cases
    val: Cases

    @property
    def skipped(self) -> int:
        return self.train.skipped + self.val.skipped

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        digest = cases.fingerprint(self.train.cases, self.task.labels, self.task.modalities)
        return {"train": len(self.train), "sha256": digest}


def load_data(config: Config, group: ProcessGroup) -> Data:
    found = task.read(config)
    for note in found.notes:
        group.info(note)
    if config.exec_mode == "train_and_predict":
        task.require_tests(found)
    train, val = task.split(config, found.cases)
    if not train or (not val and (config.train_split < 1 or config.fold is not None)):
        raise UsageError(
            f"{len(found.cases)} cases leave {len(train)} to train on and {len(val)} to score. "
            "Add cases, or choose another --train-split."
        )
    found = cases.completed(found)
    return Data(found, *cases.load_splits(config, found, [train, val], group.info, group.is_main))
