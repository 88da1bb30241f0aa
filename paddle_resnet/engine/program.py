"""The training program: `build` compiles it, and `dist_optimizer` shares it."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from common.images.tuning.augmentation import MixedLabels
from common.logging import silence_output
from common.run.recalibration import average_statistics
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import optimizers, precision
from paddle_resnet.engine.average import Average
from paddle_resnet.modeling.quantisation import Ranges
from paddle_resnet.modeling.resnet import BN_DECAY, ResNet
from paddle_resnet.modeling.sparsity import Masks

FETCHES = ("loss", "top1", "top5")
# On a CPU, log_softmax takes a time quadratic in the classes. Up to ImageNet's count that is
# little, and it keeps the rounding that the recipes' results were trained with.
_FEW_CLASSES = 1000


class Objective(paddle.nn.Layer):
    """From the feeds `data` and `label` to the loss, and to the fetches in one tensor."""

    def __init__(self, network: ResNet, smoothing: float) -> None:
        super().__init__()
        self.network, self.smoothing = network, smoothing

    def forward(
        self,
        data: paddle.Tensor,
        label: paddle.Tensor,
        other: paddle.Tensor | None = None,
        share: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor, ...]:
        """A mixed image has a `share` of the label `other`."""
        logits = self.network(data).astype("float32")
        if logits.shape[1] <= _FEW_CLASSES:
            log_p = paddle.nn.functional.log_softmax(logits)
        else:
            log_p = logits - paddle.logsumexp(logits, 1, keepdim=True)
        own = (log_p * paddle.nn.functional.one_hot(label, logits.shape[1])).sum(1, keepdim=True)
        right = own
        if other is not None and share is not None:
            second = (log_p * paddle.nn.functional.one_hot(other, logits.shape[1])).sum(1)
            right = (1 - share) * own[:, 0] + share * second
        loss = -(1 - self.smoothing) * right.mean() - self.smoothing * log_p.mean()
        ahead = (log_p > own).astype("float32").sum(1)
        top1, top5 = (ahead < 1).astype("float32").mean(), (ahead < 5).astype("float32").mean()
        return loss, paddle.stack([loss.detach(), top1, top5])


@dataclass
class Program:
    config: Config
    group: ProcessGroup
    network: ResNet
    objective: Any  # static unless --eager; data parallel with several ranks
    optimizer: Any
    scaler: precision.LossScaler
    ranges: Ranges | None = None
    masks: Masks = field(default_factory=dict)
    _masked: list[tuple[paddle.Tensor, paddle.Tensor]] = field(default_factory=list)
    average: Average | None = None

    @property
    def micro_batches(self) -> int:
        return (self.config.replicas or self.group.size) // self.group.size

    def set_training(self) -> None:
        self.objective.train()
        for norm in frozen_norms(self.config, self.network):
            norm.eval()

    @cached_property
    def statistics(self) -> list[paddle.Tensor]:
        """The running means and variances of the BN layers that are not frozen."""
        frozen = {id(t) for n in frozen_norms(self.config, self.network) for t in n.parameters()}
        return [tensor for tensor in self.network.statistics() if id(tensor) not in frozen]

    def prune(self, masks: Masks) -> None:
        """Zero the weights outside `masks`, now and after each step."""
        self.masks, named = masks, self.network.state_dict()
        self._masked = [
            (named[n], paddle.to_tensor(masks[n]).astype(named[n].dtype)) for n in masks
        ]
        self._apply_masks()

    def _apply_masks(self) -> None:
        with paddle.no_grad():
            for weight, mask in self._masked:
                weight.multiply_(mask)

    def step(self, batches: Iterator[Batch]) -> paddle.Tensor | None:
        """Do one optimiser step, with gradient accumulation.

        Returns the fetches, or None if AMP skipped it.
        """
        count = self.micro_batches
        fetches = []
        for index, batch in enumerate(self._as_replicas(itertools.islice(batches, count)), start=1):
            labels = batch.labels if isinstance(batch.labels, MixedLabels) else [batch.labels]
            is_early = self.group.size > 1 and index < count
            with self.objective.no_sync() if is_early else nullcontext():
                with precision.autocast(self.config):
                    loss, fetched = self.objective(batch.images, *labels)
                self.scaler.backward(loss / count)
            fetches.append(fetched.detach())
            if self.ranges:
                self.ranges.note()
        with paddle.utils.unique_name.guard():  # the first step names the optimiser's state
            updated = self.scaler.step(self.optimizer)
        self._apply_masks()
        if self.ranges:
            self.ranges.update()
        self.optimizer.clear_grad(set_to_zero=self.group.size > 1)
        return paddle.add_n(fetches) / count if updated else None

    def _as_replicas(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Start each batch from the same BN statistics and average them after, as devices would."""
        if self.micro_batches == 1 or not self.statistics:
            yield from batches
            return
        start, ends = paddle.concat(self.statistics), []
        for batch in batches:
            yield batch
            ends.append(paddle.concat(self.statistics))
            is_last = len(ends) == self.micro_batches
            self._set_statistics(paddle.add_n(ends) / len(ends) if is_last else start)

    def _set_statistics(self, joined: paddle.Tensor, tensors: Any = None) -> None:
        tensors = tensors or self.statistics
        for tensor, values in zip(
            tensors, joined.split([t.shape[0] for t in tensors]), strict=True
        ):
            paddle.assign(values, tensor)

    def recalibrate(self, batches: Iterable[Batch]) -> None:
        """Give BN the statistics of the current weights on these batches."""
        zeros = paddle.zeros_like(paddle.concat(self.statistics))

        def from_zero(batch: Batch) -> Any:
            self._set_statistics(zeros)
            with paddle.no_grad(), precision.autocast(self.config):
                self.network(batch.images)
            return paddle.concat(self.statistics).numpy()

        self.set_training()
        mean = average_statistics(batches, from_zero, BN_DECAY, self.group)
        self._set_statistics(paddle.to_tensor(mean))

    def average_statistics(self) -> None:
        """Average BN's running statistics over the ranks, so that all evaluate the same network."""
        if self.group.size > 1 and self.statistics:
            mean = self.group.all_reduce_sum(paddle.concat(self.statistics)) / self.group.size
            self._set_statistics(paddle.to_tensor(mean.astype(np.float32)))

    def own_statistics(self) -> Any:
        """Return BN's statistics and their moving average, which differ by rank in an epoch."""
        own = paddle.concat(self.network.statistics())
        other = self.average.other if self.average else None
        return paddle.stack([own] if other is None else [own, other[-len(own) :]]).numpy()

    def set_own_statistics(self, rows: Any) -> None:
        own, *averaged = paddle.to_tensor(rows.astype(np.float32))
        self._set_statistics(own, self.network.statistics())
        if self.average and self.average.other is not None:
            self.average.other = paddle.concat([self.average.other[: -len(own)], *averaged])

    def swap_average(self) -> None:
        if self.average:
            self.average.swap()
            self.average_statistics()


def dist_optimizer(objective: Any, optimizer: Any, group: ProcessGroup) -> tuple[Any, Any]:
    """Average gradients over the ranks. Fleet refuses a single process, which needs no wrapper."""
    if group.size == 1:
        return objective, optimizer
    with silence_output():
        return fleet.distributed_model(objective), fleet.distributed_optimizer(optimizer)


def freeze_backbone(network: ResNet) -> None:
    for name, parameter in network.named_parameters():
        parameter.trainable = name.startswith("fc.")


def frozen_norms(config: Config, network: ResNet) -> list[paddle.nn.Layer]:
    """Return the BN layers that keep their statistics."""
    is_all = config.freeze_backbone or config.freeze_bn
    parts = [network] if is_all else network.first_stages(config.frozen_stages)
    layers = (layer for part in parts for layer in part.sublayers(include_self=True))
    return [layer for layer in layers if isinstance(layer, paddle.nn.BatchNorm2D)]


def build(config: Config, network: ResNet, group: ProcessGroup) -> Program:
    if config.freeze_backbone:
        freeze_backbone(network)
    for part in network.first_stages(config.frozen_stages):
        for parameter in part.parameters():
            parameter.trainable = False
    precision.cast_network(config, network)
    objective: Any = Objective(network, config.label_smoothing)
    if not config.eager:
        # On a GPU the CINN compiler does the fusions that the reference switched on one by one.
        backend: Any = None if group.gpu is None else "CINN"
        objective = paddle.jit.to_static(objective, full_graph=True, backend=backend)
    objective, optimizer = dist_optimizer(objective, optimizers.create(config, network), group)
    ranges = Ranges(network, config.replicas or group.size, group.size) if config.qat else None
    scaler = precision.LossScaler(config)
    average = Average(network) if config.ema_decay else None
    return Program(config, group, network, objective, optimizer, scaler, ranges, average=average)
