"""The optimiser, its schedule and its stored state."""

import math
from typing import Any

import paddle

from paddle_resnet.config import Config
from paddle_resnet.modeling.resnet import ResNet, StateDict


def compute_learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """Return the rate at a step: a linear warm-up, then a cosine to zero.

    `step` counts from the first epoch that uses the optimiser, and `config.gradient_epochs` are
    all such epochs. An earlier one may have fitted the classifier alone.
    """
    peak = config.lr
    if config.optimizer != "AdamW":
        peak *= config.replicas or 1  # the linear scaling rule: --lr is for one replica's batch
    epochs = len(config.gradient_epochs)
    warmup_steps = min(config.warmup_epochs, epochs) * steps_per_epoch
    if step < warmup_steps:
        return config.warmup_start_lr + (peak - config.warmup_start_lr) * step / warmup_steps
    progress = (step - warmup_steps) / (epochs * steps_per_epoch - warmup_steps)
    return peak * (1 + math.cos(math.pi * progress)) / 2


def _list_undecayed_parameters(config: Config, network: ResNet) -> list[Any]:
    """Return the parameters without weight decay: BN's, unless --bn-weight-decay is given."""
    parameters: list[Any] = []
    if not config.bn_weight_decay:
        for layer in network.sublayers():
            if isinstance(layer, paddle.nn.BatchNorm2D):
                parameters += layer.parameters()
    return parameters


def create(config: Config, network: ResNet) -> paddle.optimizer.Optimizer:
    """Create the optimiser. Its learning rate is set before each step."""
    undecayed = _list_undecayed_parameters(config, network)
    if config.optimizer == "AdamW":
        undecayed_names = {parameter.name for parameter in undecayed}
        return paddle.optimizer.AdamW(
            learning_rate=0.0,
            parameters=network.get_trained_parameters(),
            weight_decay=float(config.weight_decay),
            apply_decay_param_fun=lambda name: name not in undecayed_names,
        )
    for parameter in undecayed:
        parameter.regularizer = paddle.regularizer.L2Decay(0.0)  # overrides the optimiser's
    return paddle.optimizer.Momentum(
        learning_rate=0.0,
        momentum=config.momentum,
        parameters=network.get_trained_parameters(),
        weight_decay=float(config.weight_decay),
        multi_precision=config.use_pure_fp16,
        use_multi_tensor=True,
    )


def copy_state(optimizer: paddle.optimizer.Optimizer) -> dict[str, Any]:
    """Return the moments and float32 master weights as arrays, under Paddle's generated names."""
    tensors: dict[str, Any] = dict(optimizer.state_dict())
    master_weights = tensors.pop("master_weights", {})
    for master in master_weights.values():
        tensors[master.name] = master
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def restore_momentum(
    optimizer: paddle.optimizer.Momentum, network: ResNet, velocities: StateDict, masters: StateDict
) -> None:
    """Load velocities and master weights, which are named as the network's weights are.

    Paddle keeps a float16 parameter's velocity under the name of its float32 master copy.
    """
    state: dict[str, Any] = {"master_weights": {}}
    for name, parameter in network.named_parameters():
        if parameter.stop_gradient:  # it is not trained
            continue
        # The tensor that the optimiser updates: the parameter itself, or its master copy.
        updated = parameter
        if parameter.dtype == paddle.float16:
            updated = paddle.to_tensor(masters.get(name, parameter)).astype("float32")
            updated.name = f"{parameter.name}_fp32_master_0"
            state["master_weights"][parameter.name] = updated
        # A velocity is absent where the layer was frozen or every step so far was skipped.
        velocity = velocities.get(name, paddle.zeros_like(updated))
        state[f"{updated.name}_velocity_0"] = paddle.to_tensor(velocity).astype("float32")
    optimizer.set_state_dict(state)
