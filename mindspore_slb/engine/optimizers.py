"""The optimisers, and their state in a checkpoint."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, nn

from mindspore_slb.config import Config
from mindspore_slb.modeling import slb
from mindspore_slb.modeling.parameters import assign
from mindspore_slb.packed.structure import Arrays

LearningRates = float | list[float]  # one for all steps, or one for each

_ADAM_BETA1 = 0.9
_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-8


def build_optimizer(config: Config, network: nn.Cell, rates: LearningRates) -> nn.Optimizer:
    """Build the optimiser of --optimizer for the network's trainable parameters."""
    parameters = network.trainable_params()
    if config.optimizer == "AdamW":  # it needs no loss scale, since Adam normalises the gradients
        return _build_adamw(config, parameters, rates)
    # "order_params" makes MindSpore keep the network's order of parameters, and not the groups'.
    groups = [*_group_by_weight_decay(config, parameters), {"order_params": parameters}]
    return nn.Momentum(groups, rates, config.momentum, loss_scale=config.loss_scale)


def _group_by_weight_decay(config: Config, parameters: list[Parameter]) -> list[dict[str, Any]]:
    """Return parameter groups. Batch normalisation and biases decay only with --decay-bn."""
    decayed = []
    undecayed = []
    for parameter in parameters:
        if parameter.ndim > 1 or config.decay_bn:
            decayed.append(parameter)
        else:
            undecayed.append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _build_adamw(config: Config, parameters: list[Parameter], rates: LearningRates) -> nn.Optimizer:
    """Build AdamW with the learning `rates`.

    The parameters that the search trains, its scores or latent numbers, get no weight decay. Their
    rates follow the same schedule, scaled so that its peak is --search-lr.
    """
    if isinstance(rates, list):
        rates = _apply_bias_correction(rates)
    ordinary = [parameter for parameter in parameters if not slb.is_search_state(parameter.name)]
    searched = [parameter for parameter in parameters if slb.is_search_state(parameter.name)]
    groups = _group_by_weight_decay(config, ordinary)
    if searched:
        search_factor = config.search_lr / config.lr if config.lr else 0.0
        search_rates = np.multiply(rates, search_factor).tolist()
        groups.append({"params": searched, "weight_decay": 0.0, "lr": search_rates})
    groups.append({"order_params": parameters})
    return nn.AdamWeightDecay(groups, rates, _ADAM_BETA1, _ADAM_BETA2, eps=_ADAM_EPSILON)


def _apply_bias_correction(rates: list[float]) -> list[float]:
    """Multiply each step's rate by Adam's bias correction, which MindSpore's AdamW lacks."""
    step = np.arange(1, len(rates) + 1)
    corrected = np.array(rates) * np.sqrt(1 - _ADAM_BETA2**step) / (1 - _ADAM_BETA1**step)
    return [float(rate) for rate in corrected]


def read_state(model: ms.Model) -> Arrays:
    """Return the moments and the step counters of a model's optimiser."""
    return {name: parameter.asnumpy() for name, parameter in _find_state(model).items()}


def restore_state(model: ms.Model, state: Arrays) -> None:
    """Set those of the optimiser's moments and step counters that `state` has."""
    for name, parameter in _find_state(model).items():
        if name in state:
            assign(parameter, state[name])


def keep_only_momentum(state: Arrays) -> Arrays:
    """Return only SGD's momentum of an optimiser's state.

    That is all that a new optimiser takes over from an earlier one, since its steps count from 0.
    """
    return {name: values for name, values in state.items() if name.startswith("moments.")}


def _find_state(model: ms.Model) -> dict[str, Parameter]:
    """Return the parameters that hold the optimiser's state, by their names in a checkpoint.

    Boost's gradient freezing has a step counter of its own, and an optimiser for each set of layers
    that it trains. The first of those trains all layers, and its names have no prefix.
    """
    train_step = model.train_network
    state = {}
    if hasattr(train_step, "step"):
        state["boost_step"] = train_step.step
    all_optimizers = getattr(train_step.optimizer, "opts", [train_step.optimizer])
    for index, optimizer in enumerate(all_optimizers):
        prefix = f"boost_{index}." if index > 0 else ""
        state[f"{prefix}global_step"] = optimizer.global_step
        is_sgd = hasattr(optimizer, "moments")
        attributes = ["moments"] if is_sgd else ["moments1", "moments2"]
        for attribute in attributes:
            moments = getattr(optimizer, attribute)
            for parameter, moment in zip(optimizer.parameters, moments, strict=True):
                state[f"{prefix}{attribute}.{parameter.name}"] = moment
    return state
