"""The optimiser and its learning rate schedule."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.engine.muon import Muon

STEP_FACTOR = 0.1  # by which the step schedule multiplies the rate at each drop
_REFERENCE_BATCH = 64  # --lr of SGD is for a global batch of this many images


def create(config: Config, device: Device, network: Any) -> torch.optim.Optimizer:
    """Return the optimiser that --optimizer names. The trainer sets its rate at each step."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = _group_parameters(config, network, parameters)
    adamw_options: dict[str, Any] = {
        "weight_decay": config.weight_decay,
        "fused": True if device.can_fuse_optimizer(config) else None,  # None lets torch choose
    }
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=0.0, **adamw_options)
    if config.optimizer == "muon":
        dtype = torch.bfloat16 if device.dtype(config) == torch.bfloat16 else torch.float32
        return Muon(parameters, config.momentum, dtype, **adamw_options)
    return device.create_sgd(
        config, groups, momentum=config.momentum, weight_decay=config.weight_decay
    )


def _group_parameters(config: Config, network: Any, parameters: list[torch.Tensor]) -> list[Any]:
    """Return the parameters, in groups if some get a lower rate or no weight decay."""
    if config.layer_decay < 1:
        from timm.optim import param_groups_layer_decay

        undecayed_names = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
        groups: list[Any] = param_groups_layer_decay(
            network, config.weight_decay, undecayed_names, layer_decay=config.layer_decay
        )
        return groups
    # Weight decay applies to all parameters, those of batch normalisation included.
    if config.bn_weight_decay:
        return parameters
    classifier_bias = parameters[-1]
    decayed = []
    undecayed = []
    for parameter in parameters:
        is_of_batch_norm = parameter.ndim == 1 and parameter is not classifier_bias
        if is_of_batch_norm:
            undecayed.append(parameter)
        else:
            decayed.append(parameter)
    return [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]


def restore(optimizer: torch.optim.Optimizer, stored: Mapping[int, Mapping[str, Any]]) -> None:
    """Load the "state" of a saved optimiser: its momenta and step counts.

    `load_state_dict` would also bring along the layout and options of the device that saved it.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, values in stored.items():
        parameter = parameters[index]
        state = optimizer.state[parameter]
        for name in ("momentum_buffer", "exp_avg", "exp_avg_sq"):
            if values.get(name) is not None:
                state[name] = torch.empty_like(parameter).copy_(values[name])
        if "step" in values:  # only a fused optimiser counts on the device
            is_fused = optimizer.defaults.get("fused")
            state["step"] = values["step"].to(parameter.device if is_fused else "cpu")


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """Return a step's rate. `step` counts from the first epoch in which the optimiser runs."""
    peak = config.lr
    # SGD's rate grows with the images of a step, which has `replicas` batches.
    if config.optimizer == "sgd":
        peak = peak * config.batch_size * (config.replicas or 1) / _REFERENCE_BATCH
    epochs = len(config.gradient_epochs)
    total_steps = epochs * steps_per_epoch
    if config.schedule == "triangle":  # it rises for a quarter of the steps, and then falls
        rising = (step + 1) / (total_steps / 4)
        falling = (total_steps - step) / (total_steps * 3 / 4)
        return peak * min(rising, falling, 1)
    warmup_steps = round(min(config.warmup_epochs, epochs) * steps_per_epoch)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    if config.schedule == "step":
        epoch = step // steps_per_epoch
        return peak * STEP_FACTOR ** (epoch // config.step_epochs)
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    return peak * (1 + math.cos(math.pi * progress)) / 2
