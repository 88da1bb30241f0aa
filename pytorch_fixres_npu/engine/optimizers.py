"""The optimiser and its learning rate schedule."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch

from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.engine.muon import Muon


def create(config: Config, device: Device, network: Any) -> torch.optim.Optimizer:
    parameters = [p for p in network.parameters() if p.requires_grad]
    groups: list[Any] = parameters
    if config.layer_decay < 1:
        from timm.optim import param_groups_layer_decay

        spared = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
        groups = param_groups_layer_decay(
            network, config.weight_decay, spared, layer_decay=config.layer_decay
        )
    elif not config.bn_weight_decay:  # BN's are the vectors; the last one is the classifier's bias
        is_bn = [p.ndim == 1 and p is not parameters[-1] for p in parameters]
        groups = [
            {"params": list(compress(parameters, (not own for own in is_bn)))},
            {"params": list(compress(parameters, is_bn)), "weight_decay": 0.0},
        ]
    # Under a loss scaler the fused kernel would skip steps without anyone knowing.
    is_fused = device.kind != "npu" and device.dtype(config) != torch.float16
    adamw: dict[str, Any] = {"weight_decay": config.weight_decay, "fused": is_fused or None}
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, 0.0, **adamw)
    if config.optimizer == "muon":
        dtype = torch.bfloat16 if device.dtype(config) == torch.bfloat16 else torch.float32
        return Muon(parameters, config.momentum, dtype, **adamw)
    return device.fused_sgd(
        config, groups, momentum=config.momentum, weight_decay=config.weight_decay
    )


def restore(optimizer: torch.optim.Optimizer, stored: Mapping[int, Mapping[str, Any]]) -> None:
    """Not load_state_dict: that would bring along another device's layout and options."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, values in stored.items():
        parameter, state = parameters[index], optimizer.state[parameters[index]]
        for name in ("momentum_buffer", "exp_avg", "exp_avg_sq"):
            if values.get(name) is not None:
                state[name] = torch.empty_like(parameter).copy_(values[name])
        if "step" in values:
            is_fused = optimizer.defaults.get("fused")
            state["step"] = values["step"].to(parameter.device if is_fused else "cpu")


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """`step` counts from the first of the epochs that the optimiser runs."""
    peak, epochs = config.lr, len(config.gradient_epochs)
    if config.optimizer == "sgd":
        peak = peak * config.batch_size * (config.replicas or 1) / 64
    if config.schedule == "triangle":
        steps = epochs * steps_per_epoch
        return peak * min((step + 1) / (steps / 4), (steps - step) / (steps * 3 / 4), 1)
    warmup = round(min(config.warmup_epochs, epochs) * steps_per_epoch)
    if step < warmup:
        return peak * (step + 1) / warmup
    if config.schedule == "step":
        return peak * 0.1 ** (step // steps_per_epoch // config.step_epochs)
    progress = (step - warmup) / (epochs * steps_per_epoch - warmup)
    return peak * (1 + math.cos(math.pi * progress)) / 2
