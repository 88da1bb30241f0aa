"""The loss, the optimiser and the `ms.Model` that joins them."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindspore_slb.config import Config
from mindspore_slb.engine.accumulation import Accumulating
from mindspore_slb.engine.distillation import Distillation
from mindspore_slb.modeling import slb
from mindspore_slb.modeling.quant_types import Arrays

_BETAS = (0.9, 0.999)


class SmoothedCrossEntropy(nn.LossBase):
    """The wrong classes share `smoothing` evenly, and the right one keeps the rest."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.cross_entropy = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        classes = logits.shape[1]
        if labels.ndim == 2:  # a teacher's shares, which are smooth already
            return self.cross_entropy(logits, labels)
        right = Tensor(1 - self.smoothing, ms.float32)
        wrong = Tensor(self.smoothing / (classes - 1), ms.float32)
        return self.cross_entropy(logits, ops.one_hot(labels, classes, right, wrong))


def _groups(config: Config, network: nn.Cell) -> list[dict[str, Any]]:
    trained = network.trainable_params()
    spared = [p for p in trained if p.ndim == 1 and not config.decay_bn]
    decayed = [p for p in trained if p.ndim > 1 or config.decay_bn]
    groups = [{"params": decayed, "weight_decay": config.weight_decay}]
    groups += [{"params": spared, "weight_decay": 0.0}] if spared else []
    return [*groups, {"order_params": trained}]


def _adamw(config: Config, network: nn.Cell, rates: Any) -> nn.Optimizer:
    """MindSpore's AdamW lacks the bias correction, so the learning rates carry it."""
    if isinstance(rates, list):
        step = np.arange(1, len(rates) + 1)
        rates = rates * np.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step)
    *groups, order = _groups(config, network)
    searched = [p for p in order["order_params"] if slb.is_search_state(p.name)]
    for group in groups:
        group["params"] = [p for p in group["params"] if not slb.is_search_state(p.name)]
    factor = config.search_lr / config.lr if config.lr else 0.0
    groups.append({"params": searched, "weight_decay": 0.0, "lr": np.dot(rates, factor).tolist()})
    groups = [group for group in groups if group["params"]]
    return nn.AdamWeightDecay([*groups, order], np.asarray(rates).tolist(), *_BETAS, eps=1e-8)


def build(
    config: Config,
    network: Any,
    rates: Any,
    boost: str = "O0",
    teacher: Any = None,
    batches: int = 1,
) -> Any:
    """Build the `ms.Model`. `rates` is one learning rate, or a list with that of each step.

    With several `batches` in a step, it needs the callback `Accumulation`.
    """
    smoothing = config.label_smooth_factor if config.use_label_smooth else 0.0
    loss = SmoothedCrossEntropy(smoothing)
    if config.optimizer == "AdamW":  # whose steps do not depend on the loss's scale
        optimizer = _adamw(config, network, rates)
    else:
        optimizer = nn.Momentum(
            _groups(config, network), rates, config.momentum, loss_scale=config.loss_scale
        )
    options: dict[str, Any] = {}
    if boost != "O0":
        # Boost's less_bn stays off: it would train another network than the one that is exported.
        parts = {"mode": "manual", "less_bn": False, "grad_freeze": True, "adasum": boost == "O2"}
        options["boost_config_dict"] = {"boost": parts, "grad_freeze": {"total_steps": len(rates)}}
        options["metrics"] = {"loss"}  # without one, boost does nothing
        np.random.seed(config.seed)  # it draws the layers to freeze from NumPy's global state
    ms.boost.AutoBoost._instance = None  # or it keeps the level of the process's first model
    scale = ms.amp.FixedLossScaleManager(config.loss_scale, drop_overflow_update=False)
    names = [(parameter, parameter.name) for parameter in network.get_parameters()]
    parts_of_loss = (
        (network, loss) if teacher is None else (Distillation(network, teacher, loss), None)
    )
    if batches > 1:
        with_loss = nn.WithLossCell(*parts_of_loss) if teacher is None else parts_of_loss[0]
        trainer = ms.Model(Accumulating(with_loss, optimizer, config.loss_scale, batches))
    else:
        trainer = ms.Model(
            *parts_of_loss, optimizer, boost_level=boost, loss_scale_manager=scale, **options
        )
    for parameter, name in names:  # boost has renamed them
        parameter.name = name
    return trainer


def _optimizer_parameters(trainer: Any) -> dict[str, Any]:
    """Gradient freezing has an optimiser for each set of layers; the first one's is all of them."""
    cell = trainer.train_network
    found = {"boost_step": cell.step} if hasattr(cell, "step") else {}
    for index, optimizer in enumerate(getattr(cell.optimizer, "opts", [cell.optimizer])):
        prefix = f"boost_{index}." if index else ""
        found[f"{prefix}global_step"] = optimizer.global_step
        for kind in ("moments",) if hasattr(optimizer, "moments") else ("moments1", "moments2"):
            for parameter, moment in zip(
                optimizer.parameters, getattr(optimizer, kind), strict=True
            ):
                found[f"{prefix}{kind}.{parameter.name}"] = moment
    return found


def optimizer_state(trainer: Any) -> Arrays:
    return {name: p.asnumpy() for name, p in _optimizer_parameters(trainer).items()}


def restore(trainer: Any, state: Arrays) -> None:
    for name, parameter in _optimizer_parameters(trainer).items():
        if name in state:
            slb.assign(parameter, state[name])
