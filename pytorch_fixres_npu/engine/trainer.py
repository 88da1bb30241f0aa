"""The training step."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.run.recalibration import average_statistics
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Batch
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import optimizers
from pytorch_fixres_npu.engine.average import Average
from pytorch_fixres_npu.modeling import fine_tuning, networks
from pytorch_fixres_npu.modeling.objective import Objective

BN_DECAY = 0.9  # torch calls the rest, 0.1, the momentum


def _data_parallel(module: nn.Module) -> DistributedDataParallel:
    """Wrap in DDP without syncing BN's buffers, an option that older versions name differently."""
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
    return DistributedDataParallel(module, **options)


class Trainer:
    def __init__(self, config: Config, group: ProcessGroup, network: nn.Module) -> None:
        self.config, self.group, device = config, group, group.device
        self.network = device.adopt(network)
        self.micro_batches = (config.replicas or group.size) // group.size
        if config.is_finetune:
            self.network.requires_grad_(False)
            for name in fine_tuning.trained(config.model):
                self.network.get_submodule(name).requires_grad_(True)
        self._frozen = networks.first_stages(config.model, self.network, config.frozen_stages)
        for module in self._frozen:
            module.requires_grad_(False)
        self.average = Average(self.network) if config.ema_decay else None
        self.trained = [p for p in self.network.parameters() if p.requires_grad]
        self.optimizer = optimizers.create(config, device, self.network)
        self.scaler = device.scaler(config)
        self.optimizer.register_step_post_hook(self._count_update)
        self.updates = self.skipped = 0
        # NpuFusedSGD joins the gradients in one buffer, and a CUDA graph reuses its own for the
        # next micro-batch, so in both cases they must stay where they are.
        self._keeps_gradients = device.kind == "npu" or self.micro_batches > 1
        for parameter in self.trained if self._keeps_gradients else ():
            parameter.grad = torch.zeros_like(parameter)
        self.objective = device.compiled(config, Objective(config, self.network, device))
        if group.size > 1:
            self.objective = _data_parallel(self.objective)

    def _count_update(self, *_: Any) -> None:
        self.updates += 1

    def set_training(self) -> None:
        config = self.config
        self.network.train(not (config.is_finetune or config.freeze_bn))
        if config.is_finetune and not config.freeze_bn:
            for name in fine_tuning.in_training_mode(config.model, self.network):
                self.network.get_submodule(name).train()
        for module in self._frozen:
            module.eval()

    def step(self, batches: Iterator[Batch], lr: float) -> torch.Tensor:
        """Do one optimiser step, with gradient accumulation. Returns its loss and top-1."""
        count, results, updates = self.micro_batches, [], self.updates
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = lr * parameters.get("lr_scale", 1)
        for index, batch in enumerate(self._as_replicas(itertools.islice(batches, count)), start=1):
            if self.group.device.kind == "cuda":
                torch.compiler.cudagraph_mark_step_begin()
            is_early = self.group.size > 1 and index < count
            with self.objective.no_sync() if is_early else nullcontext():
                loss, result = self.objective(batch.pixels, batch.labels, batch.draws)
                results.append(result.detach() / count)  # a copy: the graph's output is reused
                self.scaler.scale(loss / count).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        self.skipped += self.updates == updates
        return torch.stack(results).sum(0)

    def _statistics(self) -> list[torch.Tensor]:
        norms = [m for m in self.network.modules() if isinstance(m, nn.BatchNorm2d) and m.training]
        return [b for norm in norms for b in norm.buffers() if b.is_floating_point()]

    def _as_replicas(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Start each batch from the same BN statistics and average them after, as devices would."""
        if self.micro_batches == 1 or not (statistics := self._statistics()):
            yield from batches
            return
        start, ends = torch.cat(statistics), []
        for batch in batches:
            yield batch
            ends.append(torch.cat(statistics))
            is_last = len(ends) == self.micro_batches
            _assign(statistics, torch.stack(ends).mean(0) if is_last else start)

    def recalibrate(self, batches: Iterable[Batch]) -> None:
        """Give BN the statistics of the current weights on these batches, in float32."""
        device, statistics = self.group.device, self._statistics()
        if not statistics:
            return
        augment = Augment(device.layout, self.config.mean, self.config.std).to(device.place)

        @torch.no_grad()
        def from_zero(batch: Batch) -> Any:
            for tensor in statistics:
                tensor.zero_()
            self.network(augment(batch.pixels, batch.draws))
            return torch.cat(statistics).cpu().numpy()

        mean = average_statistics(batches, from_zero, BN_DECAY, self.group)
        _assign(statistics, torch.from_numpy(mean).to(device.place))

    def average_statistics(self) -> None:
        """Average BN's running statistics over the ranks, so that all evaluate the same network."""
        if self.group.size > 1 and self._statistics():
            joined = torch.cat(self._statistics())
            torch.distributed.all_reduce(joined)
            _assign(self._statistics(), joined / self.group.size)

    def swap_average(self) -> None:
        if self.average:
            self.average.swap()
            self.average_statistics()

    def _of_this_rank(self) -> list[torch.Tensor]:
        buffers = [b for b in self.network.buffers() if b.is_floating_point()]
        return buffers + (self.average.other[-len(buffers) :] if self.average and buffers else [])

    def own_statistics(self) -> Any:
        """Return BN's statistics and their moving average, which differ by rank in an epoch."""
        return np.concatenate([[], *(t.flatten().cpu().numpy() for t in self._of_this_rank())])

    def set_own_statistics(self, values: Any) -> None:
        tensors = self._of_this_rank()
        parts = torch.from_numpy(values).split([tensor.numel() for tensor in tensors] or 1)
        for tensor, part in zip(tensors, parts, strict=False):
            tensor.copy_(part.view_as(tensor))


def _assign(tensors: list[torch.Tensor], joined: torch.Tensor) -> None:
    torch._foreach_copy_(tensors, joined.split([len(tensor) for tensor in tensors]))
