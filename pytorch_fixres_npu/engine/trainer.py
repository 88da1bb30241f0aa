"""The training step."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.run.recalibration import average_statistics
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.batches import Batch
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import optimizers
from pytorch_fixres_npu.engine.average import MovingAverage
from pytorch_fixres_npu.modeling import fine_tuning, heads, networks, small_grids
from pytorch_fixres_npu.modeling.objective import Objective

BN_DECAY = 0.9  # of batch normalisation's running statistics; torch calls 1 - 0.9 the momentum


def _wrap_in_ddp(module: nn.Module) -> DistributedDataParallel:
    """Wrap a module in DistributedDataParallel, with each rank keeping its BatchNorm statistics.

    Older versions of PyTorch have another name for that option.
    """
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
    return DistributedDataParallel(module, **options)


class Trainer:
    """A network on its device with its optimiser, and one step of training them.

    A step takes `config.replicas` batches, as that many devices would. With fewer ranks, each rank
    takes several of them in turn, its micro-batches, and accumulates their gradients.
    """

    def __init__(
        self, config: Config, group: ProcessGroup, network: nn.Module, *, compiles: bool = False
    ) -> None:
        device = group.device
        self.config = config
        self.group = group
        self.network = device.place_network(network)
        self.backbone = heads.get_backbone(self.network)  # what the steps train
        self.micro_batches = (config.replicas or group.size) // group.size

        if config.is_finetune:
            self.network.requires_grad_(requires_grad=False)
            for name in fine_tuning.list_trained_modules(config.model):
                self.backbone.get_submodule(name).requires_grad_(requires_grad=True)
        # The modules that --frozen-stages keeps as they are.
        self._frozen = networks.get_first_stages(config.model, self.backbone, config.frozen_stages)
        for module in self._frozen:
            module.requires_grad_(requires_grad=False)

        self.average = MovingAverage(self.backbone) if config.ema_decay else None
        self.optimizer = optimizers.create(config, device, self.backbone)
        self.scaler = device.create_loss_scaler(config)
        self.optimizer.register_step_post_hook(self._count_update)
        self.updates = 0
        self.skipped_steps = 0  # by the loss scaler, because their gradients overflowed

        # NpuFusedSGD joins the gradients in one buffer, and a CUDA graph reuses its buffer for the
        # next micro-batch, so in both cases the gradients must stay where they are.
        self._keeps_gradients = device.kind == "npu" or self.micro_batches > 1
        if self._keeps_gradients:
            for parameter in self.network.parameters():
                if parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)

        self.objective: Any = Objective(config, self.backbone, device)
        if compiles:
            self.objective = device.compile(self.objective)
        elif device.kind == "cpu":
            small_grids.speed_up(self.backbone)
        if group.size > 1:
            self.objective = _wrap_in_ddp(self.objective)

    @property
    def images_per_step(self) -> int:
        """The global batch size."""
        return self.config.batch_size * self.micro_batches * self.group.size

    def _count_update(self, *_: Any) -> None:
        """Count a step that the optimiser has really taken, which the loss scaler may prevent."""
        self.updates += 1

    def set_training(self) -> None:
        """Put the network in training mode, except the parts whose statistics must not change."""
        config = self.config
        if config.freeze_bn:
            self.network.eval()
        elif config.is_finetune:
            self.network.eval()
            for name in fine_tuning.list_modules_in_training_mode(config.model, self.backbone):
                self.backbone.get_submodule(name).train()
        else:
            self.network.train()
        for module in self._frozen:
            module.eval()

    def step(self, batches: Iterator[Batch], lr: float) -> torch.Tensor:
        """Do one optimiser step on the next micro-batches, and return its [loss, top-1]."""
        # With --layer-decay, a group of earlier layers has an `lr_scale` below 1.
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = lr * parameter_group.get("lr_scale", 1)
        count = self.micro_batches
        micro_batches = self._imitate_replicas(itertools.islice(batches, count))
        scores = []
        for number, batch in enumerate(micro_batches, start=1):
            if self.group.device.kind == "cuda":
                torch.compiler.cudagraph_mark_step_begin()
            # The ranks exchange gradients only in the last backward pass of a step.
            defers_all_reduce = self.group.size > 1 and number < count
            with self.objective.no_sync() if defers_all_reduce else nullcontext():
                # `draws` are the random numbers for the batch's augmentation on the device.
                loss, batch_scores = self.objective(batch.pixels, batch.labels, batch.draws)
                scores.append(batch_scores.detach() / count)  # a copy: the graph reuses its output
                self.scaler.scale(loss / count).backward()
        updates_before = self.updates
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        if self.updates == updates_before:
            self.skipped_steps += 1
        return torch.stack(scores).sum(0)

    def _get_running_statistics(self) -> list[torch.Tensor]:
        """Return the running means and variances of the BatchNorms that are in training mode."""
        statistics = []
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d) and module.training:
                statistics += [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        return statistics

    def _imitate_replicas(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield a step's micro-batches, and treat BatchNorm as if each ran on its own device.

        Each starts from the same running statistics, and the step ends with the mean of those that
        they leave. Otherwise the statistics would depend on the number of ranks.
        """
        statistics = self._get_running_statistics() if self.micro_batches > 1 else []
        if not statistics:
            yield from batches
            return
        before_step = torch.cat(statistics)
        after_each_batch = []
        for batch in batches:
            yield batch
            after_each_batch.append(torch.cat(statistics))
            if len(after_each_batch) < self.micro_batches:
                _copy_into(statistics, before_step)
            else:
                _copy_into(statistics, torch.stack(after_each_batch).mean(0))

    def recalibrate(self, batches: Iterable[Batch]) -> None:
        """Give BatchNorm the statistics of the current weights on these batches, in float32."""
        statistics = self._get_running_statistics()
        if not statistics:
            return
        device = self.group.device
        augment = Augment(device.layout, self.config.mean, self.config.std).to(device.place)

        @torch.no_grad()
        def update_from_zero(batch: Batch) -> Any:
            """Return the batch's statistics times 1 - BN_DECAY."""
            for tensor in statistics:
                tensor.zero_()
            self.backbone(augment(batch.pixels, batch.draws))
            return torch.cat(statistics).cpu().numpy()

        mean = average_statistics(batches, update_from_zero, BN_DECAY, self.group)
        _copy_into(statistics, torch.from_numpy(mean).to(device.place))

    def average_statistics(self) -> None:
        """Average the running statistics over the ranks, so that all evaluate the same network."""
        statistics = self._get_running_statistics()
        if self.group.size > 1 and statistics:
            total = torch.cat(statistics)
            torch.distributed.all_reduce(total)
            _copy_into(statistics, total / self.group.size)

    def swap_average(self) -> None:
        """Exchange the trained weights and their moving average, if there is one."""
        if self.average:
            self.average.swap()
            self.average_statistics()

    def _get_rank_tensors(self) -> list[torch.Tensor]:
        """Return what differs by rank inside an epoch: the statistics and their moving average."""
        buffers = [buffer for buffer in self.backbone.buffers() if buffer.is_floating_point()]
        if self.average and buffers:
            # `spare` has a second copy of the parameters, and after those one of these buffers.
            return buffers + self.average.spare[-len(buffers) :]
        return buffers

    def pack_rank_statistics(self) -> NDArray[np.float64]:
        """Return this rank's statistics as one vector, for a checkpoint inside an epoch."""
        arrays = [tensor.flatten().cpu().numpy() for tensor in self._get_rank_tensors()]
        return np.concatenate([np.zeros(0), *arrays])  # a network may have none

    def restore_rank_statistics(self, packed: NDArray[Any]) -> None:
        """Put back what `pack_rank_statistics` returned."""
        tensors = self._get_rank_tensors()
        if not tensors:
            return
        parts = torch.from_numpy(packed).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


def _copy_into(vectors: list[torch.Tensor], concatenated: torch.Tensor) -> None:
    """Undo `torch.cat(vectors)` in place."""
    torch._foreach_copy_(vectors, concatenated.split([len(vector) for vector in vectors]))
