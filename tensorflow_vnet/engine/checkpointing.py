"""Starting a training from scratch or from weights, saving it, and resuming it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from common.data import digests
from common.data.order import steps_per_epoch
from common.errors import RunError
from common.files import write_text
from common.run.training_state import TrainingState, keep_every
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import discovery, splits
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.cases import Batch
from tensorflow_vnet.dataloading.splits import Data
from tensorflow_vnet.deploy import inference
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine.step import TrainStep
from tensorflow_vnet.imaging import channels
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.modeling.networks import Network, build_network

CHECKPOINTS, LATEST = "checkpoints", "checkpoint"
_INPUT_AXIS = 3  # of a convolution's kernel


@dataclass(frozen=True)
class State:
    step: TrainStep
    data: Data
    progress: TrainingState

    @property
    def steps_per_epoch(self) -> int:
        config, size = self.step.config, self.step.group.size
        return config.epoch_steps or steps_per_epoch(len(self.data.train), config.batch_size, size)

    def batches(self, epoch: int, first: int = 0) -> Iterator[Batch]:
        return splits.training_batches(
            self.step.config, self.data.train, epoch, self.step.group, first
        )

    @property
    def statistics(self) -> list[tf.Variable]:
        """Batch normalisation's, which differ by rank during an epoch."""
        return [variable for variable in self.step.network.variables if not variable.trainable]

    def tracked(self) -> tf.train.Checkpoint:
        step = self.step
        return tf.train.Checkpoint(
            network=step.network, optimizer=step.optimizer, loss_scale=step.loss_scale
        )


def _reorder_input_channels(network: Network, before: list[str], now: list[str]) -> None:
    """Give each channel the weights that the channel of its name had."""
    kernel = network.first.convolution.kernel
    kernel.assign(tf.gather(kernel, channels.align(now, before), axis=_INPUT_AXIS))


def start(
    config: Config, group: ProcessGroup, data: Data, source: Weights | None, progress: TrainingState
) -> State:
    network = build_network(config, len(data.task.modalities), data.task.labels)
    if source:
        fresh = {}
        if not source.has_labels(data.task.labels):
            fresh["a new last layer for other labels"] = network.output
        if len(source.modalities) != len(data.task.modalities):
            fresh["a new first layer for other channels"] = network.first
        kept = {variable.ref() for layer in fresh.values() for variable in layer.variables}
        for ours, theirs in zip(
            network.variables, inference.network_of(config, source).variables, strict=True
        ):
            if ours.ref() not in kept:
                ours.assign(theirs)
        if len(source.modalities) == len(data.task.modalities):
            _reorder_input_channels(network, source.modalities, data.task.modalities)
        group.info(", with ".join([f"Starting from {source.folder}", *fresh]))
    group.broadcast(network.variables)
    return State(TrainStep(config, group, network, data.train.targets), data, progress)


def resume(
    config: Config, group: ProcessGroup, data: Data, last: Weights, progress: TrainingState
) -> State:
    network = build_network(config, len(last.modalities), last.labels)
    state = State(TrainStep(config, group, network, data.train.targets), data, progress)
    state.tracked().read(last.prefix).assert_consumed()
    progress.resume(last, config, group)
    return state


def save_checkpoint(state: State, predicting: Config) -> None:
    """Write a checkpoint, and remove the checkpoints that are no longer kept.

    `predicting` is the config that masks are made with.
    """
    config, data, progress = state.step.config, state.data, state.progress
    assert config.out
    if not all(np.isfinite(variable.numpy()).all() for variable in state.step.network.variables):
        raise RunError(
            "the weights are not finite; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    name = f"model.ckpt-{progress.next_epoch * state.steps_per_epoch + progress.step}"

    def write(folder: Path) -> None:
        try:
            state.tracked().write(str(folder / name))
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2].partition(" [")[0]) from error

    held_out = {"cases": [digests.hash_text(case.name) for case in data.val.cases]}
    manifest = inference.describe(predicting, data.task, state.step.network)
    manifest |= {"held_out": held_out, **progress.to_manifest(config, data)}
    manifest["trained_on"] = profiles.ranges(config, data.train.profiles)
    manifest["usual_labels"] = discovery.usual_labels(data.train.presence)
    manifest |= {"plan": planning.to_json(config)} if config.uses_patches else {}
    keep = keep_every(config.save_interval)
    saved = progress.save(config.out / CHECKPOINTS, write, manifest, keep, score="val.mean_dice")
    if not progress.step:  # the file that tf.train.latest_checkpoint reads
        prefix = saved.folder.relative_to(config.out) / name
        write_text(config.out / LATEST, f'model_checkpoint_path: "{prefix}"\n')
