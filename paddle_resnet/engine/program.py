"""The training program: the compiled network with its optimiser, and one step of training.

A *replica* is one device of the recipe. With fewer ranks than replicas, each rank runs several
batches in a step and accumulates their gradients, so the result does not depend on the ranks.
*Statistics* are the running means and variances of batch normalisation (BN).
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet

from common.logging import silence_output
from common.run.recalibration import average_statistics
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import backends, optimizers, precision
from paddle_resnet.engine.average import MovingAverage
from paddle_resnet.modeling.architectures import BN_DECAY
from paddle_resnet.modeling.quantisation import RangeUpdater
from paddle_resnet.modeling.resnet import ResNet
from paddle_resnet.modeling.sparsity import Masks


@dataclass
class Trainer:
    """Everything that a training step reads or changes. `build` creates one."""

    config: Config
    group: ProcessGroup
    network: ResNet
    local_objective: Any  # an `Objective`, in the form in which the back end runs it
    objective: Any  # the same, and data parallel with several ranks
    optimizer: Any
    scaler: precision.LossScaler
    range_updater: RangeUpdater | None = None  # with --qat: learns the activations' ranges
    average: MovingAverage | None = None  # with --ema-decay
    masks: Masks = field(default_factory=dict)  # with --asp: by name, True where a weight stays
    _weights_and_masks: list[tuple[paddle.Tensor, paddle.Tensor]] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return backends.choose(self.config)

    @property
    def batches_per_step(self) -> int:
        """The number of replicas that this rank stands for."""
        replicas = self.config.replicas or self.group.size
        return replicas // self.group.size

    @property
    def images_per_step(self) -> int:
        """The number of images in one step, on all ranks together."""
        return self.config.batch_size * self.batches_per_step * self.group.size

    @cached_property
    def trained_statistics(self) -> list[paddle.Tensor]:
        """The running means and variances of the BN layers that are not frozen."""
        frozen_ids: set[int] = set()
        for norm in _find_frozen_norms(self.config, self.network):
            frozen_ids.update(id(tensor) for tensor in norm.parameters())
        return [
            tensor for tensor in self.network.get_bn_statistics() if id(tensor) not in frozen_ids
        ]

    def set_training_mode(self) -> None:
        """Put the network into training mode, except for its frozen BN layers."""
        self.objective.train()
        for norm in _find_frozen_norms(self.config, self.network):
            norm.eval()

    def prune(self, masks: Masks) -> None:
        """Zero the weights where their mask is False, now and after each step."""
        self.masks = masks
        self._weights_and_masks = []
        weights = self.network.state_dict()
        for name, mask in masks.items():
            weight = weights[name]
            self._weights_and_masks.append((weight, paddle.to_tensor(mask).astype(weight.dtype)))
        self._apply_masks()

    def _apply_masks(self) -> None:
        with paddle.no_grad():
            for weight, mask in self._weights_and_masks:
                weight.multiply_(mask)

    def step(self, batches: Iterator[Batch]) -> paddle.Tensor | None:
        """Accumulate the gradients of the next `batches_per_step` batches, and update the weights.

        Return the mean loss, top-1 and top-5, or None if AMP skipped the update after an overflow.
        """
        count = self.batches_per_step
        is_distributed = self.group.size > 1
        step_batches = self._isolate_statistics(itertools.islice(batches, count))
        batch_metrics = []
        for number, batch in enumerate(step_batches, start=1):
            # The ranks exchange gradients only in the last batch's backward pass.
            skips_exchange = is_distributed and number < count
            with self.objective.no_sync() if skips_exchange else nullcontext():
                with precision.autocast(self.config):
                    loss, metrics = self.objective(batch.images, *batch.targets)
                self.scaler.backward(loss / count)
            batch_metrics.append(metrics.detach())
            if self.range_updater:
                self.range_updater.record_peaks()

        with paddle.utils.unique_name.guard():  # the first step names the optimiser's state
            is_updated = self.scaler.step(self.optimizer)
        self._apply_masks()
        if self.range_updater:
            self.range_updater.update()
        self.optimizer.clear_grad(set_to_zero=is_distributed)
        return paddle.add_n(batch_metrics) / count if is_updated else None

    def _isolate_statistics(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield a step's batches, and treat BN's running statistics as separate devices would.

        Each batch starts from the same statistics. After the last one, the results are averaged.
        """
        statistics = self.trained_statistics
        if self.batches_per_step == 1 or not statistics:
            yield from batches
            return
        before_step = paddle.concat(statistics)
        after_batches = []
        for batch in batches:
            yield batch  # the caller's forward pass updates the statistics
            after_batches.append(paddle.concat(statistics))
            if len(after_batches) < self.batches_per_step:
                _assign_parts(before_step, statistics)
            else:
                _assign_parts(paddle.add_n(after_batches) / len(after_batches), statistics)

    def recalibrate_bn(self, batches: Iterable[Batch]) -> None:
        """Give BN the statistics of the current weights on these batches."""
        statistics = self.trained_statistics
        zeros = paddle.zeros_like(paddle.concat(statistics))

        def update_from_zero(batch: Batch) -> Any:
            """Return one batch's statistics times (1 - BN_DECAY), as one vector.

            That is what a single update leaves in running statistics that start from zero.
            """
            _assign_parts(zeros, statistics)
            with paddle.no_grad(), precision.autocast(self.config):
                self.network(batch.images)
            return paddle.concat(statistics).numpy()

        self.set_training_mode()
        # This divides that factor out, and averages over the batches of all ranks.
        mean = average_statistics(batches, update_from_zero, BN_DECAY, self.group)
        _assign_parts(paddle.to_tensor(mean), statistics)

    def average_statistics_over_ranks(self) -> None:
        """Average BN's running statistics over the ranks, so that all evaluate the same network."""
        statistics = self.trained_statistics
        if self.group.size > 1 and statistics:
            mean = self.group.all_reduce_sum(paddle.concat(statistics)) / self.group.size
            _assign_parts(paddle.to_tensor(mean.astype(np.float32)), statistics)

    def get_rank_statistics(self) -> NDArray[Any]:
        """Return a row with this rank's BN statistics and, if there is one, a row of their average.

        They differ by rank inside an epoch, so a checkpoint there has to store each rank's.

        The average is the moving one of --ema-decay, whose values `self.average.shadow` holds.
        """
        statistics = paddle.concat(self.network.get_bn_statistics())
        rows = [statistics]
        if self.average and self.average.shadow is not None:
            rows.append(self.average.shadow[-len(statistics) :])  # they come after the weights
        return paddle.stack(rows).numpy()

    def set_rank_statistics(self, rows: NDArray[Any]) -> None:
        """Restore what `get_rank_statistics` returned."""
        # The second row, that of the moving average, is there only with --ema-decay.
        statistics, *averaged_statistics = paddle.to_tensor(rows.astype(np.float32))
        _assign_parts(statistics, self.network.get_bn_statistics())
        if self.average and self.average.shadow is not None:
            # `shadow` is one vector, of the averaged weights and then the averaged statistics.
            averaged_weights = self.average.shadow[: -len(statistics)]
            self.average.shadow = paddle.concat([averaged_weights, *averaged_statistics])

    def swap_average(self) -> None:
        """Exchange the trained weights with their moving average, if there is one."""
        if self.average:
            self.average.swap()
            self.average_statistics_over_ranks()


def _assign_parts(joined: paddle.Tensor, vectors: list[paddle.Tensor]) -> None:
    """Undo `paddle.concat(vectors)`: write each part of `joined` into its vector."""
    parts = joined.split([vector.shape[0] for vector in vectors])
    for vector, values in zip(vectors, parts, strict=True):
        paddle.assign(values, vector)


def _distribute(objective: Any, optimizer: Any, group: ProcessGroup) -> tuple[Any, Any]:
    """Wrap the objective and the optimiser so that gradients are averaged over the ranks.

    A single process gets them back unchanged, since Paddle's distributed API (fleet) refuses it.
    """
    if group.size == 1:
        return objective, optimizer
    with silence_output():
        return fleet.distributed_model(objective), fleet.distributed_optimizer(optimizer)


def freeze_backbone(network: ResNet) -> None:
    """Leave only the classifier trainable."""
    for name, parameter in network.named_parameters():
        parameter.trainable = name.startswith("fc.")  # "fc" is the classifier


def _find_frozen_norms(config: Config, network: ResNet) -> list[paddle.nn.Layer]:
    """Return the BN layers that keep their statistics in training."""
    frozen_parts = network.get_first_stages(config.frozen_stages)
    if config.freeze_backbone or config.freeze_bn:
        frozen_parts = [network]
    layers = []
    for part in frozen_parts:
        layers += part.sublayers(include_self=True)
    return [layer for layer in layers if isinstance(layer, paddle.nn.BatchNorm2D)]


def build(config: Config, network: ResNet, group: ProcessGroup) -> Trainer:
    """Freeze, cast, compile and distribute the network as the config asks, and add an optimiser."""
    if config.freeze_backbone:
        freeze_backbone(network)
    for part in network.get_first_stages(config.frozen_stages):
        for parameter in part.parameters():
            parameter.trainable = False
    precision.cast_network(config, network)

    backend = backends.choose(config)
    local_objective = backends.create_objective(backend, network, config.label_smoothing)
    objective, optimizer = _distribute(local_objective, optimizers.create(config, network), group)

    scaler = precision.LossScaler(config)
    trainer = Trainer(config, group, network, local_objective, objective, optimizer, scaler)
    if config.qat:
        trainer.range_updater = RangeUpdater(network, config.replicas or group.size, group.size)
    if config.ema_decay:
        trainer.average = MovingAverage(network)
    return trainer
