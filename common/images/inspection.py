"""Finding data that reads without an error, and yet is not what its owner would expect."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import watchdog
from common.data import fingerprints
from common.images import contents, decoding
from common.images.contents import ImageFile
from common.images.pixels import Reading
from common.images.splits import Split

SAMPLE = 64  # files that a run looks at
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")  # which has none of these troubles
_IMBALANCE = 10  # the largest class over the smallest

Findings = dict[str, bool]  # each warning, and whether it makes the scores worthless


def overlap(train: Split, val: Split) -> Findings:
    same = list(fingerprints.shared(train.fingerprints, val.fingerprints))
    if not same:
        return {}
    if len(same) == len(val) and val.root != train.root:
        text = (
            f"{val.root.name}/ and {train.root.name}/ are the same files, so the scores will be "
            f"too high. Remove {val.root.name}/; --val-fraction then holds some images out."
        )
    else:
        text = (
            f"{len(same)} of {len(val)} validation images are also training images, such as "
            f"{val.root.name}/{val.files[same[0]]}, so the scores will be too high. "
            "Keep one copy of each."
        )
    return {text: len(same) > len(val) / 2}


def imbalance(train: Split, classes: Sequence[str]) -> Findings:
    labels, counts = np.unique(train.labels, return_counts=True)
    if not len(train) or counts.max() < _IMBALANCE * counts.min():
        return {}
    text = (
        f"the classes are strongly imbalanced: {classes[labels[counts.argmax()]]} has "
        f"{counts.max()} training images and {classes[labels[counts.argmin()]]} has "
        f"{counts.min()}. Top-1 hides the small classes, so read the report's balanced accuracy."
    )
    return {text: False}


def conflicting_labels(splits: Sequence[Split], classes: Sequence[str]) -> Findings:
    """Find copies of one file under different labels. Only files that share a size are read."""
    sizes = [[mark.partition(":")[0] for mark in split.fingerprints.marks] for split in splits]
    alike = Counter(size for own in sizes for size in own)
    copies: dict[str, dict[int, Path]] = {}
    for split, own in zip(splits, sizes, strict=True):
        for item, (size, mark) in enumerate(zip(own, split.fingerprints.marks, strict=True)):
            if size != "0" and alike[size] > 1:
                mark = contents.mark_of(split.file(item)) if mark.endswith(":") else mark
                if not mark.endswith("unreadable"):
                    by_label = copies.setdefault(mark, {})
                    by_label.setdefault(int(split.labels[item]), split.path(item))
    found = [
        " and ".join(f"{path} ({classes[label]})" for label, path in by_label.items())
        for by_label in copies.values()
        if len(by_label) > 1
    ]
    return {f"the same picture has different labels: {text}. Keep one.": False for text in found}


@watchdog.busy()
def pixel_warnings(splits: Sequence[Split], limit: int | None = SAMPLE) -> Findings:
    """Look at `limit` files, spread over the splits, or at all."""
    files = [
        (s, item)
        for s in splits
        for item, name in enumerate(s.files)
        if not name.lower().endswith(_JPEG)
    ]
    chosen = files[:: -(-len(files) // limit)] if files and limit else files
    reading, paths = splits[0].reading, [split.file(item) for split, item in chosen]
    paged, transparent, peaks = _look_at(paths, reading)
    of = f"of {len(paths)} {'sampled ' if len(paths) < len(files) else ''}files"
    found = {}
    if paged:
        text = (
            f"{len(paged)} {of} have several pages or frames, such as {paged[0]}, and only the "
            "first page is used. To use another, save it as a file of its own."
        )
        found[text] = False
    if transparent:
        text = (
            f"{len(transparent)} {of} are transparent in part, such as {transparent[0]}, and "
            "their alpha is dropped. --alpha white shows them on white."
        )
        found[text] = False
    if peaks and 0 < (peak := max(peaks)) < 1 << 14:
        bits = max(8, peak.bit_length() + peak.bit_length() % 2)
        text = (
            f"{len(peaks)} {of} have 16 bits but reach only {peak}, so they are read as nearly "
            f"black. For a bit depth of {bits}, pass --pixel-range 0,{2**bits - 1}."
        )
        found[text] = True
    return found


def _look_at(
    paths: Sequence[ImageFile], reading: Reading
) -> tuple[list[ImageFile], list[ImageFile], list[int]]:
    """Return the files with several pages, those that lose alpha, and the peaks of deep ones."""
    paged, transparent, peaks = [], [], []
    for path in paths:
        try:
            if decoding.has_more_pages(path):
                paged.append(path)
            with decoding.stored(path) as (image, deep, _):
                if reading.alpha == "drop" and image and image.has_transparency_data:
                    opacity = np.asarray(image.convert("RGBA").getchannel("A"))
                    if opacity.min() < 255:
                        transparent.append(path)
                if deep is not None and deep.itemsize > 1 and deep.dtype.kind != "f":
                    colours = np.atleast_3d(deep)
                    peaks.append(int(colours[..., : 3 if colours.shape[2] > 2 else 1].max()))
        except decoding.BadImageError:
            continue  # it is reported where it is decoded
    return paged, transparent, [] if reading.pixel_range else peaks
