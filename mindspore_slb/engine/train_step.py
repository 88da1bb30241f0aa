"""The `ms.Model` that joins the network, the loss and the optimiser into a training step."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindspore_slb.config import NO_BOOST, Config
from mindspore_slb.engine.accumulation import AccumulateGradients
from mindspore_slb.engine.optimizers import LearningRates, build_optimizer
from mindspore_slb.modeling.losses import Distillation, SmoothedCrossEntropy

_BENCHMARK_RATE = 1e-3  # any learning rate at which the weights stay finite


def build_model(
    config: Config,
    network: Any,
    rates: LearningRates,
    boost_level: str = NO_BOOST,
    teacher: Any = None,
    batches_per_step: int = 1,
) -> Any:
    """Build the `ms.Model`. With a `teacher` network, its loss is that of distillation.

    With several batches in a step, it must be trained with an `AccumulationCallback`.

    `boost_level` is that of MindSpore Boost, which speeds training up by freezing layers in turn.

    `rates` is one learning rate for all steps, or a list with one for each.
    """
    smoothing = config.label_smooth_factor if config.use_label_smooth else 0.0
    label_loss = SmoothedCrossEntropy(smoothing)
    optimizer = build_optimizer(config, network, rates)
    boost_options = _prepare_boost(boost_level, rates, config.seed)
    names = [(parameter, parameter.name) for parameter in network.get_parameters()]

    # `ms.Model` takes a network and a loss, or one cell that computes its own loss.
    cell = network if teacher is None else Distillation(network, teacher, label_loss)
    loss = label_loss if teacher is None else None
    if batches_per_step > 1:
        with_loss = cell if loss is None else nn.WithLossCell(cell, loss)
        step = AccumulateGradients(with_loss, optimizer, config.loss_scale, batches_per_step)
        model = ms.Model(step)
    else:
        # With drop_overflow_update off, no step is skipped, and the optimiser undoes the scale.
        scale = ms.amp.FixedLossScaleManager(config.loss_scale, drop_overflow_update=False)
        model = ms.Model(
            cell,
            loss,
            optimizer,
            boost_level=boost_level,
            loss_scale_manager=scale,
            **boost_options,
        )
    for parameter, name in names:  # Boost has renamed them
        parameter.name = name
    return model


def _prepare_boost(level: str, rates: LearningRates, seed: int) -> dict[str, Any]:
    """Reset MindSpore Boost's global state, and return the keywords of `ms.Model` for a level."""
    ms.boost.AutoBoost._instance = None  # a singleton, which would keep the first model's level
    if level == NO_BOOST:
        return {}
    assert isinstance(rates, list), "gradient freezing needs the number of steps"
    np.random.seed(seed)  # it draws the layers to freeze from NumPy's global state
    # less_bn stays off: it would train another network than the one that is exported.
    features = {"mode": "manual", "less_bn": False, "grad_freeze": True, "adasum": level == "O2"}
    return {
        "boost_config_dict": {"boost": features, "grad_freeze": {"total_steps": len(rates)}},
        "metrics": {"loss"},  # without one, Boost does nothing
    }


def build_timed_step(config: Config, network: Any) -> Callable[[Tensor, Tensor], Any]:
    """Return a function that takes one training step on images and labels, for benchmarks.

    The function reads the loss, and so returns only when the device has finished the step.
    """
    step = build_model(config, network, _BENCHMARK_RATE).train_network.set_train()
    return lambda images, labels: step(images, labels).asnumpy()
