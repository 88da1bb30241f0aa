"""The few numbers that turn a linear probe's outputs into logits, fitted to held-out images.

The probe is a regression: its outputs are near 1 for an image's classes, and near 0 for the others.
Outputs and targets are [images, classes] here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pytorch_fixres_npu.modeling.ridge import Floats, Mask

_MOST_IMAGES = 4000  # a larger set is thinned to about this many for the fit
_LARGEST_LOG_SCALE = 7  # keeps the scale finite where the classes are separable
_LBFGS_ITERATIONS = 40
# Outputs lie between about 0 and 1, so a larger adjustment would rule the largest class out.
_LARGEST_ADJUSTMENT = 0.9

# From the scaled outputs, the shift, the targets and the label smoothing to the loss.
Loss = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class Scaling(NamedTuple):
    """Logits are `scale * outputs + shift`."""

    scale: float
    shift: float


def choose_default_scaling(classes: int, *, multi_label: bool) -> Scaling:
    """Return a scaling that gives an output of 1 a probability of about 0.9."""
    if multi_label:
        return Scaling(4.4, -2.2)  # sigmoid(2.2) is 0.9
    # That logit weighs 9 x classes in the softmax, against about `classes` for the outputs of 0.
    return Scaling(math.log(9 * classes), 0.0)


def _minimise(loss: Loss, outputs: Floats, targets: Mask, start: Scaling) -> Scaling:
    """Return the scale and the shift with the least `loss`, found by L-BFGS from `start`.

    Without images, the result is `start`.
    """
    stride = 1 + len(targets) // _MOST_IMAGES
    output_rows = torch.from_numpy(outputs[::stride]).double()
    target_rows = torch.from_numpy(targets[::stride]).double()
    smoothing = 1 / (len(target_rows) + 2)  # as Platt's: a few right answers prove no certainty
    log_scale_and_shift = torch.tensor(
        [math.log(start.scale), start.shift], dtype=torch.float64, requires_grad=True
    )
    optimizer = torch.optim.LBFGS(
        [log_scale_and_shift], max_iter=_LBFGS_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_scale() -> Tensor:
        return log_scale_and_shift[0].clamp(-_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE).exp()

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss(compute_scale() * output_rows, log_scale_and_shift[1], target_rows, smoothing)
        value.backward()
        return value

    if len(target_rows):
        with torch.enable_grad():
            optimizer.step(closure)
    return Scaling(compute_scale().item(), log_scale_and_shift[1].item())


def fit_scaling(outputs: Floats, targets: Mask, *, multi_label: bool) -> Scaling:
    """Return the scaling that makes the labels likeliest: a temperature, or Platt's scaling."""

    def compute_loss(logits: Tensor, shift: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        if multi_label:
            # A 1 becomes 1 - smoothing, and a 0 becomes smoothing.
            smoothed = labels * (1 - 2 * smoothing) + smoothing
            return functional.binary_cross_entropy_with_logits(logits + shift, smoothed)
        return functional.cross_entropy(logits + shift, labels, label_smoothing=smoothing)

    start = choose_default_scaling(targets.shape[1], multi_label=multi_label)
    return _minimise(compute_loss, outputs, targets, start)


def fit_logit_adjustment(outputs: Floats, targets: Mask, training_targets: Mask) -> Floats:
    """Return what to add to each class's output, so that all classes have equal chances.

    Equal weights in training do not give that: a few images cover little of their class, and the
    large classes take the rest. So each class gets its rarity, the log of the largest class's size
    over its size (Menon et al., 2021), times a strength that minimises the class-balanced loss.
    """
    class_sizes = training_targets.sum(0)
    rarity = -np.log(class_sizes.clip(min=1) / class_sizes.max())

    def compute_loss(logits: Tensor, strength: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        adjusted = logits + strength * torch.from_numpy(rarity)
        losses = functional.cross_entropy(
            adjusted, labels, reduction="none", label_smoothing=smoothing
        )
        image_weights = 1 / labels.sum(0)[labels.argmax(1)]  # one over the size of its class
        return losses @ image_weights / image_weights.sum()

    start = choose_default_scaling(len(rarity), multi_label=False)
    # The loss above takes the fitted shift as the strength.
    scale, strength = _minimise(compute_loss, outputs, targets, start)
    largest_factor = _LARGEST_ADJUSTMENT / max(rarity.max(), 1e-6)
    factor = np.clip(strength / scale, 0, largest_factor)  # in units of outputs, not of logits
    return np.asarray(factor * rarity, np.float32)
