"""The few numbers that turn a probe's outputs into logits, fitted to held-out pictures."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pytorch_fixres_npu.modeling.ridge import Floats, Mask

_MOST = 4000  # pictures
_WIDEST = 0.9  # handicap

Loss = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def usual_scaling(classes: int, multi_label: bool) -> tuple[float, float]:
    """Return the scale and the shift that give outputs of 1 a probability of about 0.9."""
    return (4.4, -2.2) if multi_label else (math.log(9 * classes), 0.0)


def _fit(
    outputs: Floats, targets: Mask, scale: float, shift: float, loss: Loss
) -> tuple[float, float]:
    step = 1 + len(targets) // _MOST
    given, wanted = (torch.from_numpy(own[::step]).double() for own in (outputs, targets))
    doubt = 1 / (len(wanted) + 2)  # as Platt's: a few right answers do not prove certainty
    values = torch.tensor([math.log(scale), shift], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([values], max_iter=40, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss(values[0].clamp(-7, 7).exp() * given, values[1], wanted, doubt)
        value.backward()
        return value

    if len(wanted):
        with torch.enable_grad():
            optimizer.step(closure)
    return values[0].clamp(-7, 7).exp().item(), values[1].item()


def scaling(outputs: Floats, targets: Mask, multi_label: bool) -> tuple[float, float]:
    """Return the scale and the shift that make the labels likeliest: a temperature, or Platt's."""

    def loss(logits: Tensor, shift: Tensor, wanted: Tensor, doubt: float) -> Tensor:
        if multi_label:
            soft = wanted * (1 - 2 * doubt) + doubt
            return functional.binary_cross_entropy_with_logits(logits + shift, soft)
        return functional.cross_entropy(logits + shift, wanted, label_smoothing=doubt)

    return _fit(outputs, targets, *usual_scaling(targets.shape[1], multi_label), loss)


def handicaps(outputs: Floats, targets: Mask, training: Mask) -> Floats:
    """Return what to add to each output, so that new pictures of every class have equal chances.

    Equal weights in training do not give that: a few pictures cover little of their class, and the
    large classes take the rest. This is logit adjustment (Menon et al., 2021) of a fitted strength.
    """
    rarity = -np.log(training.sum(0).clip(min=1) / training.sum(0).max())

    def loss(logits: Tensor, strength: Tensor, wanted: Tensor, doubt: float) -> Tensor:
        adjusted = logits + strength * torch.from_numpy(rarity)
        each = functional.cross_entropy(adjusted, wanted, reduction="none", label_smoothing=doubt)
        weights = 1 / wanted.sum(0)[wanted.argmax(1)]
        return each @ weights / weights.sum()

    scale, strength = _fit(outputs, targets, *usual_scaling(len(rarity), False), loss)
    # Outputs lie between about 0 and 1, so a larger gap would rule the largest class out.
    factor = np.clip(strength / scale, 0, _WIDEST / max(rarity.max(), 1e-6))
    return np.asarray(factor * rarity, np.float32)
