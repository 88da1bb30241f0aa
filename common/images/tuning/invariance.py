"""Whether mirroring and cropping keep a picture's label, judged by the starting weights."""

import io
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

CROP_SCALE = (0.35, 1.0)
_SMALL_CROPS = (0.35, 0.5)
_FITTED = 4000
_HANDED = 3  # 1 is expected of a class whose pictures face either way
_KEPT_IN_ALL, _KEPT_IN_A_CLASS = 0.75, 0.5

SplitFeatures = Callable[[Split], NDArray[Any]]


class SampleSize(NamedTuple):
    images: int  # in all, as far as the limits for a class allow
    fewest_of_a_class: int
    most_of_a_class: int
    classes: int  # at most


_SAMPLE = SampleSize(images=100, fewest_of_a_class=8, most_of_a_class=32, classes=200)


@dataclass(frozen=True)
class _View:
    """A changed picture, as a file that any app's loader reads."""

    source: Split
    item: int
    flip: Image.Transpose | None  # without one, the picture is cropped
    shard, name, size = Path(), "", 0

    def read_bytes(self) -> bytes:
        image, content = self.source.image(self.item), io.BytesIO()
        if self.flip is None:
            random = np.random.default_rng([6, self.item])
            with isolation.our_settings():  # Pillow checks a crop against its limit too
                image = image.crop(draw_crop_box(random, *image.size, _SMALL_CROPS, is_whole=True))
        (image if self.flip is None else image.transpose(self.flip)).save(content, "BMP")
        return content.getvalue()


def _views(train: Split, items: NDArray[np.intp], flip: Image.Transpose | None) -> Split:
    members: Any = {str(item): _View(train, item, flip) for item in items.tolist()}
    return Split(train.root, list(members), train.labels[items], members=members)


def sample_by_class(train: Split, size: SampleSize = _SAMPLE) -> NDArray[np.intp]:
    """Return a few pictures of each class, each of another group if it can be."""
    random = np.random.default_rng(6)
    order, classes = random.permutation(len(train)), np.unique(train.labels)
    is_repeat = np.ones(len(train), bool)
    is_repeat[np.unique(train.get_group_ids()[order], return_index=True)[1]] = False
    order = order[np.argsort(is_repeat, kind="stable")]
    count = min(max(size.images // len(classes), size.fewest_of_a_class), size.most_of_a_class)
    chosen = random.permutation(classes)[: size.classes]
    return np.concatenate([order[train.labels[order] == label][:count] for label in chosen])


def may_mirror(
    train: Split,
    features: NDArray[Any],
    features_of: SplitFeatures,
    flip: Image.Transpose = Image.Transpose.FLIP_LEFT_RIGHT,
) -> bool:
    """Mirroring is safe unless it moves a class's features one way, as it does for left arrows.

    A probe's answers would not tell, where the network is too blind to sides to see the classes.
    This test too misses small shapes, so `augmentation_check` follows it.
    """
    items = sample_by_class(train)
    moves = (features[items] - features_of(_views(train, items, flip))) / _scale(features)
    for label in np.unique(labels := train.labels[items]):
        own = moves[labels == label]
        if np.square(own.sum(0)).sum() > _HANDED * np.square(own).sum() > 1e-4 * len(own):
            return False
    return True


def _scale(features: NDArray[Any]) -> NDArray[Any]:
    variance = features.var(0)
    return np.asarray(np.sqrt((variance + variance.mean()) * len(variance)) + 1e-12)


def may_crop(train: Split, features: NDArray[Any], features_of: SplitFeatures) -> bool:
    """Cropping is safe if a probe knows the small crops of pictures that it was not fitted to."""
    items = sample_by_class(train)
    crops, classes = features_of(_views(train, items, None)), np.unique(train.labels[items])
    labels, units = np.searchsorted(classes, train.labels), train.get_group_ids()
    folds = np.random.default_rng(6).integers(3, size=units.max() + 1)[units]
    is_right = np.zeros((2, len(items)), bool)
    for fold in range(3):
        others = np.flatnonzero((folds != fold) & np.isin(train.labels, classes))
        others, own = others[:: 1 + len(others) // _FITTED], folds[items] == fold
        if len(others):
            fitted = linear_probe.fit(features[others], labels[others], len(classes), balanced=True)
            logits = np.stack([features[items], crops])[:, own] @ fitted[:, :-1].T + fitted[:, -1]
            is_right[:, own] = logits.argmax(2) == labels[items][own]
    whole, cropped = is_right.mean(1) - 1 / len(classes)
    before, after = (np.bincount(labels[items], right) for right in is_right)
    is_lost = (before >= _SAMPLE.fewest_of_a_class) & (after < _KEPT_IN_A_CLASS * before)
    return bool(whole > 0.1 and cropped >= _KEPT_IN_ALL * whole and not is_lost.any())
