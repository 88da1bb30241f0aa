"""Calibration of batch normalisation (BN): its statistics, measured anew on the training split.

Training sees soft weights, which lie between the levels, so BN's running statistics do not suit the
hard weights that are scored and exported.
"""

from functools import cached_property
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from mindspore_slb.dataloading import loader
from mindspore_slb.distributed.process_group import unflatten_arrays
from mindspore_slb.engine.training import Training
from mindspore_slb.modeling import networks, slb
from mindspore_slb.modeling.parameters import find_cells, is_bn_statistic, load_parameters, pack
from mindspore_slb.packed.structure import Arrays


class Calibrator:
    """Recomputes BN's statistics on a copy of the network, so the trained one keeps its mode."""

    def __init__(self, training: Training) -> None:
        self.training = training

    @cached_property
    def network(self) -> Any:
        """A copy of the network for inference, on which the statistics are measured.

        Its BN layers have no momentum, so each stores the statistics of the last batch alone. A
        layer that is frozen in the original keeps its stored statistics.
        """
        original = self.training.network
        weights = slb.hard_weights(original)
        copy = networks.build_for_inference(self.training.config, weights, bn_momentum=0.0)
        copied_norms = find_cells(copy, nn.BatchNorm2d)
        original_norms = find_cells(original, nn.BatchNorm2d)
        for copied_norm, original_norm in zip(copied_norms, original_norms, strict=True):
            is_frozen = original_norm.use_batch_statistics is False  # the usual value is None
            copied_norm.use_batch_statistics = not is_frozen
        return copy

    def measure(self, weights: Arrays, epoch: int) -> Arrays:
        """Return BN's statistics under `weights`, averaged over an epoch's batches on all ranks."""
        config = self.training.config
        group = self.training.group
        split = self.training.data.finetune_split
        load_parameters(self.network, weights)
        statistics = [p for p in self.network.get_parameters() if is_bn_statistic(p.name)]
        # The same batches that this epoch trained on.
        sampler = loader.create_training_sampler(config, group, len(split), range(epoch, epoch + 1))
        batches = list(sampler())
        means = np.zeros(sum(statistic.size for statistic in statistics))
        for _, pixels in loader.load_batches(config, split, batches):
            self.network(Tensor(pixels))
            means += pack(statistics).asnumpy().astype(np.float64) / len(batches)
        templates = {statistic.name: weights[statistic.name] for statistic in statistics}
        return unflatten_arrays(group.all_reduce_mean(means), like=templates)
