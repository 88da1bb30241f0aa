"""Finding data that reads without an error, and yet is not what its owner would expect."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import watchdog
from common.errors import UsageError
from common.images.reading import decoding, pixels
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading
from common.images.splits import Split

SAMPLE = 64  # files that a run looks at
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")  # which has 8 bits and one page
_IMBALANCE = 10  # the largest class over the smallest
_MISFIT = 3  # how many times too narrow or too wide files may be for a stored range


def imbalance(train: Split, classes: Sequence[str]) -> list[str]:
    labels, counts = np.unique(train.labels, return_counts=True)
    if not len(train) or counts.max() < _IMBALANCE * counts.min():
        return []
    return [
        f"the classes are strongly imbalanced: {classes[labels[counts.argmax()]]} has "
        f"{counts.max()} training images and {classes[labels[counts.argmin()]]} has "
        f"{counts.min()}. Top-1 hides the small classes, so read the report's balanced accuracy."
    ]


def conflicting_labels(
    splits: Sequence[Split], originals: Sequence[int], classes: Sequence[str]
) -> list[str]:
    """Find copies of one picture under different labels. `originals` spans both splits."""
    copies: dict[int, dict[int, Path]] = {}
    items = ((split, item) for split in splits for item in range(len(split)))
    for (split, item), original in zip(items, originals, strict=True):
        copies.setdefault(original, {}).setdefault(int(split.labels[item]), split.path(item))
    found = [
        " and ".join(f"{path} ({classes[label]})" for label, path in list(by_label.items())[:3])
        for by_label in copies.values()
        if len(by_label) > 1
    ]
    return [f"the same picture has different labels: {text}. Keep one." for text in found]


def _sample(splits: Sequence[Split], limit: int | None) -> list[ImageFile]:
    files = [
        (split, item)
        for split in splits
        for item, name in enumerate(split.files)
        if not name.lower().endswith(_JPEG)
    ]
    chosen = files[:: -(-len(files) // limit)] if files and limit else files
    return [split.file(item) for split, item in chosen]


@watchdog.busy()
def pages(splits: Sequence[Split], limit: int | None = SAMPLE) -> list[str]:
    """Look at `limit` files, spread over the splits, or at all."""
    paged = []
    for path in _sample(splits, limit):
        with suppress(decoding.BadImageError):  # it is reported where it is decoded
            paged += [path] * decoding.has_more_pages(path)
    return [
        f"files such as {path} have several pages or frames, and only the first page is used. To "
        "use another, save it as a file of its own."
        for path in paged[:1]
    ]


@watchdog.busy()
def with_range(reading: Reading, splits: Sequence[Split], trains: bool, is_given: bool) -> Reading:
    """Find the range of deep files for a training. Otherwise hold them against the weights' one."""
    if is_given or (not trains and (reading.is_literal or not reading.pixel_range)):
        return replace(reading, is_literal=reading.is_literal and not trains)
    found, are_floats = [], False
    for path in _sample(splits, SAMPLE):
        with suppress(decoding.BadImageError), decoding.stored(path) as (image, deep, _):
            if deep is not None and deep.itemsize > 1:
                found.append(pixels.extremes(pixels.with_black_at_zero(image, deep)))
                are_floats |= deep.dtype.kind == "f"
    if not found:
        return replace(reading, is_literal=False)
    low, high = float(np.min(found)), float(np.max(found))
    own, (black, white) = pixels.range_for(low, high, are_floats), reading.pixel_range or (0, 0)
    # A few dark pictures say little, and a set that is dark throughout has fewer bits.
    is_dark = high - black < (white - black) / (_MISFIT if len(found) >= 16 else 50)
    if white > black and not (
        is_dark or max(high - black, white - low) > _MISFIT * (white - black)
    ):
        return replace(reading, is_literal=False)
    if trains:
        return Reading(reading.alpha, own)
    raise UsageError(
        f"these images have values from {low:g} to {high:g}, and the network trained on a range of "
        f"{black:g} to {white:g}. If they have another bit depth, pass --pixel-range "
        f"{own[0]:g},{own[1]:g}. If not, pass --pixel-range {black:g},{white:g}."
    )
