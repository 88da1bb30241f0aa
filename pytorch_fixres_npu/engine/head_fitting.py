"""Fitting the two heads to a backbone's features, and choosing between them by cross-validation.

The pooled head's outputs are near 1 for an image's classes and near 0 for the others. The patch
head's logits are brought to that range, so that the two can be added.

The *pooled head* is a ridge regression on features of the whole image. The *patch head* is a small
network that reads each patch, and is the mean of several *members*, one from each fold.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from common import watchdog
from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine import cross_validation
from pytorch_fixres_npu.engine.cross_validation import HeldOut
from pytorch_fixres_npu.modeling import calibration, patch_head, ridge
from pytorch_fixres_npu.modeling.heads import PATCH_HEAD_MEMBERS, Heads
from pytorch_fixres_npu.modeling.patch_head import PatchHead
from pytorch_fixres_npu.modeling.ridge import Floats, Mask
from pytorch_fixres_npu.modeling.stages import Features

_PATCH_LOGITS_PER_OUTPUT = 6  # a patch head's logits span about this many times a regression's
_CLEARLY_LOWER_LOSS = 0.85  # as a share of another loss
_NEGLIGIBLE_ERROR = 0.02  # of the pooled head, which leaves the patch head nothing to gain


class Mix(NamedTuple):
    """The weights of the two heads in an image's output."""

    name: str
    pooled: float
    patches: float


POOLED = Mix("the pooled head", 1, 0)
PATCHES = Mix("the patch head", 0, 1 / _PATCH_LOGITS_PER_OUTPUT)
BOTH = Mix("both heads", 1, 1 / _PATCH_LOGITS_PER_OUTPUT)


@dataclass(frozen=True)
class Trial:
    """The heads on one sample's features, judged on images that they were not fitted to."""

    sample: Split
    features: Features
    pooled_widths: list[int]  # how many of the pooled head's inputs come from each layer
    patch_head: PatchHead
    mix: Mix  # the best
    held_out: HeldOut  # by that mix
    scores: dict[Mix, float]  # the lead score of each mix that was tried

    @property
    def score(self) -> float:
        return self.scores[self.mix]


def _join_pooled(features: Features) -> Floats:
    """Return the pooled head's input, [images, features]: the last feature and the statistics."""
    return torch.cat([features.last, features.statistics], dim=1).numpy()


@watchdog.suspend_timeout()
def try_heads(
    config: Config,
    sample: Split,
    features: Features,
    pooled_widths: list[int],
    classes: int,
    log: Log,
    is_unseen: Mask | None = None,
) -> Trial:
    """Cross-validate each head and their sum, and choose among them by the calibrated loss.

    The loss decides, since on few images a score is too coarse. If the backbone has learnt some of
    the images, `is_unseen` marks the others, and only they are held out.
    """
    last = features.last.numpy()
    targets = sample.targets(classes)
    is_balanced = cross_validation.is_balanced(config)
    if is_unseen is None:
        group_ids = cross_validation.group_look_alikes(sample, last)
        pooled_folds = list(ridge.draw_folds(sample.labels, group_ids, config.seed))
        patch_folds = list(
            ridge.draw_folds(sample.labels, group_ids, config.seed, PATCH_HEAD_MEMBERS)
        )
    else:
        pooled_folds = [is_unseen]
        patch_folds = [is_unseen]

    pooled = _join_pooled(features)
    pooled_outputs = np.zeros(targets.shape, np.float32)
    with log.progress("cross-validating", len(sample)):
        for fold in pooled_folds:
            head = ridge.fit_wide(
                pooled[~fold], pooled_widths, targets[~fold], balanced=is_balanced
            )
            pooled_outputs[fold] = head(pooled[fold])
            log.advance(int(fold.sum()))
    by_pooled = cross_validation.collect(config, sample, last, pooled_outputs, pooled_folds)
    candidates = {POOLED: by_pooled}

    fitter = patch_head.Fitter(features.patches, targets, multi_label=config.multi_label)
    if not patch_folds or by_pooled.score(config) >= 1 - _NEGLIGIBLE_ERROR:
        members = [fitter.fit(np.ones(len(sample), bool), config.seed)]  # for the heat map alone
    else:
        members, patch_logits = _cross_validate_patch_head(config, fitter, patch_folds, log)
        for mix in (BOTH, PATCHES):
            outputs = mix.pooled * by_pooled.outputs + mix.patches * patch_logits[by_pooled.items]
            candidates[mix] = cross_validation.adjust(
                config, by_pooled._replace(outputs=outputs), targets
            )
    best = choose_mix({mix: held_out.measure_loss(config) for mix, held_out in candidates.items()})
    scores = {mix: held_out.score(config) for mix, held_out in candidates.items()}
    average = fitter.average(members)
    return Trial(sample, features, pooled_widths, average, best, candidates[best], scores)


def choose_mix(losses: dict[Mix, float]) -> Mix:
    """Return both heads, unless one alone is clearly better. A narrow lead is mostly chance."""
    best = min(losses, key=losses.__getitem__)
    if BOTH in losses and losses[best] > _CLEARLY_LOWER_LOSS * losses[BOTH]:
        return BOTH
    return best


def _cross_validate_patch_head(
    config: Config, fitter: patch_head.Fitter, folds: list[Mask], log: Log
) -> tuple[list[PatchHead], Floats]:
    """Return each fold's head, and each image's logits from the head that has not seen it.

    The mean of these heads is the final one, which saves a fit and is steadier than one.
    """
    members = []
    logits = np.zeros(fitter.targets.shape, np.float32)
    with log.progress("fitting the patch head", len(logits)):
        for number, fold in enumerate(folds):
            members.append(fitter.fit(~fold, config.seed * len(folds) + number))
            logits[fold] = fitter.predict(members[-1], fold)
            log.advance(int(fold.sum()))
    return members, logits


@watchdog.suspend_timeout()
def set_heads(config: Config, heads: Heads, trial: Trial, scaling: calibration.Scaling) -> None:
    """Load the trial's best mix into a network's `heads`, calibrated by the `scaling`.

    The pooled head is fitted again, to all the trial's images. The patch head is the trial's.
    """
    pooled = _join_pooled(trial.features)
    targets = trial.sample.targets(heads.pooled.out_features)
    is_balanced = cross_validation.is_balanced(config)
    linear = ridge.fit_wide(pooled, trial.pooled_widths, targets, balanced=is_balanced)
    # Fold in its weight in the mix, the classes' adjustment and then the calibration.
    linear = linear.rescale(trial.mix.pooled, trial.held_out.logit_adjustment).rescale(*scaling)
    heads.load_state_dict(
        {
            "pooled.weight": torch.from_numpy(linear.weight),
            "pooled.bias": torch.from_numpy(linear.bias),
            "patch_hidden.weight": trial.patch_head.hidden_weight,
            "patch_hidden.bias": trial.patch_head.hidden_bias,
            "patch_output.weight": trial.patch_head.output_weight,
            "patch_output.bias": trial.patch_head.output_bias,
            "patch_weight": torch.tensor(trial.mix.patches * scaling.scale),
            "classifier_weight": torch.zeros(()),  # the backbone's own classifier no longer counts
        }
    )
