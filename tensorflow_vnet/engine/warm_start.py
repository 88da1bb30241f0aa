"""The parent of a warm start: scoring it on the new data, and copying its weights.

The *parent* is the network that a warm start begins from. The *trial cases* are a sample of the
training cases, on which the two are compared. A table of Dice is as in parent_comparison.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, uncorrected
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.deploy import inference, stored_settings
from tensorflow_vnet.deploy.records import ParentRecord
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import parent_comparison, scores
from tensorflow_vnet.imaging import channels
from tensorflow_vnet.imaging.label_map import OUTSIDE, LabelMap
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling import known_outputs
from tensorflow_vnet.modeling.light_vnet import LightVNet
from tensorflow_vnet.modeling.networks import Network

Floats = NDArray[np.float64]

_MAX_TRIAL_CASES = 12


@dataclass(frozen=True)
class Scorer:
    """Scores a network on a task, whose labels and channels may be more than the network's."""

    predictor: Predictor
    modalities: Sequence[str]  # the network's
    task: Task
    group: ProcessGroup

    def _count_overlaps(self, case: Case, known: dict[int, int]) -> Floats:
        """Return `scores.count_overlaps` for a case, with zeros for the labels not in `known`."""
        with watchdog.suspend_timeout():
            scan, truth = cases.read_case(self.task, case)
        places = channels.align(self.modalities, self.task.modalities)
        scan = replace(scan, voxels=scan.voxels[..., places])
        overlaps = np.zeros((2, len(self.task.labels)))
        try:
            mask = self.predictor.segment(scan, self.modalities).mask
        except UsageError:  # the scan is too large for this network's grid, so it has no score
            return overlaps
        labels = list(known)
        table = np.full((len(mask.table), len(self.task.labels)), OUTSIDE, np.int8)
        table[:, labels] = mask.table[:, list(known.values())]
        overlaps[:, labels] = scores.count_overlaps(LabelMap(mask.codes, table), truth)[:, labels]
        return overlaps

    def score(self, chosen: Sequence[Case]) -> Floats:
        """Return the table of Dice for these cases. Every rank calls this, and scores some."""
        known = known_outputs.match_labels(self.predictor.labels, self.task.labels)
        meter = scores.SegmentationMetrics(len(chosen), self.task.labels.names)
        if chosen and known and len(self.modalities) <= len(self.task.modalities):
            for item in range(self.group.rank, len(chosen), self.group.size):
                meter.add_mask(item, self._count_overlaps(chosen[item], known))
                watchdog.heartbeat()
            meter.table = self.group.all_reduce_sum(meter.table)
        return meter.dice


@dataclass(frozen=True)
class Parent:
    """A parent that has been scored on the trial cases."""

    source: Weights
    scorer: Scorer
    trial_cases: Sequence[Case]
    trial_dice: Floats
    whole_labels: tuple[int, ...] = ()  # those of the task that keep their largest component

    @property
    def new_label_count(self) -> int:
        return len(known_outputs.list_new_outputs(self.source.labels, self.scorer.task.labels))

    def build_record(self, val: Sequence[Case]) -> ParentRecord:
        """Score the held-out cases too, and return what a checkpoint stores of the parent."""
        labels = self.scorer.task.labels
        added_outputs = []
        if known_outputs.match_labels(self.source.labels, labels):  # else the whole layer is new
            added_outputs = known_outputs.list_new_outputs(self.source.labels, labels)
        return ParentRecord(
            self.source.manifest.weights_sha256,
            training=parent_comparison.store(self.trial_cases, self.trial_dice),
            held_out=parent_comparison.store(val, self.scorer.score(val)),
            added_outputs=tuple(added_outputs),
        )


def try_parent(
    config: Config, source: Weights, task: Task, train: Sequence[Case], group: ProcessGroup
) -> Parent:
    """Score the parent on a sample of the cases `train`, with the settings that `eval` gives it."""
    parent_config = config  # NVIDIA's checkpoints do not store their input shape
    if not source.record.original:
        parent_config = stored_settings.adopt(Config(bfloat16=config.bfloat16), source)
    source.require_variables()
    predictor = inference.load_predictor(parent_config, [source], group.info)
    scorer = Scorer(predictor, source.modalities, task, group)
    # The parent would get full marks on its own predictions.
    drawn = list(compress(train, ~uncorrected.find(train)))
    trial_cases = cases.sample_evenly(drawn, _MAX_TRIAL_CASES) if drawn else []
    return Parent(source, scorer, trial_cases, scorer.score(trial_cases))


def _copy_first_layer(trained: Network, network: Network, places: Sequence[int]) -> None:
    """Give the input channel `places[i]` the weights of the trained channel i, and others zeros."""
    kernel = np.zeros(network.first.convolution.kernel.shape, np.float32)
    kernel[..., places, :] = trained.first.convolution.kernel.numpy()
    network.first.convolution.kernel.assign(kernel)


def _get_last_kernel(network: Network) -> Any:
    """Return the variable with the last layer's kernel, which each network keeps in its own way."""
    if isinstance(network, LightVNet):
        return network.output.convolution.kernel
    return network.output.kernel


def _copy_last_layer(trained: Network, network: Network, source: Weights, task: Task) -> None:
    """Give each label that the parent knows its trained output."""
    new_kernel, new_bias = known_outputs.carry_last_layer(
        _get_last_kernel(trained).numpy(), trained.output.bias.numpy(), source.labels, task.labels
    )
    _get_last_kernel(network).assign(new_kernel)
    network.output.bias.assign(new_bias)


def copy_weights(
    config: Config, source: Weights, network: Network, task: Task, info: Callable[[str], None]
) -> None:
    """Copy the parent's weights into `network` where they suit the task, and say what is new."""
    known = known_outputs.match_labels(source.labels, task.labels)
    has_parents_channels = len(source.modalities) <= len(task.modalities)
    trained = inference.load_network(config, source)
    first_layer = network.first.convolution.kernel
    skipped = [*network.output.variables]
    skipped += [first_layer] if has_parents_channels else network.first.variables
    skipped_references = {variable.ref() for variable in skipped}
    for variable, trained_variable in zip(network.variables, trained.variables, strict=True):
        if variable.ref() not in skipped_references:
            variable.assign(trained_variable)

    parts = [f"Starting from {source.folder}"]
    if known:
        _copy_last_layer(trained, network, source, task)
        names = task.labels.names
        if new_names := [names[label] for label in range(1, len(names)) if label not in known]:
            parts.append(f"new outputs for {', '.join(new_names)}")
    else:
        parts.append("a new last layer for other labels")
    if has_parents_channels:
        _copy_first_layer(trained, network, channels.align(source.modalities, task.modalities))
    else:
        parts.append("a new first layer for fewer channels")
    info(", with ".join(parts))
