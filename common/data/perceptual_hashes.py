"""Perceptual hashes of images and scans, and the search for near ones.

The hash is pHash with a third state. The brightness is averaged onto a small grid, and of its 128
lowest cosine frequencies each is noted as positive, negative or weak, since noise would decide the
sign of a weak one. Saving a file again or resizing it changes few of the 256 bits. Records of what
weights have seen store these hashes, so the formula must not change.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.data import digests

Values = NDArray[Any]  # two or three axes in space, then the channels; the first is the brightness
Hashes = NDArray[np.uint64]  # a row of four words for each example; all zero where it has none

BITS = 256
_WORDS = BITS // 64
_BYTES = BITS // 8
_GRID_SIDE = {2: 32, 3: 16}  # by the number of axes in space
_FREQUENCIES = BITS // 2
_NOISE_RATIO = 20  # an amplitude this many times below their root mean square is always weak
_BLANK = 1e-5  # as a share of the mean's amplitude; an example with no stronger ones has no hash
_CACHED_MATRICES = 4096
_SEARCH_ROUNDS = 32
_SEARCH_KEY_BITS = 64
_SEARCH_NEIGHBOURS = 4  # that follow a hash in the sorted order, and are compared with it


def create_blank_hashes(count: int = 0) -> Hashes:
    """Return all-zero hashes for `count` examples."""
    return np.zeros((count, _WORDS), np.uint64)


def digest_values(values: Values) -> str:
    """Return a digest that is the same for equal values, in whichever format they were stored."""
    return digests.hash_bytes(str(values.shape).encode() + values.tobytes())


def to_finite_floats(values: Values) -> NDArray[np.float32]:
    """Return the values as float32, with 0 for NaN and infinity."""
    floats = values.astype(np.float32)
    if values.dtype.kind == "f":
        return np.where(np.isfinite(floats), floats, 0)
    return floats


@functools.lru_cache(_CACHED_MATRICES)
def _make_averaging_matrix(old_length: int, new_length: int) -> NDArray[np.float32]:
    """Return the (new_length, old_length) matrix that resamples an axis by averaging.

    Each old cell counts for a new cell by the length over which the two overlap.
    """
    new_edges = np.linspace(0, old_length, new_length + 1)  # in units of old cells
    # Entry (i, j) is the share of old cell j that lies before the new edge i.
    share_before_edge = (new_edges[:, None] - np.arange(old_length)).clip(0, 1)
    overlaps = np.diff(share_before_edge, axis=0)
    return np.asarray(overlaps * new_length / old_length, np.float32)


def _multiply_each_axis(values: Values, matrices: Sequence[Values]) -> Values:
    """Multiply each spatial axis by its matrix, of shape (new length, old length).

    So values of shape (height, width, channels) become (channels, new height, new width).
    """
    for matrix in matrices:
        # Take the first axis and put its result last: (old, rest) becomes (rest, new).
        product = values.reshape(len(values), -1).T @ matrix.T
        values = product.reshape(*values.shape[1:], -1)
    return values


def average_onto(values: Values, shape: Sequence[int]) -> NDArray[np.float32]:
    """Average the values onto a grid of this shape. The channels come first in the result."""
    matrices = [
        _make_averaging_matrix(old, new) for old, new in zip(values.shape, shape, strict=False)
    ]
    return _multiply_each_axis(to_finite_floats(values), matrices)


@functools.cache
def _find_lowest_frequencies(axes: int) -> NDArray[np.intp]:
    """Return the indices of the lowest frequencies in a flattened spectrum of `axes` axes.

    The very lowest, which is the mean brightness, is left out.
    """
    grid_shape = (_GRID_SIDE[axes],) * axes
    # A frequency is the lower, the nearer its cell lies to the spectrum's origin.
    squared_lengths = (np.indices(grid_shape) ** 2).sum(0).ravel()
    return np.argsort(squared_lengths, kind="stable")[1 : _FREQUENCIES + 1]


@functools.lru_cache(_CACHED_MATRICES)
def _make_spectrum_matrix(old_length: int, axes: int) -> NDArray[np.float32]:
    """Return the matrix that averages an axis onto the grid and takes its cosine transform.

    `axes` is the number of spatial axes, which decides the grid's side.
    """
    side = _GRID_SIDE[axes]
    # The basis of the DCT-II, with a row for each frequency and a column for each cell.
    cosines = np.cos(np.outer(np.arange(side), np.arange(side) + 0.5) * np.pi / side)
    return cosines.astype(np.float32) @ _make_averaging_matrix(old_length, side)


def hash_values(values: Values) -> bytes:
    """Return the perceptual hash of an image or a scan, as 32 bytes.

    The first half has a bit for each frequency that is clearly positive, and the second half for
    each that is clearly negative. A blank example has only zeros.
    """
    axes = values.ndim - 1
    brightness = to_finite_floats(values[..., :1])
    matrices = [_make_spectrum_matrix(side, axes) for side in brightness.shape[:-1]]
    spectrum = _multiply_each_axis(brightness, matrices).ravel()
    amplitudes = spectrum[_find_lowest_frequencies(axes)]
    median = np.sort(np.abs(amplitudes))[_FREQUENCIES // 2]
    root_mean_square = np.sqrt(amplitudes @ amplitudes / _FREQUENCIES)
    threshold = max(median, root_mean_square / _NOISE_RATIO)  # up to which an amplitude is weak
    amplitude_of_mean = abs(spectrum[0])
    if threshold <= _BLANK * amplitude_of_mean:
        return bytes(_BYTES)
    is_positive = amplitudes > threshold
    is_negative = amplitudes < -threshold
    return np.packbits(np.concatenate([is_positive, is_negative])).tobytes()


def stack(hashes: Sequence[bytes]) -> Hashes:
    """Turn results of `hash_values` into an array with a row for each."""
    return np.frombuffer(b"".join(hashes), np.uint64).reshape(-1, _WORDS)


def _count_bits(words: Hashes) -> NDArray[np.intp]:
    """Count the set bits of each row. NumPy has a function for that only from version 2.

    This is the usual parallel count. Each step adds neighbouring counts, in fields of 2, 4 and
    then 8 bits, and a multiplication sums a word's bytes into its top byte.
    """
    one_in_each_byte = np.uint64(0x0101010101010101)
    low_bit_of_two = np.uint64(0x5555555555555555)
    low_two_of_four = np.uint64(0x3333333333333333)
    low_four_of_eight = np.uint64(0x0F0F0F0F0F0F0F0F)
    top_byte_shift = np.uint64(56)
    counts = words - ((words >> np.uint64(1)) & low_bit_of_two)
    counts = (counts & low_two_of_four) + ((counts >> np.uint64(2)) & low_two_of_four)
    counts = (counts + (counts >> np.uint64(4))) & low_four_of_eight
    counts = (counts * one_in_each_byte) >> top_byte_shift
    return np.asarray(counts.sum(1), np.intp)


def find_near_pairs(hashes: Hashes, radius: int) -> NDArray[np.intp]:
    """Return the pairs of hashes that differ in at most `radius` bits, the nearest first.

    Each row has the lower index, the higher index and the number of bits that differ.

    Each round sorts the hashes by a random part of their bits and compares only neighbours. So the
    time is about linear, and a near pair is rarely missed in all rounds.
    """
    hashed = np.flatnonzero(hashes.any(1))  # the indices of the examples that are not blank
    bits = np.unpackbits(hashes[hashed].view(np.uint8), axis=1)
    random = np.random.default_rng(0)
    pair_codes = [np.zeros(0, np.intp)]  # one number for each pair, so that repeats can be dropped
    for _ in range(_SEARCH_ROUNDS):
        key_bits = bits.take(random.permutation(BITS)[:_SEARCH_KEY_BITS], axis=1)
        keys = np.packbits(key_bits, axis=1).view(">u8")[:, 0]  # the 64 bits as one number
        order = hashed[np.argsort(keys, kind="stable")]
        ordered = hashes[order]
        for gap in range(1, _SEARCH_NEIGHBOURS + 1):
            # Compare each hash with the one that comes `gap` places later.
            differing_bits = _count_bits(ordered[gap:] ^ ordered[:-gap])
            near = np.flatnonzero(differing_bits <= radius)
            lower, higher = np.sort([order[near], order[near + gap]], axis=0)
            pair_codes.append(lower * len(hashes) + higher)
    unique_codes = np.unique(np.concatenate(pair_codes))
    # A pair's code is lower * len(hashes) + higher, so division gives both indices back.
    first, second = np.divmod(unique_codes, max(1, len(hashes)))
    distances = _count_bits(hashes[first] ^ hashes[second])
    return np.column_stack([first, second, distances])[np.argsort(distances, kind="stable")]
