"""Fitting the patch head to the labels of whole images, which is multiple-instance learning.

No patch has a label. An image's logit pools those of its patches, so the head learns by itself
which patches decide. On a large grid it is fitted to the patches' main components, which is several
times faster than to all their channels. That projection is then folded into its first layer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pytorch_fixres_npu.modeling.heads import MEMBER_UNITS, PATCH_HEAD_MEMBERS, pool_patch_logits
from pytorch_fixres_npu.modeling.ridge import Floats, Mask

_MOST_PLAIN_VALUES = 50_000  # in an image's patches, up to which each channel is a component
_COMPONENTS = 192
_PATCHES_FOR_COMPONENTS = 16_000
# Each component is divided by this power of its variance. That is half of whitening, which gives
# rare patterns a say without blowing up noise.
_WHITENING_POWER = 0.25
_IMAGES_PER_STEP = 24
_EPOCHS = 12  # within these limits on the steps
_FEWEST_STEPS = 250
_MOST_STEPS = 2000
_WARMUP_SHARE = 0.1
_LEARNING_RATE = 5e-3
_WEIGHT_DECAY = 3.0
_DROPPED_SHARE = 0.3  # of the components, in each step
_LABEL_SMOOTHING = 0.1
_IMAGES_PER_BLOCK = 32  # that are converted or predicted at a time
_EPSILON = 1e-6  # against division by zero


class PatchHead(NamedTuple):
    """Two linear layers with a ReLU between them."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def compute_logits(self, patches: Tensor) -> Tensor:
        """Turn [images, patches, channels] into [images, classes]."""
        hidden = functional.linear(patches, self.hidden_weight, self.hidden_bias).relu_()
        return pool_patch_logits(functional.linear(hidden, self.output_weight, self.output_bias))


def _find_projection(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Return the patches' mean, and the matrix that projects them onto their main components.

    `patches` is [images, patches, channels]. The matrix is [channels, components], and applies to
    patches from which the mean has been subtracted.
    """
    rows = patches.flatten(0, 1)
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    sample = rows[chosen[:_PATCHES_FOR_COMPONENTS]].float()
    mean = sample.mean(0)
    deviation = sample.std(0, correction=0)
    deviation += deviation.median() / 100 + _EPSILON  # a nearly dead channel must stay small
    # A small grid is quick enough with all its channels, which are then only standardised.
    if patches[0].numel() <= _MOST_PLAIN_VALUES:
        return mean, torch.diag(1 / deviation)
    standardised = (sample - mean) / deviation
    # They come in rising order of variance, so the main components are the last.
    variances, directions = torch.linalg.eigh(standardised.T @ standardised / len(sample))
    variances = variances[-_COMPONENTS:].clamp(min=0) + _EPSILON
    gains = variances**-_WHITENING_POWER
    gains /= (variances * gains**2).mean().sqrt()  # to a mean variance of 1
    return mean, directions[:, -_COMPONENTS:] * gains / deviation[:, None]


class Fitter:
    """Fits heads to parts of one set of images, whose components it computes once."""

    def __init__(self, patches: Tensor, targets: Mask, *, multi_label: bool) -> None:
        """`patches` is [images, rows, columns, channels], and `targets` is [images, classes]."""
        patches = patches.flatten(1, 2)
        self.targets = targets
        self._multi_label = multi_label
        self._mean, self._projection = _find_projection(patches)
        self._inputs = torch.empty(*patches.shape[:2], self._projection.shape[1])
        blocks = zip(
            patches.split(_IMAGES_PER_BLOCK), self._inputs.split(_IMAGES_PER_BLOCK), strict=True
        )
        for block, projected in blocks:
            torch.matmul(block.float().sub_(self._mean), self._projection, out=projected)

    def _compute_chances(self, is_fitted: Mask) -> Tensor:
        """Return each image's relative chance to be drawn, such that all classes come about alike.

        Images that `is_fitted` does not mark have none.
        """
        class_sizes = self.targets[is_fitted].sum(0).clip(min=1)
        # One over the size of the image's rarest class. Images without a label count as one class.
        chances = (self.targets / class_sizes).max(1)
        has_no_label = ~self.targets.any(1)
        chances[has_no_label] = 1 / max(1, (has_no_label & is_fitted).sum())
        return torch.from_numpy(np.where(is_fitted, chances, 0))

    def _draw_start(self, random: torch.Generator) -> PatchHead:
        """Return a head with random weights and zero biases, from which a fit starts."""

        def draw_weight(outputs: int, inputs: int) -> Tensor:
            bound = 1 / math.sqrt(inputs)
            return torch.empty(outputs, inputs).uniform_(-bound, bound, generator=random)

        classes = self.targets.shape[1]
        return PatchHead(
            draw_weight(MEMBER_UNITS, self._inputs.shape[2]),
            torch.zeros(MEMBER_UNITS),
            draw_weight(classes, MEMBER_UNITS),
            torch.zeros(classes),
        )

    def _compute_loss(self, head: PatchHead, items: Tensor) -> Tensor:
        """Return the head's cross-entropy on the images at the positions `items`."""
        logits = head.compute_logits(self._inputs.index_select(0, items))
        targets = torch.from_numpy(self.targets[items.numpy()]).float()
        if self._multi_label:
            return functional.binary_cross_entropy_with_logits(logits, targets)
        return functional.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING)

    @torch.enable_grad()
    def fit(self, is_fitted: Mask, seed: int) -> PatchHead:
        """Return a head that is fitted to the images that `is_fitted` marks.

        It is trained by AdamW on a cosine schedule, and reads the components, not the plain
        patches.
        """
        random = torch.Generator().manual_seed(seed)
        head = PatchHead(*(tensor.requires_grad_() for tensor in self._draw_start(random)))
        optimizer = torch.optim.AdamW(head, weight_decay=_WEIGHT_DECAY, fused=True)
        wanted_steps = _EPOCHS * int(is_fitted.sum()) // _IMAGES_PER_STEP
        steps = min(max(wanted_steps, _FEWEST_STEPS), _MOST_STEPS)
        draws = torch.multinomial(
            self._compute_chances(is_fitted),
            steps * _IMAGES_PER_STEP,
            replacement=True,
            generator=random,
        )
        for step, items in enumerate(draws.split(_IMAGES_PER_STEP)):
            warmup = (step + 1) / (steps * _WARMUP_SHARE)
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(warmup, decay)
            # Dropping a component's weights is cheaper than dropping it from every patch.
            is_used = torch.rand(self._inputs.shape[2], generator=random) >= _DROPPED_SHARE
            thinned_weight = head.hidden_weight * is_used / (1 - _DROPPED_SHARE)
            self._compute_loss(head._replace(hidden_weight=thinned_weight), items).backward()
            optimizer.step()
            optimizer.zero_grad()
        return PatchHead(*(tensor.detach() for tensor in head))

    def predict(self, head: PatchHead, is_predicted: Mask) -> Floats:
        """Return the logits of the images that `is_predicted` marks, by a head from `fit`."""
        blocks = torch.from_numpy(np.flatnonzero(is_predicted)).split(_IMAGES_PER_BLOCK)
        return torch.cat([head.compute_logits(self._inputs[block]) for block in blocks]).numpy()

    def average(self, members: Sequence[PatchHead]) -> PatchHead:
        """Return one head on plain patches, whose heat map is the mean of the members'.

        It has room for PATCH_HEAD_MEMBERS, and the units of missing ones stay zero.
        """
        # The members' hidden units stand side by side, and their outputs are averaged. The
        # projection and the subtraction of the mean are folded into the first layer.
        spare_units = (PATCH_HEAD_MEMBERS - len(members)) * MEMBER_UNITS
        hidden_weight = torch.cat([member.hidden_weight for member in members]) @ self._projection.T
        hidden_bias = torch.cat([member.hidden_bias for member in members])
        output_weight = torch.cat([member.output_weight for member in members], dim=1)
        return PatchHead(
            functional.pad(hidden_weight, (0, 0, 0, spare_units)),
            functional.pad(hidden_bias - hidden_weight @ self._mean, (0, spare_units)),
            functional.pad(output_weight / len(members), (0, spare_units)),
            torch.stack([member.output_bias for member in members]).mean(0),
        )
