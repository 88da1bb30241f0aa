"""A training run's state: its data, where it starts, and its checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import checkpoints, settings
from common.errors import RunError, UsageError
from common.files import write_text
from common.order import steps_per_epoch
from common.progress import Progress
from tensorflow_vnet import cases, sources, task
from tensorflow_vnet.cases import Cases
from tensorflow_vnet.config import Config
from tensorflow_vnet.model import VNet
from tensorflow_vnet.runtime import Group
from tensorflow_vnet.sources import Source
from tensorflow_vnet.step import Step
from tensorflow_vnet.task import Task

CHECKPOINTS, LATEST = "checkpoints", "checkpoint"


@dataclass(frozen=True)
class Data:
    task: Task
    train: Cases
    val: Cases

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        digest = cases.fingerprint(self.train.cases, self.task.labels, self.task.modalities)
        return {"train": len(self.train), "sha256": digest}


def load_data(config: Config, group: Group) -> Data:
    found = task.read(config)
    for note in found.notes:
        group.say(note)
    if config.exec_mode == "train_and_predict":
        task.require_tests(found)
    train, val = task.split(config, found.cases)
    if not train or (not val and (config.train_split < 1 or config.fold is not None)):
        raise UsageError(
            f"{len(found.cases)} cases leave {len(train)} to train on and {len(val)} to score. "
            "Add cases, or choose another --train-split."
        )
    found = cases.completed(found)
    return Data(found, *cases.load(config, found, [train, val], group.say, group.leads))


@dataclass(frozen=True)
class State:
    step: Step
    data: Data
    progress: Progress

    @property
    def steps_per_epoch(self) -> int:
        step = self.step
        return steps_per_epoch(len(self.data.train), step.config.batch_size, step.group.size)

    def tracked(self) -> tf.train.Checkpoint:
        step = self.step
        return tf.train.Checkpoint(
            network=step.network, optimizer=step.optimizer, loss_scale=step.loss_scale
        )


def start(
    config: Config, group: Group, data: Data, source: Source | None, progress: Progress
) -> State:
    network = VNet(config, len(data.task.modalities), len(data.task.labels))
    if source:
        fresh = {}
        if source.labels != data.task.labels:
            fresh["a new last layer for other labels"] = network.output
        if len(source.modalities) != len(data.task.modalities):
            fresh["a new first layer for other channels"] = network.first
        kept = {variable.ref() for layer in fresh.values() for variable in layer.variables}
        for ours, theirs in zip(network.variables, source.network(config).variables, strict=True):
            if ours.ref() not in kept:
                ours.assign(theirs)
        group.say(", with ".join([f"Starting from {source.folder}", *fresh]))
    group.agree(network.variables, on_leader=True)
    return State(Step(config, group, network), data, progress)


def resume(config: Config, group: Group, data: Data, last: Source, progress: Progress) -> State:
    network = VNet(config, len(last.modalities), len(last.labels))
    state = State(Step(config, group, network), data, progress)
    state.tracked().read(last.prefix).assert_consumed()
    progress.restore(last.manifest)
    group.say(f"Resuming from {last.folder}: {progress.next_epoch} of {config.epochs} epochs done")
    return state


def save(state: State) -> None:
    """Write the epoch that has just ended, and remove the checkpoints that are no longer kept."""
    config, data, progress = state.step.config, state.data, state.progress
    assert config.out
    if not all(np.isfinite(variable.numpy()).all() for variable in state.step.network.variables):
        raise RunError(
            "the weights are not finite; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    name = f"model.ckpt-{progress.next_epoch * state.steps_per_epoch}"

    def write(folder: Path) -> None:
        try:
            state.tracked().write(str(folder / name))
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2].partition(" [")[0]) from error

    held_out = {"sha256": cases.fingerprint(sorted(data.task.cases))}
    details = {
        **sources.describe(config, data.task, state.step.network),
        "settings": settings.plain(config, only_training=True),
        "data": data.identity(),
        "held_out": {**held_out, "cases": [case.name for case in data.val.cases]},
        **progress.stored(),
    }
    folder = f"{CHECKPOINTS}/{progress.next_epoch - 1}"
    checkpoints.save(config.out / folder, write, details)
    # The file that tf.train.latest_checkpoint reads.
    write_text(config.out / LATEST, f'model_checkpoint_path: "{folder}/{name}"\n')
    best, interval = progress.best_epoch("val.mean_dice"), config.save_interval
    checkpoints.prune(
        config.out / CHECKPOINTS, lambda e: e == best or (interval > 0 and (e + 1) % interval == 0)
    )
