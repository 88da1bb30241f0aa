"""The optimiser, its schedule and its stored state."""

import math
from typing import Any

import paddle

from paddle_resnet.config import Config
from paddle_resnet.modeling.resnet import ResNet, StateDict


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """Linear warm-up, then a cosine to zero. `step` counts from the optimiser's first epoch."""
    peak = config.lr if config.optimizer == "AdamW" else config.lr * (config.replicas or 1)
    epochs = len(config.gradient_epochs)
    warmup = min(config.warmup_epochs, epochs) * steps_per_epoch
    if step < warmup:
        return config.warmup_start_lr + (peak - config.warmup_start_lr) * step / warmup
    progress = (step - warmup) / (epochs * steps_per_epoch - warmup)
    return peak * (1 + math.cos(math.pi * progress)) / 2


def _adamw(config: Config, network: ResNet) -> paddle.optimizer.AdamW:
    norms = [layer for layer in network.sublayers() if isinstance(layer, paddle.nn.BatchNorm2D)]
    spared = {p.name for norm in norms for p in norm.parameters() if not config.bn_weight_decay}
    return paddle.optimizer.AdamW(
        learning_rate=0.0,
        parameters=[p for p in network.parameters() if not p.stop_gradient],
        weight_decay=float(config.weight_decay),
        apply_decay_param_fun=lambda name: name not in spared,
    )


def create(config: Config, network: ResNet) -> paddle.optimizer.Optimizer:
    if config.optimizer == "AdamW":
        return _adamw(config, network)
    for layer in network.sublayers():
        if isinstance(layer, paddle.nn.BatchNorm2D) and not config.bn_weight_decay:
            for parameter in layer.parameters():
                parameter.regularizer = paddle.regularizer.L2Decay(0.0)
    return paddle.optimizer.Momentum(
        learning_rate=0.0,  # set before each step
        momentum=config.momentum,
        parameters=[p for p in network.parameters() if not p.stop_gradient],
        weight_decay=float(config.weight_decay),
        multi_precision=config.use_pure_fp16,
        use_multi_tensor=True,
    )


def state(optimizer: paddle.optimizer.Optimizer) -> dict[str, Any]:
    """Return the moments and float32 master weights, under Paddle's generated names."""
    tensors: dict[str, Any] = dict(optimizer.state_dict())
    tensors |= {master.name: master for master in tensors.pop("master_weights", {}).values()}
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def restore(
    optimizer: paddle.optimizer.Momentum, network: ResNet, velocities: StateDict, masters: StateDict
) -> None:
    """The inverse of `state`, from arrays that are named as the network's weights."""
    tensors: dict[str, Any] = {"master_weights": {}}
    for name, parameter in network.named_parameters():
        if parameter.stop_gradient:
            continue
        owner = parameter
        if parameter.dtype == paddle.float16:
            owner = paddle.to_tensor(masters.get(name, parameter)).astype("float32")
            owner.name = f"{parameter.name}_fp32_master_0"
            tensors["master_weights"][parameter.name] = owner
        # Absent where the layer was frozen or every step so far was skipped.
        velocity = velocities.get(name, paddle.zeros_like(owner))
        tensors[f"{owner.name}_velocity_0"] = paddle.to_tensor(velocity).astype("float32")
    optimizer.set_state_dict(tensors)
