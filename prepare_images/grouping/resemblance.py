"""Finding images that show the same thing: other exposures, shifted shots, mirrored copies.

Two images resemble each other if their details correlate at some shift, or once one of them is
mirrored or turned. The details are those of a thumbnail without its lighting, so the exposure does
not count. Trying all pairs would take too long. Each image is tried against its neighbours by name,
and against the nearest by three quick measures: its details, its colours and its spectrum.

A large set is cut into blocks, and only the images of one block are compared.

`facts` has a record for each image, with its grey `thumbnail` and its mean `colour` in RGB.
`spectra` are the details' Fourier transforms, [images, vertical, horizontal frequencies].
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import machine
from common.images.reading.survey import THUMBNAIL_SIDE, Facts

Floats = NDArray[np.float32]
Items = NDArray[np.intp]  # positions of images

_FINE_BLUR = 0.5  # in pixels of the thumbnail; the details lie between the two blurs
_COARSE_BLUR = 2.0
_PADDED_SIDE = THUMBNAIL_SIDE * 3 // 2  # allows shifts of half the image
_LEAST_CONTRAST = 0.05  # grey levels, below which a thumbnail has no details
_LARGEST_SINGLE_BLOCK = 4000  # images; a larger set is cut into blocks
_BLOCK_SIZE = 1000  # images
_NEIGHBOURS = 5  # by each measure; in a larger set, one
_LOW_FREQUENCIES = 8  # along each axis
_PAIRS_PER_BATCH = 512
_RANDOM_PAIRS = 500  # from which a set's typical score is estimated
_PAIRS_OF_A_CLASS = 40  # likewise, for one class
_MOST_JUDGED_CLASSES = 100  # the largest ones
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")
_LOWER_QUARTILE = 0.25
_EPSILON = 1e-6  # keeps a division from being by zero

# The brightness is described by five quantiles, at 10%, 30% and so on of the sorted pixels.
_QUANTILE_STEP = THUMBNAIL_SIDE**2 // 5
# The texture is described by the strength of the spectrum in rings around its centre.
_RING_COUNT = 6
_RING_WIDTH = 3  # in frequencies
# These set how much colour, brightness and texture weigh in the distance of two images.
_COLOUR_UNIT = 20  # levels
_BRIGHTNESS_UNIT = 40  # levels
_TEXTURE_WEIGHT = 3


class Links(NamedTuple):
    pairs: Items  # a row for each two images
    scores: Floats  # 1 for equal details, and about 0.3 for unrelated ones


def _blur(thumbnails: Floats, sigma: float) -> Floats:
    """Apply a Gaussian blur to each thumbnail, as a matrix product along both axes."""
    distances = np.subtract.outer(np.arange(THUMBNAIL_SIDE), np.arange(THUMBNAIL_SIDE))
    weights = np.exp(-0.5 * (distances / sigma) ** 2).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    return np.asarray(weights @ thumbnails @ weights.T)


def _extract_details(facts: Facts) -> Floats:
    """Return each thumbnail's details: the difference of a fine and a coarse blur.

    The result is [images, side, side]. Each image has unit length, or is all zeros if it is blank.
    """
    thumbnails = facts["thumbnail"].astype(np.float32)
    details = _blur(thumbnails, _FINE_BLUR) - _blur(thumbnails, _COARSE_BLUR)
    # The square root keeps one strong edge from deciding.
    details = np.sign(details) * np.sqrt(np.abs(details))
    lengths = np.linalg.norm(details, axis=(1, 2), keepdims=True)
    has_details = lengths > np.sqrt(_LEAST_CONTRAST) * THUMBNAIL_SIDE
    unit_details = details / np.maximum(lengths, _EPSILON)
    return np.asarray(np.where(has_details, unit_details, 0), np.float32)


def _turn_each_way(images: Floats) -> Iterator[Floats]:
    """Yield the images in all eight ways to mirror and turn them."""
    for upright in (images, images.swapaxes(1, 2)):
        yield from (upright, upright[:, ::-1], upright[:, :, ::-1], upright[:, ::-1, ::-1])


def _measure_texture(spectra: NDArray[np.complex64]) -> Floats:
    """Return each spectrum's root mean square in rings, from the lowest frequencies outwards."""
    # Each row's frequency, in the FFT's order: 0, 1, 2, ..., -2, -1.
    frequencies = np.fft.fftfreq(_PADDED_SIDE, 1 / _PADDED_SIDE)
    radii = np.hypot(frequencies[:, None], frequencies[: spectra.shape[2]]).ravel()
    # [frequencies, rings], which is 1 where a frequency lies in a ring.
    ring_masks = (radii[:, None] // _RING_WIDTH == np.arange(_RING_COUNT)).astype(np.float32)
    powers = np.abs(spectra).reshape(len(spectra), -1) ** 2
    return np.asarray(np.sqrt(powers @ ring_masks / ring_masks.sum(0)))


def _describe_without_position(facts: Facts, spectra: NDArray[np.complex64]) -> Floats:
    """Return a vector of colour, brightness and texture, which a shift or a turn hardly changes."""
    sorted_pixels = np.sort(facts["thumbnail"].reshape(len(facts), -1), axis=1)
    quantiles = sorted_pixels[:, _QUANTILE_STEP // 2 :: _QUANTILE_STEP]
    parts = [
        facts["colour"] / _COLOUR_UNIT,
        quantiles / _BRIGHTNESS_UNIT,
        _measure_texture(spectra) * _TEXTURE_WEIGHT,
    ]
    return np.column_stack(parts).astype(np.float32)


def _describe_spectrum(spectra: NDArray[np.complex64]) -> Floats:
    """Return the amplitudes of the low frequencies, which no shift or exposure changes."""
    # The FFT puts the negative vertical frequencies in the last rows. A real image's transform
    # needs no negative horizontal ones.
    positive = spectra[:, :_LOW_FREQUENCIES, :_LOW_FREQUENCIES]
    negative = spectra[:, 1 - _LOW_FREQUENCIES :, :_LOW_FREQUENCIES]
    amplitudes = np.abs(np.concatenate([positive, negative], axis=1))
    return np.asarray(amplitudes.reshape(len(spectra), -1), np.float32)


def _find_nearest(vectors: Floats, count: int) -> Items:
    """Pair each vector with its `count` nearest by Euclidean distance. A row is one pair."""
    vectors = vectors - vectors.mean(0)
    # The nearest b to a has the largest a.b - |b|^2 / 2, since |a|^2 is the same for all b.
    nearness = vectors @ vectors.T
    nearness -= (vectors**2).sum(1) / 2
    np.fill_diagonal(nearness, -np.inf)
    items = np.arange(len(vectors))
    pairs = []
    for _ in range(count):
        nearest = nearness.argmax(1)
        nearness[items, nearest] = -np.inf
        pairs.append(np.column_stack([items, nearest]))
    return np.concatenate(pairs)


def _weigh_shifts() -> Floats:
    """Return a factor for the correlation at each vertical and horizontal shift.

    Shifted images overlap less, which lowers their correlation. The factor is one over the square
    root of the overlap, so it makes up for a part of that.
    """
    # The size of each shift in pixels, in the FFT's order: 0, 1, 2, ..., 2, 1.
    shifts = np.abs(np.fft.fftfreq(_PADDED_SIDE, 1 / _PADDED_SIDE))
    overlap = np.maximum(THUMBNAIL_SIDE - shifts, THUMBNAIL_SIDE / 2) / THUMBNAIL_SIDE
    return np.asarray(1 / np.sqrt(np.outer(overlap, overlap)), np.float32)


class _Block:
    """Images that are compared with one another. Pairs are positions within the block."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._details = _extract_details(facts)
        self._spectra = np.fft.rfft2(self._details, (_PADDED_SIDE,) * 2).astype(np.complex64)

    def propose_pairs(self, count: int) -> Items:
        """Pair each image with the next `count` images, and its `count` nearest by each measure."""
        size = len(self._facts)
        items = np.arange(size)
        pairs = [np.column_stack([items[:-gap], items[gap:]]) for gap in range(1, count + 1)]

        half_side = THUMBNAIL_SIDE // 2
        pooled_details = self._details.reshape(size, half_side, 2, half_side, 2).sum((2, 4))
        pairs.append(_find_nearest(pooled_details.reshape(size, -1), count))
        pairs.append(_find_nearest(_describe_without_position(self._facts, self._spectra), count))
        pairs.append(_find_nearest(_describe_spectrum(self._spectra), count))

        # Each pair is coded as one number, so that repeats can be dropped.
        lower, higher = np.sort(np.concatenate(pairs), axis=1).T
        codes = lower * size + higher
        distinct_codes = np.unique(codes[lower != higher])
        return np.column_stack(np.divmod(distinct_codes, size))

    def score(self, pairs: Items) -> Floats:
        """Return each pair's best correlation over all shifts, mirrorings and turns."""
        scores = [np.zeros(0, np.float32)]
        shift_weights = _weigh_shifts()
        for start in range(0, len(pairs), _PAIRS_PER_BATCH):
            first, second = pairs[start : start + _PAIRS_PER_BATCH].T
            # The product of two spectra gives the correlation at every shift at once.
            products = self._spectra[first] * self._spectra[second].conj()
            by_shift = np.fft.irfft2(products, (_PADDED_SIDE,) * 2) * shift_weights
            best = by_shift.max((1, 2))
            details = self._details[first]
            for turned in _turn_each_way(self._details[second]):
                best = np.maximum(best, np.einsum("nij,nij->n", details, turned))
            scores.append(best.astype(np.float32))
        return np.concatenate(scores)


def _order_by_name(names: Sequence[str], classes: Sequence[str]) -> Items:
    """Order each class by the last number in the names, as a camera counts its shots."""

    def sort_key(item: int) -> tuple[str, int, str]:
        number = _LAST_NUMBER.search(names[item])
        return classes[item], int(number.group(1)) if number else 0, names[item]

    return np.array(sorted(range(len(names)), key=sort_key), np.intp)


def _make_blocks(facts: Facts, names: Sequence[str], classes: Sequence[str]) -> list[Items]:
    """Return the positions of each block's images. A small set is one block.

    A large set is sorted and cut up once by name and once by colour, so each image is in two.
    """
    by_name = _order_by_name(names, classes)
    if len(facts) <= _LARGEST_SINGLE_BLOCK:
        return [by_name]
    _, class_numbers = np.unique(classes, return_inverse=True)
    by_colour = np.lexsort([*facts["colour"].T, class_numbers])  # by class, then by colour
    count = math.ceil(len(facts) / _BLOCK_SIZE)
    return [*np.array_split(by_name, count), *np.array_split(by_colour, count)]


def find_links(facts: Facts, names: Sequence[str], classes: Sequence[str]) -> Links:
    """Return the pairs that are most likely to resemble each other, with their scores."""
    if len(facts) < 2:
        return Links(np.zeros((0, 2), np.intp), np.zeros(0, np.float32))
    neighbours = _NEIGHBOURS if len(facts) <= _LARGEST_SINGLE_BLOCK else 1

    def score_block(items: Items) -> tuple[Items, Floats]:
        block = _Block(facts[items])
        pairs = block.propose_pairs(min(neighbours, len(items) - 1))
        return items[pairs], block.score(pairs)

    with ThreadPoolExecutor(machine.count_cores()) as pool:
        pairs, scores = zip(
            *pool.map(score_block, _make_blocks(facts, names, classes)), strict=True
        )
    return Links(np.concatenate(pairs), np.concatenate(scores))


def _score_random_pairs(facts: Facts, items: Items, count: int) -> Floats:
    """Score `count` random pairs of two different `items`. The draw is the same each time."""
    random = np.random.default_rng(0)
    first = random.integers(len(items), size=count)
    offsets = random.integers(1, len(items), size=count)
    second = (first + offsets) % len(items)
    # Only the drawn images are prepared, and the pairs are renumbered as positions among those.
    drawn, pairs = np.unique(items[np.column_stack([first, second])], return_inverse=True)
    return _Block(facts[drawn]).score(pairs.reshape(-1, 2))


def measure_typical_score(facts: Facts) -> float:
    """Return the median score of two images that are drawn at random."""
    if len(facts) < 2:
        return 0.0
    return float(np.median(_score_random_pairs(facts, np.arange(len(facts)), _RANDOM_PAIRS)))


def find_uniform_classes(facts: Facts, classes: Sequence[str], least_score: float) -> set[str]:
    """Return the classes whose images all look alike, so that resemblance says nothing there.

    In such a class, at least three of four random pairs reach `least_score`.
    """
    names = np.array(classes)
    uniform = set()
    for name, size in Counter(classes).most_common(_MOST_JUDGED_CLASSES):
        if size > 1:
            scores = _score_random_pairs(facts, np.flatnonzero(names == name), _PAIRS_OF_A_CLASS)
            if np.quantile(scores, _LOWER_QUARTILE) >= least_score:
                uniform.add(name)
    return uniform
