"""Whether an augmentation destroys the labels, judged without a trained network.

A linear probe on `pixel_features` is cross-validated on a sample of the training images, with and
without the augmentation. It is a weak classifier, so only a large and significant loss counts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.images.splits import Split
from common.images.tuning import invariance, linear_probe, pixel_features

_SAMPLE = invariance.SampleSize(images=1200, fewest_of_a_class=20, most_of_a_class=200, classes=100)
_FOLDS = 3
_ABOVE_CHANCE = 3  # standard deviations, for the probe to know the classes
# A large loss is this share of the accuracy above chance, or of one class's recall.
_SHARE_OF_ALL = 0.2
_SHARE_OF_A_CLASS = 0.6
# How often noise may pass for a loss. Giving up flips costs little, and giving up crops much.
_FALSE_ALARMS_FOR_FLIPS = 0.05
_FALSE_ALARMS = 0.002

Floats = NDArray[np.float32]
Hits = NDArray[np.bool_]  # for each image, whether the probe's answer is right


@dataclass(frozen=True)
class Candidate:
    """An augmentation that a training may have to give up."""

    setting: str
    off: Mapping[str, Any]  # the values of that and other settings for a training without it
    apply: Callable[[Image.Image, np.random.Generator], Image.Image]
    is_flip: bool = False  # a flip can turn one class into another; the others can only hide it
    is_approved: bool = False  # by a test on trained features, so only a proven loss ends it


def find_unsafe(train: Split, candidates: Sequence[Candidate]) -> dict[str, str]:
    """Return the settings of the augmentations to give up, each with the reason."""
    items = invariance.sample_by_class(train, _SAMPLE)
    plain, *augmented = _compute_features(train, items, candidates)
    probe = _CrossValidation(train.labels[items], train.get_group_ids()[items])
    fitted = probe.fit(plain)
    # For each image, whether the probe is right without any augmentation.
    before = probe.find_hits(fitted, plain)
    reasons = {}
    for candidate, features in zip(candidates, augmented, strict=True):
        # A probe that only guesses can judge nothing. Flips are then given up, unless approved.
        if not probe.is_above_chance(before):
            if candidate.is_flip and not candidate.is_approved:
                reasons[candidate.setting] = "a quick probe cannot show that it keeps the classes"
            continue
        if candidate.is_flip:
            after = probe.find_hits(fitted, features)
            is_lost = probe.has_lost(before, after, _FALSE_ALARMS_FOR_FLIPS)
        else:
            # Crops also change the features of ordinary images, so the probe may learn them.
            refitted = probe.fit(features)
            trials = (probe.find_hits(refitted, tested) for tested in (features, plain))
            is_lost = any(probe.has_lost(before, after, _FALSE_ALARMS) for after in trials)
        if is_lost:
            reasons[candidate.setting] = "it makes a quick probe confuse the classes"
    return reasons


def _compute_features(
    train: Split, items: NDArray[np.intp], candidates: Sequence[Candidate]
) -> Floats:
    """Return [versions, images, features]: the plain images first, then each candidate's."""
    random = np.random.default_rng(7)
    square = (pixel_features.SIDE, pixel_features.SIDE)
    rows = []
    for item in items.tolist():
        image = train.preview(item)
        versions = [image, *(candidate.apply(image, random) for candidate in candidates)]
        resized = (version.resize(square, Image.Resampling.BILINEAR) for version in versions)
        rows.append([pixel_features.compute(np.asarray(version)) for version in resized])
    return np.array(rows).swapaxes(0, 1)


class _CrossValidation:
    """Answers for each image with a probe that was fitted to other groups."""

    def __init__(self, labels: NDArray[np.int64], groups: NDArray[np.intp]) -> None:
        classes, self._labels = np.unique(labels, return_inverse=True)
        self._classes = len(classes)
        self._sizes = np.bincount(self._labels)
        # The sample is sorted by class, so dealing the groups out in turn divides each class.
        turns = {group: turn for turn, group in enumerate(dict.fromkeys(groups.tolist()))}
        self._folds = np.array([turns[group] % _FOLDS for group in groups.tolist()])

    def fit(self, features: Floats) -> dict[int, NDArray[np.float64]]:
        """Return a probe's weights for each fold, fitted to the images of the other folds."""
        fitted = {}
        for fold in range(_FOLDS):
            others = self._folds != fold
            if others.any():
                fitted[fold] = linear_probe.fit(
                    features[others], self._labels[others], self._classes, balanced=True
                )
        return fitted

    def find_hits(self, fitted: Mapping[int, NDArray[np.float64]], features: Floats) -> Hits:
        """Return for each image whether its fold's probe, as `fit` returned it, names its class."""
        hits = np.zeros(len(features), bool)
        for fold, weights in fitted.items():
            rows = self._folds == fold
            logits = features[rows] @ weights[:, :-1].T + weights[:, -1]  # the bias is last
            hits[rows] = logits.argmax(axis=1) == self._labels[rows]
        return hits

    def is_above_chance(self, hits: Hits) -> bool:
        """Return whether the mean recall of the classes is significantly better than guessing."""
        chance = 1 / self._classes
        variance = (chance * (1 - chance) / self._sizes).sum() / self._classes**2
        return bool(self._recalls(hits).mean() > chance + _ABOVE_CHANCE * np.sqrt(variance))

    def has_lost(self, before: Hits, after: Hits, false_alarms: float) -> bool:
        """Return whether all classes together, or any one, lost much, and more than by chance.

        `before` and `after` are the probe's hits without and with the augmentation. `false_alarms`
        is the accepted probability of taking noise for a loss.
        """
        # In standard deviations. There is one test for each class, and one for all together.
        limit = NormalDist().inv_cdf(1 - false_alarms / (self._classes + 1))
        # McNemar's test: by chance, a changed answer is as often a gain as a loss.
        losses = self._count(before) - self._count(after)
        changes = self._count(before != after)
        recalls = self._recalls(before)
        drops = losses / self._sizes
        is_large = drops.mean() >= _SHARE_OF_ALL * (recalls.mean() - 1 / self._classes)
        if is_large and losses.sum() > limit * np.sqrt(changes.sum()):
            return True
        are_large = drops >= _SHARE_OF_A_CLASS * recalls
        return bool((are_large & (losses > limit * np.sqrt(changes))).any())

    def _count(self, marked: Hits) -> NDArray[np.intp]:
        """Return the number of marked images in each class."""
        return np.bincount(self._labels[marked], minlength=self._classes)

    def _recalls(self, hits: Hits) -> NDArray[np.float64]:
        return np.asarray(self._count(hits) / self._sizes)
