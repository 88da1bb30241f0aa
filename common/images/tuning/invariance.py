"""Whether mirroring and cropping keep an image's label, judged by the starting weights."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.images.reading import isolation
from common.images.splits import Split
from common.images.transform import draw_crop_box
from common.images.tuning import linear_probe
from common.images.tuning.feature_scale import compute_feature_scale

CROP_SCALE = (0.35, 1.0)  # the shares of an image's area that a fine-tuning's crops cover
_SMALL_CROPS = (0.35, 0.5)  # the hardest of those, which are the ones to test
_SEED = 6
_FOLDS = 3
_MAX_FITTED_IMAGES = 4000
_MAX_ALIGNMENT = 3  # see `may_mirror`
_NEGLIGIBLE_SHIFT = 1e-4  # a mean squared length, as of images that are symmetric
_MIN_LEAD = 0.1  # of a probe's accuracy over chance, for it to judge at all
_MIN_SHARE_OF_LEAD = 0.75  # that must remain on crops
_MIN_SHARE_OF_CLASS = 0.5  # of each class's right answers, that must remain on crops

SplitFeatures = Callable[[Split], NDArray[Any]]


class SampleSize(NamedTuple):
    images: int  # in all, as far as the limits for a class allow
    fewest_of_a_class: int
    most_of_a_class: int
    classes: int  # at most


_SAMPLE = SampleSize(images=100, fewest_of_a_class=8, most_of_a_class=32, classes=200)


@dataclass(frozen=True)
class _View:
    """A mirrored or cropped image, as a file that any app's loader reads."""

    source: Split
    item: int
    flip: Image.Transpose | None  # without one, the image is cropped
    # What a member of a shard has besides `read_bytes`.
    shard = Path()
    name = ""
    size = 0

    def read_bytes(self) -> bytes:
        """Return the mirrored or cropped image as the content of a BMP file."""
        image = self.source.image(self.item)
        if self.flip is None:
            random = np.random.default_rng([_SEED, self.item])
            with isolation.apply_our_settings():  # Pillow checks a crop against its limit too
                image = image.crop(draw_crop_box(random, *image.size, _SMALL_CROPS, is_whole=True))
        else:
            image = image.transpose(self.flip)
        content = io.BytesIO()
        image.save(content, "BMP")
        return content.getvalue()


def _build_views(train: Split, items: NDArray[np.intp], flip: Image.Transpose | None) -> Split:
    """Return a split of these items' images, each flipped or, without a `flip`, cropped."""
    members: Any = {str(item): _View(train, item, flip) for item in items.tolist()}
    return Split(train.root, list(members), train.labels[items], members=members)


def sample_by_class(train: Split, size: SampleSize = _SAMPLE) -> NDArray[np.intp]:
    """Return the positions of a few random images of each class, class by class.

    The images come from different groups (such as patients) as far as there are enough.
    """
    random = np.random.default_rng(_SEED)
    order = random.permutation(len(train))
    _, first_of_each_group = np.unique(train.get_group_ids()[order], return_index=True)
    repeats_group = np.ones(len(train), bool)
    repeats_group[first_of_each_group] = False
    # One image of each group comes first, and all further ones after those.
    order = order[np.argsort(repeats_group, kind="stable")]
    classes = np.unique(train.labels)
    count = min(max(size.images // len(classes), size.fewest_of_a_class), size.most_of_a_class)
    chosen = random.permutation(classes)[: size.classes]
    return np.concatenate([order[train.labels[order] == label][:count] for label in chosen])


def may_mirror(
    train: Split,
    features: NDArray[Any],
    compute_features: SplitFeatures,
    flip: Image.Transpose = Image.Transpose.FLIP_LEFT_RIGHT,
) -> bool:
    """Return False if mirroring shifts a class's features all one way, as for left arrows.

    If a class's images face either way, their shifts cancel: the squared length of their sum is
    about the sum of their squared lengths. If they are aligned, it is many times that.

    A probe's answers would not tell, since the network may hardly tell left from right. This test
    too misses small shapes, so `augmentation_check` follows it.

    `features` are those of the unchanged `train` images, [images, features], and `compute_features`
    returns the same for any split.
    """
    items = sample_by_class(train)
    mirrored = compute_features(_build_views(train, items, flip))
    scale = compute_feature_scale(features) * math.sqrt(features.shape[1])
    shifts = (features[items] - mirrored) / scale
    labels = train.labels[items]
    for label in np.unique(labels):
        class_shifts = shifts[labels == label]
        squared_sum = np.square(class_shifts.sum(0)).sum()
        limit = _MAX_ALIGNMENT * np.square(class_shifts).sum()
        # Mirroring does harm if the shifts are aligned, and are not negligibly small.
        if squared_sum > limit > _NEGLIGIBLE_SHIFT * len(class_shifts):
            return False
    return True


def may_crop(train: Split, features: NDArray[Any], compute_features: SplitFeatures) -> bool:
    """Return whether a linear probe knows small crops nearly as well as the whole images.

    It is cross-validated by group, so no image is judged by a probe that was fitted to it.

    `features` are those of the whole `train` images, [images, features], and `compute_features`
    returns the same for any split.
    """
    items = sample_by_class(train)
    crop_features = compute_features(_build_views(train, items, flip=None))
    both_versions = np.stack([features[items], crop_features])
    classes = np.unique(train.labels[items])
    # Renumber the sampled classes from 0. Images of other classes are not used below.
    labels = np.searchsorted(classes, train.labels)
    groups = train.get_group_ids()
    # A fold is drawn for each group, and each image gets that of its group.
    folds = np.random.default_rng(_SEED).integers(_FOLDS, size=groups.max() + 1)[groups]
    is_right = np.zeros((2, len(items)), bool)  # for the whole images, and for their crops
    for fold in range(_FOLDS):
        fitted = np.flatnonzero((folds != fold) & np.isin(train.labels, classes))
        fitted = fitted[:: 1 + len(fitted) // _MAX_FITTED_IMAGES]
        if not len(fitted):
            continue
        weights = linear_probe.fit(features[fitted], labels[fitted], len(classes), balanced=True)
        is_tested = folds[items] == fold
        # [whole or cropped, images, classes]; the last column of the weights is the bias.
        logits = both_versions[:, is_tested] @ weights[:, :-1].T + weights[:, -1]
        is_right[:, is_tested] = logits.argmax(2) == labels[items][is_tested]

    # A lead is the accuracy above chance.
    whole_lead, crop_lead = is_right.mean(1) - 1 / len(classes)
    is_whole_right, is_crop_right = is_right
    whole_hits = np.bincount(labels[items], weights=is_whole_right)
    crop_hits = np.bincount(labels[items], weights=is_crop_right)
    is_known_class = whole_hits >= _SAMPLE.fewest_of_a_class
    is_lost_class = is_known_class & (crop_hits < _MIN_SHARE_OF_CLASS * whole_hits)
    keeps_lead = whole_lead > _MIN_LEAD and crop_lead >= _MIN_SHARE_OF_LEAD * whole_lead
    return bool(keeps_lead and not is_lost_class.any())
