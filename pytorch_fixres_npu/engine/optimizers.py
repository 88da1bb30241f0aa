"""The optimiser and its learning rate schedule."""

import math

import torch

from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.device import Device


def create(config: Config, device: Device, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    return device.fused_sgd(
        config, parameters, momentum=config.momentum, weight_decay=config.weight_decay
    )


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    peak = config.learning_rate * config.batch_size * (config.replicas or 1) / 64
    warmup = round(min(config.warmup_epochs, config.epochs) * steps_per_epoch)
    if step < warmup:
        return peak * (step + 1) / warmup
    if config.schedule == "step":
        return peak * 0.1 ** (step // steps_per_epoch // config.step_epochs)
    progress = (step - warmup) / (config.epochs * steps_per_epoch - warmup)
    return peak * (1 + math.cos(math.pi * progress)) / 2
