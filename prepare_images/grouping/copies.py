"""Finding the images that are one another's copies: equal, or saved again in another size or form.

Calling two files the same takes an image out of a score, so it needs proof. Equal pixels are proof.
For others, the perceptual hash proposes pairs, and all of these must hold:

1. The two have the same labels, and few others look like them. A fixed camera makes crowds.
2. They differ in size or in compression, or else are lossy files in a set of varied images. Other
   pairs are two exposures from one camera.
3. Their pixels agree everywhere, and also in their grain, which another exposure would not share.

`facts` has a record for each image, with its size, mean colour, perceptual `hash` (zeros for none),
and an `encoding` that is equal for files that were compressed in the same way.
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
_CROWD = 8  # an image with this many look-alikes is not taken for a copy
_COLOUR_ERROR = 3  # levels of a mean, beyond which two images are not even read
_LARGEST_COMPARED_SIDE = 64  # pixels
_SMALLEST_COMPARED_SIDE = 4  # pixels, unless the image itself is smaller
_LARGEST_ERROR = 0.22  # at any place, as a share of the range of brightness
_LARGEST_SHIFT = 0.02  # of a channel's mean, likewise
_MOST_LOOK_ALIKES = 0.1  # the share of a varied set; only then does a hash tell an image apart
_MOST_HASHES = 250_000  # in a record of what weights have seen
_FLAT_LIMIT = 2  # times the median detail; anything stronger is an edge, and no grain
_NO_GRAIN = 1e-6  # a mean square, below which there is nothing to compare
_SIMILAR_GRAIN_STRENGTH = 0.6  # the weaker grain's energy over the stronger one's
_UNRELATED_GRAIN = 0.2  # a correlation, below which two grains are different noise
_COMPRESSION_NOISE = 0.01  # per value, as a share of the range of brightness
_LARGEST_DETAIL_ERROR = 1.1  # times the details' own strength; unrelated ones reach about 1.4


class Copies(NamedTuple):
    originals: NDArray[np.intp]  # for each image, the first of its copies
    is_distinct: NDArray[np.bool_]  # whether only its copies look like it


def _extract_detail(brightness: Floats) -> Floats:
    """Return the second differences along both axes, as one vector."""
    return np.concatenate([np.diff(brightness, 2, axis).ravel() for axis in (0, 1)])


def _has_different_grain(first: Floats, second: Floats) -> bool:
    """Whether two images' details, away from the edges, are about equally strong yet unrelated.

    Each image then has noise of its own. Compression weakens a copy's grain, and adds none.

    Both arguments are vectors from `_extract_detail`. Grain is the fine noise in flat areas.
    """
    larger = np.maximum(np.abs(first), np.abs(second))
    is_flat = larger <= _FLAT_LIMIT * np.median(larger)
    first_grain = first[is_flat]
    second_grain = second[is_flat]
    energies = (float(first_grain @ first_grain), float(second_grain @ second_grain))
    if max(energies) <= _NO_GRAIN * len(first_grain):
        return False
    correlation = 2 * float(first_grain @ second_grain) / sum(energies)
    strength_ratio = min(energies) / max(energies)
    return strength_ratio > _SIMILAR_GRAIN_STRENGTH and correlation < _UNRELATED_GRAIN


def _choose_compared_length(length: int) -> int:
    """Return about half of an image's width or height, since compression changes finer detail."""
    halved = max(length // 2, min(length, _SMALLEST_COMPARED_SIDE))
    return min(halved, _LARGEST_COMPARED_SIDE)


def have_same_content(image: Image.Image, other: Image.Image) -> bool:
    """Whether two images agree in their pixels, their exposure, their grain and their detail."""
    shape = (
        _choose_compared_length(min(image.height, other.height)),
        _choose_compared_length(min(image.width, other.width)),
    )
    # The channels come first, and channel 0 is the brightness.
    first = perceptual_hashes.average_onto(np.asarray(image.convert("YCbCr")), shape)
    second = perceptual_hashes.average_onto(np.asarray(other.convert("YCbCr")), shape)
    brightness_range = max(np.ptp(first[0]), np.ptp(second[0]))

    errors = (first - second).reshape(len(first), -1)
    if np.abs(errors).max() > _LARGEST_ERROR * brightness_range:
        return False
    if np.abs(errors.mean(1)).max() > _LARGEST_SHIFT * max(brightness_range, first[0].mean()):
        return False  # another exposure

    detail = _extract_detail(first[0])
    other_detail = _extract_detail(second[0])
    if _has_different_grain(detail, other_detail):
        return False
    strength = np.sqrt((detail @ detail + other_detail @ other_detail) / 2)
    compression_noise = _COMPRESSION_NOISE * brightness_range * np.sqrt(len(detail))
    tolerance = _LARGEST_DETAIL_ERROR * strength + compression_noise
    return bool(np.linalg.norm(detail - other_detail) < tolerance)


def _select_plausible_pairs(
    pairs: NDArray[np.intp], facts: Facts, labels: Sequence[object]
) -> NDArray[np.intp]:
    """Return the pairs of look-alikes that could be copies, judged without reading a file.

    `pairs` has a row of two positions for each pair. A pair stays if it passes rules 1 and 2 at the
    top of this file, and if its two images have nearly the same mean colour.
    """
    first, second = pairs.T
    look_alike_counts = np.bincount(pairs.ravel(), minlength=len(facts))
    is_crowded = (look_alike_counts[pairs] >= _CROWD).any(1)
    have_same_labels = np.array([labels[one] == labels[other] for one, other in pairs], bool)

    forms = np.column_stack([facts["width"], facts["height"], facts["encoding"]])
    has_other_form = (forms[first] != forms[second]).any(1)
    is_varied_set = np.count_nonzero(look_alike_counts) <= _MOST_LOOK_ALIKES * len(facts)
    is_lossy = facts["encoding"][first] != LOSSLESS
    may_be_saved_again = has_other_form | (is_varied_set & is_lossy)

    colours = facts["colour"].astype(np.int16)
    have_same_colour = np.abs(colours[first] - colours[second]).max(1) <= _COLOUR_ERROR
    return np.asarray(pairs[~is_crowded & may_be_saved_again & have_same_labels & have_same_colour])


def _find_distinct(
    facts: Facts, originals: NDArray[np.intp], near_pairs: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return for each image whether nothing but its own copies looks like it.

    `originals` has the first of each image's copies, and `near_pairs` the pairs with nearly equal
    hashes. All are false in a set that has many look-alikes, or that is too large to record.
    """
    near_originals = originals[near_pairs]
    with_look_alikes = near_originals[near_originals[:, 0] != near_originals[:, 1]]
    is_distinct = ~np.isin(originals, with_look_alikes) & facts["hash"].any(1)
    if is_distinct.sum() < (1 - _MOST_LOOK_ALIKES) * len(facts) or len(facts) > _MOST_HASHES:
        return np.zeros(len(facts), bool)
    return np.asarray(is_distinct)


def find(facts: Facts, labels: Sequence[object], read: Callable[[int], Image.Image]) -> Copies:
    """Find the copies among readable images.

    `facts` and `labels` have an entry for each image, and `read` returns a small version of the
    image at a position.
    """
    equal_pairs = stratify.pair_equal_keys(facts["pixel_digest"].tolist())
    hashes = facts["hash"].copy()
    hashes[[repeat for _, repeat in equal_pairs]] = 0  # of equal images, the first stands for all
    # The third column, which is dropped, has the number of bits that differ.
    near_pairs = perceptual_hashes.find_near_pairs(hashes, _NEAR_BITS)[:, :2]
    candidates = _select_plausible_pairs(near_pairs, facts, labels).tolist()

    def is_true_copy(number: int) -> bool:
        """Return whether the two images of the candidate pair at this position are the same."""
        first, second = candidates[number]
        return have_same_content(read(first), read(second))

    verdicts = threads.map_in_threads("comparing", range(len(candidates)), is_true_copy)
    copy_pairs = [pair for pair, is_copy in zip(candidates, verdicts, strict=True) if is_copy]
    originals = stratify.join_groups(len(facts), [*equal_pairs, *copy_pairs])
    return Copies(originals, _find_distinct(facts, originals, near_pairs))
