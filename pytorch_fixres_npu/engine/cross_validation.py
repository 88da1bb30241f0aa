"""Cross-validating a linear probe, and what its held-out images say about scores and thresholds.

A class's centre is the mean of its images' features, each scaled to length 1. An image that is
far from every centre is reported as unknown.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from common import watchdog
from common.images.splits import Split
from common.images.tuning.feature_scale import compute_feature_scale
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine import scores
from pytorch_fixres_npu.modeling import calibration, confidence, ridge
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.ridge import Floats, Mask

_KNOWN_FRACTION = 0.97  # of the held-out images, which are not to be taken for unknown
_FEWEST_IMAGES = 5  # behind a stored centre or threshold, so that none can be traced to one image
# With the next three, cross-validation on tiles that were shot six times scores as it does by tile,
# and on three sets without repeats as it does by image.
_SIMILAR_COSINE = 0.6  # images of a class whose features are closer than this are look-alikes
_NEIGHBOURS = 6  # how many of an image's nearest ones are tried
_LARGEST_GROUP = 10  # images that look-alikes may join into
_IMAGES_PER_BLOCK = 1000  # compared with their class at a time, which bounds the memory


class HeldOut(NamedTuple):
    """What probes said about images that they were not fitted to, with a row for each image."""

    items: NDArray[np.intp]  # the images' positions in their split
    targets: Mask
    outputs: Floats  # near 1 for an image's classes, and near 0 for the others
    distances: Floats  # from the nearest class's centre
    logit_adjustment: Floats  # one number for each class, to be added to its output

    def score(self, config: Config) -> float:
        """Return the adjusted outputs' top-1, balanced accuracy or mean average precision."""
        if not len(self.outputs):
            return 0.0
        return scores.compute_lead_score(config, self.targets, self.outputs + self.logit_adjustment)

    def _compute_logits(self, config: Config) -> tuple[calibration.Scaling, torch.Tensor]:
        """Return the scaling that calibrates the adjusted outputs, and the logits that it gives."""
        outputs = self.outputs + self.logit_adjustment
        scaling = calibration.fit_scaling(outputs, self.targets, multi_label=config.multi_label)
        return scaling, torch.from_numpy(scaling.scale * outputs + scaling.shift)

    def calibrate(self, config: Config) -> tuple[calibration.Scaling, Floats]:
        """Return the scaling that calibrates the outputs, and their probabilities under it."""
        scaling, logits = self._compute_logits(config)
        probabilities = logits.sigmoid() if config.multi_label else logits.softmax(1)
        return scaling, probabilities.numpy()

    def measure_loss(self, config: Config) -> float:
        """Return the cross-entropy of the outputs, after scaling them to calibrated logits.

        With --class-balanced, all classes weigh the same in it.
        """
        if not len(self.outputs):
            return 0.0
        _scaling, logits = self._compute_logits(config)
        targets = torch.from_numpy(self.targets).float()
        if config.multi_label:
            return float(functional.binary_cross_entropy_with_logits(logits, targets))
        class_weights = 1 / targets.sum(0).clamp(min=1) if is_balanced(config) else None
        return float(functional.cross_entropy(logits, targets.argmax(1), class_weights))

    def select(self, is_chosen: Mask) -> Self:
        """Return the rows of some of the images."""
        return self._replace(
            items=self.items[is_chosen],
            targets=self.targets[is_chosen],
            outputs=self.outputs[is_chosen],
            distances=self.distances[is_chosen],
        )


def compute_centres(features: Floats, split: Split) -> Floats:
    """Return the classes' centres, as [centres, features].

    Classes of fewer than `_FEWEST_IMAGES` share one centre, if together they have that many. If no
    centre is left, the result is one row of zeros.
    """
    directions = functional.normalize(torch.from_numpy(features)).numpy()
    is_in_small_class = np.bincount(split.labels)[split.labels] < _FEWEST_IMAGES
    # All small classes get the id -1, and so share a centre.
    centre_ids = np.where(is_in_small_class, -1, split.labels)
    # Sort the images by their centre, and cut the list wherever the centre changes.
    order = np.argsort(centre_ids, kind="stable")
    boundaries = np.flatnonzero(np.diff(centre_ids[order])) + 1
    clusters = np.split(directions[order], boundaries)
    centres = [cluster.mean(0) for cluster in clusters if len(cluster) >= _FEWEST_IMAGES]
    if not centres:
        return np.zeros_like(directions[:1])
    return np.stack(centres)


@watchdog.suspend_timeout()
def predict_folds(
    config: Config, split: Split, features: Floats, classes: int, folds: Iterable[Mask], log: Log
) -> HeldOut:
    """Predict each fold with a linear probe that is fitted to the other images."""
    folds = list(folds)
    targets = split.targets(classes)
    outputs = np.zeros(targets.shape, np.float32)
    with log.progress("cross-validating", len(split)):
        for fold in folds:
            probe = ridge.fit(features[~fold], targets[~fold], balanced=is_balanced(config))
            outputs[fold] = probe(features[fold])
            log.advance(int(fold.sum()))
    return collect(config, split, features, outputs, folds)


def collect(
    config: Config, split: Split, features: Floats, outputs: Floats, folds: Sequence[Mask]
) -> HeldOut:
    """Return the held-out images' outputs, with their distances from the classes' centres.

    `outputs` is [images, classes], each row from a model that was not fitted to its fold. A fold's
    distances are from centres of the images outside it. An image is left out if those have none of
    its class, or if it is in no fold.
    """
    is_predicted = np.zeros(len(split), bool)
    distances = np.zeros(len(split), np.float32)
    for fold in folds:
        rest = ~fold
        centres = compute_centres(features[rest], split.subset(rest))
        distances[fold] = confidence.distances_to_nearest_centre(
            torch.from_numpy(features[fold]), torch.from_numpy(centres)
        ).numpy()
        is_predicted[fold] = np.isin(split.labels[fold], split.labels[rest])
    items = np.flatnonzero(is_predicted)
    classes = outputs.shape[1]
    targets = split.targets(classes)
    no_adjustment = np.zeros(classes, np.float32)
    held_out = HeldOut(items, targets[items], outputs[items], distances[items], no_adjustment)
    return adjust(config, held_out, targets)


def adjust(config: Config, held_out: HeldOut, training_targets: Mask) -> HeldOut:
    """With --class-balanced, return `held_out` with a fitted logit adjustment.

    That is a number added to each class's output, which gives rare classes an equal chance.
    `training_targets`, [images, classes], tells how rare each class is.
    """
    if not (is_balanced(config) and len(held_out.items)):
        return held_out
    adjustment = calibration.fit_logit_adjustment(
        held_out.outputs, held_out.targets, training_targets
    )
    return held_out._replace(logit_adjustment=adjustment)


class _Pair(NamedTuple):
    cosine: float
    first_image: int
    second_image: int


def _find_look_alikes(split: Split, features: Floats) -> list[_Pair]:
    """Return the pairs of near neighbours within a class whose features are similar."""
    scaled = (features - features.mean(0)) / compute_feature_scale(features)
    directions = functional.normalize(torch.from_numpy(scaled))
    pairs: list[_Pair] = []
    for label in np.unique(split.labels):
        class_images = np.flatnonzero(split.labels == label)
        # Each row is an image of the block, and the columns are its nearest images in the class.
        for block in np.array_split(class_images, 1 + len(class_images) // _IMAGES_PER_BLOCK):
            all_cosines = directions[block] @ directions[class_images].T
            nearest = all_cosines.topk(min(_NEIGHBOURS, len(class_images)))
            cosines = nearest.values.numpy()
            neighbours = class_images[nearest.indices.numpy()]
            is_similar = cosines > _SIMILAR_COSINE
            rows, _columns = np.nonzero(is_similar)
            pairs += map(_Pair, cosines[is_similar].tolist(), block[rows], neighbours[is_similar])
    return pairs


def group_look_alikes(split: Split, features: Floats) -> NDArray[np.intp]:
    """Return each image's group id, after merging the split's groups that hold look-alikes.

    Repeated shots in different folds would vouch for one another. The most similar pairs merge
    first, and no merger grows past `_LARGEST_GROUP` images or half of its class.
    """
    class_sizes = np.bincount(split.labels)
    group_ids = split.get_group_ids().copy()
    members = defaultdict[int, list[int]](list)
    for image, group_id in enumerate(group_ids.tolist()):
        members[group_id].append(image)
    for pair in sorted(_find_look_alikes(split, features), reverse=True):
        first = group_ids[pair.first_image]
        second = group_ids[pair.second_image]
        limit = min(_LARGEST_GROUP, class_sizes[split.labels[pair.first_image]] / 2)
        if first != second and len(members[first]) + len(members[second]) <= limit:
            group_ids[members[second]] = first
            members[first] += members.pop(second)
    return group_ids


def cross_validate(
    config: Config, split: Split, features: Floats, classes: int, log: Log
) -> HeldOut:
    """Predict every image with a probe that has seen neither it, its group nor its look-alikes."""
    folds = ridge.draw_folds(split.labels, group_look_alikes(split, features), config.seed)
    return predict_folds(config, split, features, classes, folds, log)


def is_balanced(config: Config) -> bool:
    """Whether the probe weighs all classes alike, which needs one label for each image."""
    return config.class_balanced and not config.multi_label


def _choose_threshold(probabilities: Floats, is_positive: Mask) -> float:
    """Return a label's threshold with the best F1, half-way between two images' probabilities."""
    positives = is_positive.sum()
    negatives = len(is_positive) - positives
    if min(positives, negatives) < _FEWEST_IMAGES:
        return scores.DEFAULT_THRESHOLD
    order = np.argsort(-probabilities, kind="stable")
    true_positives = np.cumsum(is_positive[order])
    selected = np.arange(1, len(order) + 1)
    # F1 is 2 TP / (selected + positives), here for each number of the likeliest images selected.
    half_f1 = true_positives / (selected + positives)
    last_selected = int(half_f1[:-1].argmax())
    # Half-way between the last selected image and the first that is not selected.
    return float(probabilities[order[last_selected : last_selected + 2]].mean())


def fit_confidence(
    config: Config, held_out: HeldOut, centres: Floats, scaling: calibration.Scaling
) -> Confidence:
    """Choose the distance from which an image is unknown and, for several labels, the thresholds.

    With too few images, or without a centre, no image is ever unknown.
    """
    distances = np.sort(held_out.distances)
    radius = np.inf
    if len(distances) >= _FEWEST_IMAGES and centres.any():
        # The radius is the distance within which `_KNOWN_FRACTION` of the held-out images lie.
        quantile_index = int(_KNOWN_FRACTION * (len(distances) + 1))
        radius = distances[min(quantile_index, len(distances) - 1)]
    thresholds = []
    if config.multi_label:
        probabilities = scores.sigmoid(scaling.scale * held_out.outputs + scaling.shift)
        thresholds = list(map(_choose_threshold, probabilities.T, held_out.targets.T))
    return Confidence(centres, np.array(radius, np.float32), np.array(thresholds, np.float32))
