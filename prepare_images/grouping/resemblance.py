"""Finding images that show the same thing: other exposures, shifted shots, mirrored copies.

Two images resemble each other if their details correlate at some shift, or once one of them is
mirrored or turned. The details are those of a thumbnail without its lighting, so the exposure does
not count. Trying all pairs would take too long. Each image is tried against its neighbours by name,
and against the nearest by three quick measures: its details, its colours and its waves.
"""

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
Items = NDArray[np.intp]

_FINE_BLUR = 0.5  # in pixels of the thumbnail; the details lie between the two blurs
_COARSE_BLUR = 2.0
_PADDED_SIDE = THUMBNAIL_SIDE * 3 // 2  # allows shifts of half the image
_LEAST_CONTRAST = 0.05  # grey levels, below which a thumbnail has no details
_ONE_BLOCK = 4000  # up to this many images, each is held against all others
_BLOCK = 1000
_NEIGHBOURS = 5  # by each measure; in a larger set, one
_WAVES = 8  # along each axis
_BATCH = 512  # pairs
_RANDOM_PAIRS = 500
_PAIRS_OF_A_CLASS = 40
_MOST_JUDGED_CLASSES = 100
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


class Links(NamedTuple):
    pairs: Items  # a row for each two images
    scores: Floats  # 1 for equal details, and about 0.3 for unrelated ones


def _blur(thumbnails: Floats, sigma: float) -> Floats:
    distances = np.subtract.outer(np.arange(THUMBNAIL_SIDE), np.arange(THUMBNAIL_SIDE))
    weights = np.exp(-0.5 * (distances / sigma) ** 2).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    return np.asarray(weights @ thumbnails @ weights.T)


def _extract_details(facts: Facts) -> Floats:
    """Return details of unit length. The square root keeps one strong edge from deciding."""
    thumbnails = facts["thumbnail"].astype(np.float32)
    details = _blur(thumbnails, _FINE_BLUR) - _blur(thumbnails, _COARSE_BLUR)
    details = np.sign(details) * np.sqrt(np.abs(details))
    lengths = np.linalg.norm(details, axis=(1, 2), keepdims=True)
    has_details = lengths > np.sqrt(_LEAST_CONTRAST) * THUMBNAIL_SIDE
    return np.asarray(details * has_details / np.maximum(lengths, 1e-6), np.float32)


def _turn_each_way(images: Floats) -> Iterator[Floats]:
    """Yield the images in all eight ways to mirror and turn them."""
    for upright in (images, images.swapaxes(1, 2)):
        yield from (upright, upright[:, ::-1], upright[:, :, ::-1], upright[:, ::-1, ::-1])


def _describe_without_position(facts: Facts, spectra: NDArray[np.complex64]) -> Floats:
    """Return colour, contrast and texture, which a shift or a turn hardly changes."""
    brightness = facts["thumbnail"].reshape(len(facts), -1)
    quantiles = np.sort(brightness, axis=1)[:, 57::115]  # at a tenth, three tenths and so on
    frequencies = np.fft.fftfreq(_PADDED_SIDE, 1 / _PADDED_SIDE)
    radii = np.hypot(frequencies[:, None], frequencies[: spectra.shape[2]]).ravel()
    rings = (radii[:, None] // 3 == np.arange(6)).astype(np.float32)
    texture = np.sqrt(np.abs(spectra).reshape(len(facts), -1) ** 2 @ rings / rings.sum(0))
    parts = [facts["colour"] / 20, quantiles / 40, texture * 3]
    return np.column_stack(parts).astype(np.float32)


def _describe_pattern(spectra: NDArray[np.complex64]) -> Floats:
    """Return the strengths of the coarser waves, which neither a shift nor the exposure changes."""
    coarse = np.concatenate(
        [spectra[:, :_WAVES, :_WAVES], spectra[:, 1 - _WAVES :, :_WAVES]], axis=1
    )
    return np.abs(coarse).reshape(len(spectra), -1).astype(np.float32)


def _find_nearest(vectors: Floats, count: int) -> Items:
    """Return rows of two images: each with its `count` nearest."""
    vectors = vectors - vectors.mean(0)
    nearness = vectors @ vectors.T
    nearness -= (vectors**2).sum(1) / 2  # the rest of the distance is the same along a row
    np.fill_diagonal(nearness, -np.inf)
    items = np.arange(len(vectors))
    pairs = []
    for _ in range(count):
        nearest = nearness.argmax(1)
        nearness[items, nearest] = -np.inf
        pairs.append(np.column_stack([items, nearest]))
    return np.concatenate(pairs)


def _weigh_shifts() -> Floats:
    """Return a weight for each shift. It makes up for half of what a smaller overlap loses."""
    shifts = np.abs(np.fft.fftfreq(_PADDED_SIDE, 1 / _PADDED_SIDE))
    overlap = np.maximum(THUMBNAIL_SIDE - shifts, THUMBNAIL_SIDE / 2) / THUMBNAIL_SIDE
    return np.asarray(1 / np.sqrt(np.outer(overlap, overlap)), np.float32)


class _Block:
    """Images that are held against one another."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._details = _extract_details(facts)
        self._spectra = np.fft.rfft2(self._details, (_PADDED_SIDE,) * 2).astype(np.complex64)

    def propose_pairs(self, count: int) -> Items:
        """The block must be in the order of the names."""
        halved = self._details.reshape(-1, THUMBNAIL_SIDE // 2, 2, THUMBNAIL_SIDE // 2, 2)
        items = np.arange(len(self._facts))
        pairs = [np.column_stack([items[:-gap], items[gap:]]) for gap in range(1, count + 1)]
        pairs.append(_find_nearest(halved.sum((2, 4)).reshape(len(items), -1), count))
        pairs.append(_find_nearest(_describe_without_position(self._facts, self._spectra), count))
        pairs.append(_find_nearest(_describe_pattern(self._spectra), count))
        lower, higher = np.sort(np.concatenate(pairs), axis=1).T
        codes = np.unique((lower * len(items) + higher)[lower != higher])
        return np.column_stack(np.divmod(codes, len(items)))

    def score(self, pairs: Items) -> Floats:
        scores = [np.zeros(0, np.float32)]
        shift_weights = _weigh_shifts()
        for start in range(0, len(pairs), _BATCH):
            first, second = pairs[start : start + _BATCH].T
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

    def position(item: int) -> tuple[str, int, str]:
        number = _LAST_NUMBER.search(names[item])
        return classes[item], int(number[1]) if number else 0, names[item]

    return np.array(sorted(range(len(names)), key=position), np.intp)


def _make_blocks(facts: Facts, names: Sequence[str], classes: Sequence[str]) -> list[Items]:
    """Cut a large set into blocks twice: along its names, and along its colours."""
    by_name = _order_by_name(names, classes)
    if len(facts) <= _ONE_BLOCK:
        return [by_name]
    class_numbers = np.unique(classes, return_inverse=True)[1]
    by_colour = np.lexsort([*facts["colour"].T, class_numbers])
    count = -(-len(facts) // _BLOCK)
    return [*np.array_split(by_name, count), *np.array_split(by_colour, count)]


def find_links(facts: Facts, names: Sequence[str], classes: Sequence[str]) -> Links:
    """Return the pairs that are most likely to resemble each other, with their scores."""
    if len(facts) < 2:
        return Links(np.zeros((0, 2), np.intp), np.zeros(0, np.float32))
    neighbours = _NEIGHBOURS if len(facts) <= _ONE_BLOCK else 1

    def link(items: Items) -> tuple[Items, Floats]:
        block = _Block(facts[items])
        pairs = block.propose_pairs(min(neighbours, len(items) - 1))
        return items[pairs], block.score(pairs)

    with ThreadPoolExecutor(machine.count_cores()) as pool:
        pairs, scores = zip(*pool.map(link, _make_blocks(facts, names, classes)), strict=True)
    return Links(np.concatenate(pairs), np.concatenate(scores))


def _score_random_pairs(facts: Facts, items: Items, count: int) -> Floats:
    random = np.random.default_rng(0)
    first = random.integers(len(items), size=count)
    second = (first + random.integers(1, len(items), size=count)) % len(items)
    drawn, pairs = np.unique(items[np.column_stack([first, second])], return_inverse=True)
    return _Block(facts[drawn]).score(pairs.reshape(-1, 2))


def measure_typical_score(facts: Facts) -> float:
    """Return the median score of two images that are drawn at random."""
    if len(facts) < 2:
        return 0.0
    return float(np.median(_score_random_pairs(facts, np.arange(len(facts)), _RANDOM_PAIRS)))


def find_uniform_classes(facts: Facts, classes: Sequence[str], least_score: float) -> set[str]:
    """Return the classes in which three of four pairs reach a score, so that it says nothing."""
    names = np.array(classes)
    uniform = set()
    for name, size in Counter(classes).most_common(_MOST_JUDGED_CLASSES):
        if size > 1:
            scores = _score_random_pairs(facts, np.flatnonzero(names == name), _PAIRS_OF_A_CLASS)
            if np.quantile(scores, 0.25) >= least_score:
                uniform.add(name)
    return uniform
