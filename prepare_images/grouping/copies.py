"""Finding the images that are one another's copies: equal, or saved again in another size or form.

Calling two files the same takes an image out of a score, so it needs proof. Equal pixels are proof.
For others, the perceptual hash proposes pairs, and all of these must hold:

1. The two have the same labels, and few others look like them. A fixed camera makes crowds.
2. They differ in size or in compression, or else are lossy files in a set of varied images. Other
   pairs are two exposures from one camera.
3. Their pixels agree everywhere, and also in their grain, which another exposure would not share.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.data import perceptual_hashes, threads
from common.images import stratify
from common.images.reading.survey import LOSSLESS, Facts

Floats = NDArray[np.float32]

_NEAR_BITS = 32  # in which a copy's hash may differ
_CROWD = 8  # look-alikes of one image
_COLOUR_ERROR = 3  # levels of a mean, beyond which two images are not even read
_COMPARED_SIDE = 64
_LARGEST_ERROR = 0.22  # at any place, as a share of the range of brightness
_LARGEST_SHIFT = 0.02  # of a channel's mean, likewise
_MOST_LOOK_ALIKES = 0.1  # the share of a varied set; only then does a hash tell an image apart
_MOST_HASHES = 250_000  # in a record of what weights have seen


class Copies(NamedTuple):
    originals: NDArray[np.intp]  # for each image, the first of its copies
    is_distinct: NDArray[np.bool_]  # whether only its copies look like it


def _second_differences(brightness: Floats) -> Floats:
    return np.concatenate([np.diff(brightness, 2, axis).ravel() for axis in (0, 1)])


def _compare_grain(first: Floats, second: Floats) -> tuple[float, float]:
    """Return how well two details agree away from the edges, and the ratio of their strengths."""
    larger = np.maximum(np.abs(first), np.abs(second))
    is_flat = larger <= 2 * np.median(larger)
    first, second = first[is_flat], second[is_flat]
    weak, strong = sorted((float(first @ first), float(second @ second)))
    if strong <= 1e-6 * len(first):
        return 0.0, 0.0
    return 2 * float(first @ second) / (weak + strong), weak / strong


def have_same_content(image: Image.Image, other: Image.Image) -> bool:
    """Compare two images at half the smaller one's size, since compression changes finer detail."""
    smaller = np.minimum(image.size, other.size)[::-1].tolist()
    sides = [min(max(side // 2, min(side, 4)), _COMPARED_SIDE) for side in smaller]
    first = perceptual_hashes.average_onto(np.asarray(image.convert("YCbCr")), sides)
    second = perceptual_hashes.average_onto(np.asarray(other.convert("YCbCr")), sides)
    span = max(np.ptp(first[0]), np.ptp(second[0]))
    errors = (first - second).reshape(3, -1)
    if np.abs(errors).max() > _LARGEST_ERROR * span:
        return False
    if np.abs(errors.mean(1)).max() > _LARGEST_SHIFT * max(span, first[0].mean()):
        return False  # another exposure
    detail = _second_differences(first[0])
    other_detail = _second_differences(second[0])
    agreement, strength_ratio = _compare_grain(detail, other_detail)
    if strength_ratio > 0.6 and agreement < 0.2:
        return False  # each has noise of its own
    strength = np.sqrt((detail @ detail + other_detail @ other_detail) / 2)
    compression_noise = 0.01 * span * np.sqrt(len(detail))
    return bool(np.linalg.norm(detail - other_detail) < 1.1 * strength + compression_noise)


def _could_be_copies(
    pairs: NDArray[np.intp], facts: Facts, labels: Sequence[object]
) -> NDArray[np.bool_]:
    look_alikes = np.bincount(pairs.ravel(), minlength=len(facts))
    is_crowded = (look_alikes[pairs] >= _CROWD).any(1)
    forms = np.column_stack([facts["width"], facts["height"], facts["encoding"]])
    has_other_form = (forms[pairs[:, 0]] != forms[pairs[:, 1]]).any(1)
    is_varied_set = np.count_nonzero(look_alikes) <= _MOST_LOOK_ALIKES * len(facts)
    may_be_saved_again = has_other_form | (is_varied_set & (forms[pairs[:, 0], 2] != LOSSLESS))
    have_same_labels = np.array([labels[a] == labels[b] for a, b in pairs.tolist()], bool)
    colours = facts["colour"].astype(np.int16)
    have_same_colour = np.abs(colours[pairs[:, 0]] - colours[pairs[:, 1]]).max(1) <= _COLOUR_ERROR
    return np.asarray(~is_crowded & may_be_saved_again & have_same_labels & have_same_colour)


def find(facts: Facts, labels: Sequence[object], read: Callable[[int], Image.Image]) -> Copies:
    """Find the copies among readable images. `read` returns an image's preview."""
    equal_pairs = stratify.pair_equal_keys(facts["pixel_digest"].tolist())
    hashes = facts["hash"].copy()
    hashes[[repeat for _, repeat in equal_pairs]] = 0  # of equal images, the first stands for all
    near_pairs = perceptual_hashes.find_near_pairs(hashes, _NEAR_BITS)[:, :2]
    candidates = near_pairs[_could_be_copies(near_pairs, facts, labels)].tolist()

    def verify(number: int) -> bool:
        return have_same_content(*map(read, candidates[number]))

    verdicts = threads.map_in_threads("comparing", range(len(candidates)), verify)
    copy_pairs = [pair for pair, is_copy in zip(candidates, verdicts, strict=True) if is_copy]
    originals = stratify.join_groups(len(facts), [*equal_pairs, *copy_pairs])
    near_originals = originals[near_pairs]
    with_look_alikes = near_originals[near_originals[:, 0] != near_originals[:, 1]]
    is_distinct = ~np.isin(originals, with_look_alikes) & facts["hash"].any(1)
    if is_distinct.sum() < (1 - _MOST_LOOK_ALIKES) * len(facts) or len(facts) > _MOST_HASHES:
        is_distinct[:] = False
    return Copies(originals, is_distinct)
