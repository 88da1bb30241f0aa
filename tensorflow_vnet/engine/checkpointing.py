"""Starting a training from scratch or from weights, saving it, and resuming it.

`whole_labels` are the labels of which a prediction keeps only the largest connected component.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common.data import digests
from common.data.order import count_steps_per_epoch
from common.errors import RunError
from common.files import write_text
from common.run.training_state import TrainingState, keep_every
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import discovery, splits
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.cases import Batch
from tensorflow_vnet.dataloading.splits import Data
from tensorflow_vnet.deploy import inference
from tensorflow_vnet.deploy.records import ParentRecord
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import warm_start
from tensorflow_vnet.engine.step import TrainStep
from tensorflow_vnet.engine.warm_start import Parent
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.modeling.networks import build_network

CHECKPOINTS = "checkpoints"
LATEST = "checkpoint"  # the file that tf.train.latest_checkpoint reads
_STARTING_WEIGHTS = "starting-weights.npz"


@dataclass(frozen=True)
class State:
    """A training: its network and optimiser, its data, and how far it has come."""

    step: TrainStep
    data: Data
    progress: TrainingState
    parent: ParentRecord | None = None  # of the network that a warm start began from
    # The variables before a warm start's first step, if they know all labels and can be put back.
    starting_weights: Sequence[NDArray[np.float32]] = ()

    @property
    def config(self) -> Config:
        return self.step.config

    @property
    def group(self) -> ProcessGroup:
        return self.step.group

    @property
    def steps_per_epoch(self) -> int:
        # A training on patches has a set number. Otherwise an epoch is one pass over the cases.
        if self.config.epoch_steps:
            return self.config.epoch_steps
        return count_steps_per_epoch(len(self.data.train), self.config.batch_size, self.group.size)

    def load_batches(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        """Yield this rank's batches of an epoch."""
        return splits.load_training_batches(
            self.config, self.data.train, epoch, self.group, first_step
        )

    @property
    def statistics(self) -> list[tf.Variable]:
        """Batch normalisation's moving means and variances. They differ by rank in an epoch."""
        return [variable for variable in self.step.network.variables if not variable.trainable]

    def build_checkpoint(self) -> tf.train.Checkpoint:
        """Return the TensorFlow object that saves and restores the network and its optimiser."""
        step = self.step
        return tf.train.Checkpoint(
            network=step.network, optimizer=step.optimizer, loss_scale=step.loss_scale
        )


def start(
    config: Config, group: ProcessGroup, data: Data, parent: Parent | None, progress: TrainingState
) -> State:
    """Begin a training from its `parent`, which is scored first, or else from random weights."""
    network = build_network(config, len(data.task.modalities), data.task.labels)
    record = None
    starting_weights = []
    if parent:
        warm_start.copy_weights(config, parent.source, network, data.task, group.info)
        record = parent.build_record(data.val.cases)
        if not parent.new_label_count:
            starting_weights = [variable.numpy() for variable in network.variables]
    group.broadcast(network.variables)
    added_outputs = record.added_outputs if record else ()
    step = TrainStep(config, group, network, data.train.targets, added_outputs)
    return State(step, data, progress, record, starting_weights)


def _build_manifest(state: State, whole_labels: Sequence[int]) -> dict[str, Any]:
    """Return a checkpoint's manifest: its network, its progress, and facts about its data."""
    config = state.config
    data = state.data
    manifest = inference.build_manifest(config, data.task, state.step.network, whole_labels)
    manifest["held_out"] = {"cases": [digests.hash_text(case.name) for case in data.val.cases]}
    manifest |= state.progress.to_manifest(config, data)
    # Prediction compares a new scan's spacing and intensities with these ranges, and doubts a mask
    # that lacks a label which nearly all training cases had.
    manifest["trained_on"] = profiles.summarise_ranges(config, data.train.profiles)
    manifest["usual_labels"] = discovery.find_usual_labels(data.train.presence)
    if data.task.labels.synonyms:  # an export leaves them out, since they may name people
        manifest["synonyms"] = data.task.labels.synonyms.entries
    if config.uses_patches:
        manifest["plan"] = planning.to_json(config)
    if state.parent:
        manifest["parent"] = asdict(state.parent)
    return manifest


def save_checkpoint(state: State, whole_labels: Sequence[int]) -> None:
    """Write a checkpoint, and remove the checkpoints that are no longer kept.

    `whole_labels` are the labels that keep only their largest component in a prediction.
    """
    out = state.config.out
    assert out
    progress = state.progress
    if not all(np.isfinite(variable.numpy()).all() for variable in state.step.network.variables):
        raise RunError(
            "the weights are not finite; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    name = f"model.ckpt-{progress.next_epoch * state.steps_per_epoch + progress.step}"

    def write(folder: Path) -> None:
        try:
            state.build_checkpoint().write(str(folder / name))
        except tf.errors.OpError as error:
            raise inference.to_os_error(error) from error
        if state.starting_weights and progress.next_epoch < state.config.epochs:
            content = io.BytesIO()
            np.savez(content, *state.starting_weights)
            (folder / _STARTING_WEIGHTS).write_bytes(content.getvalue())

    manifest = _build_manifest(state, whole_labels)
    # The epochs that --save-interval names are kept, beside the newest checkpoints and the best.
    keep = keep_every(state.config.save_interval)
    saved = progress.save(out / CHECKPOINTS, write, manifest, keep, score="val.mean_dice")
    if progress.step == 0:  # an epoch has just ended
        prefix = saved.folder.relative_to(out) / name
        write_text(out / LATEST, f'model_checkpoint_path: "{prefix}"\n')


def resume(
    config: Config, group: ProcessGroup, data: Data, last: Weights, progress: TrainingState
) -> State:
    """Continue a training from its `last` checkpoint, with the optimiser's state."""
    network = build_network(config, len(last.modalities), last.labels)
    starting_weights = []
    if _STARTING_WEIGHTS in last.manifest.files:
        with np.load(last.folder / _STARTING_WEIGHTS) as arrays:
            starting_weights = list(arrays.values())
    record = last.record.parent
    added_outputs = record.added_outputs if record else ()
    step = TrainStep(config, group, network, data.train.targets, added_outputs)
    state = State(step, data, progress, record, starting_weights)
    state.build_checkpoint().read(last.prefix).assert_consumed()
    progress.resume(last, config, group)
    return state
