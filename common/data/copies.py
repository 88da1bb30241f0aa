"""Finding the pictures or scans that are one another's copies: saved again, resized or converted.

A perceptual hash proposes pairs, and their values decide. The hash alone would also join different
pictures of one product on one conveyor.
"""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data import digests

Values = NDArray[Any]  # two or three axes in space, and the channels. The first one is brightness
Signatures = NDArray[np.uint64]  # four words for each example; all zero where it has none

_GRID = {2: 32, 3: 16}  # the side that is hashed, by the number of axes
_COMPARED = {2: 64, 3: 48}  # the largest side that is compared
_FREQUENCIES = 128
_RADIUS = 32  # bits of 256 in which a copy's signature may differ
_ROUNDS, _WINDOW, _TRIES = 32, 4, 3
_CROWD = 8  # look-alikes, from which on a copy must agree in its fine detail
_LARGEST_DIFFERENCE, _LARGEST_SHIFT = 0.22, 0.02  # of the values' range: at any place, on average


class Looks(NamedTuple):
    values: list[str]  # a digest of each example's decoded values, or ""
    signatures: Signatures
    pairs: list[list[int]]  # the copies whose values are not identical
    look_alikes: list[int]  # the examples that resemble one of which they are no copy


def unlooked(count: int) -> Looks:
    return Looks([""] * count, np.zeros((count, 4), np.uint64), [], [])


@functools.lru_cache(4096)
def _averaging(old: int, new: int) -> NDArray[np.float32]:
    """Return the matrix that resamples an axis, by the areas that the cells share."""
    ends = np.linspace(0, old, new + 1)[:, None] - np.arange(old)
    return np.asarray(np.diff(ends.clip(0, 1), axis=0) * new / old, np.float32)


def _finite(values: Values) -> Values:
    floats = values.astype(np.float32)
    return np.where(np.isfinite(floats), floats, 0) if values.dtype.kind == "f" else floats


def _along_each_axis(values: Values, matrices: Sequence[Values]) -> Values:
    for matrix in matrices:  # each product moves its axis to the end, so the channels end up first
        values = (values.reshape(len(values), -1).T @ matrix.T).reshape(*values.shape[1:], -1)
    return values


@functools.cache
def _cosines(axes: int) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Return the discrete cosine transform's matrix, and the places of the lowest frequencies."""
    side = _GRID[axes]
    matrix = np.cos(np.outer(np.arange(side), np.arange(side) + 0.5) * np.pi / side)
    lengths = (np.indices((side,) * axes) ** 2).sum(0).ravel()
    return matrix.astype(np.float32), np.argsort(lengths, kind="stable")[1 : _FREQUENCIES + 1]


@functools.lru_cache(4096)
def _transform(old: int, axes: int) -> NDArray[np.float32]:
    return _cosines(axes)[0] @ _averaging(old, _GRID[axes])


def look(values: Values) -> str:
    """Return a digest of the values, and their signature.

    That is pHash with a third state for weak frequencies, whose signs noise would decide.
    """
    axes, grey = values.ndim - 1, _finite(values[..., :1])
    spectrum = _along_each_axis(grey, [_transform(side, axes) for side in grey.shape[:-1]])
    low = spectrum.ravel()[_cosines(axes)[1]]
    weak = max(np.sort(np.abs(low))[len(low) // 2], np.sqrt(low @ low / len(low)) / 20)
    is_blank = weak <= 1e-5 * abs(spectrum.flat[0])
    bits = np.concatenate([low > weak, low < -weak]) & ~is_blank
    digest = digests.of_bytes(str(values.shape).encode() + values.tobytes())
    return digest + np.packbits(bits).tobytes().hex()


def _count_bits(words: NDArray[np.uint64]) -> NDArray[np.intp]:
    one, two, four = (np.uint64(mask * 0x0101010101010101) for mask in (0x55, 0x33, 0x0F))
    words = words - (words >> np.uint64(1) & one)
    words = (words & two) + (words >> np.uint64(2) & two)
    words = (words + (words >> np.uint64(4)) & four) * np.uint64(0x0101010101010101)
    return np.asarray((words >> np.uint64(56)).sum(1), np.intp)


def near_pairs(signatures: Signatures, radius: int) -> NDArray[np.intp]:
    """Return rows of two indices and their distance, the nearest first.

    Each round sorts by some of the bits and compares only neighbours, so the time is about linear.
    """
    signed, random = np.flatnonzero(signatures.any(1)), np.random.default_rng(0)
    bits, found = np.unpackbits(signatures[signed].view(np.uint8), axis=1), [np.zeros(0, np.intp)]
    for _ in range(_ROUNDS):
        keys = np.packbits(bits.take(random.permutation(256)[:64], axis=1), axis=1).view(">u8")
        order = signed[np.argsort(keys[:, 0], kind="stable")]
        ordered = signatures[order]
        for gap in range(1, _WINDOW + 1):
            near = np.flatnonzero(_count_bits(ordered[gap:] ^ ordered[:-gap]) <= radius)
            ends = np.sort([order[near], order[near + gap]], axis=0)
            found.append(ends[0] * len(signatures) + ends[1])
    first, second = np.divmod(np.unique(np.concatenate(found)), max(1, len(signatures)))
    distances = _count_bits(signatures[first] ^ signatures[second])
    return np.column_stack([first, second, distances])[np.argsort(distances, kind="stable")]


def _detail(grey: Values) -> Values:
    return np.concatenate([np.diff(grey, 2, axis).ravel() for axis in range(grey.ndim)])


def _grain(first: Values, second: Values) -> tuple[float, float]:
    """Return how well two details agree away from the edges, and the ratio of their strengths."""
    larger = np.maximum(np.abs(first), np.abs(second))
    is_flat = larger <= 2 * np.median(larger)
    a, b = first[is_flat], second[is_flat]
    weak, strong = sorted((float(a @ a), float(b @ b)))
    return (2 * float(a @ b) / (weak + strong), weak / strong) if strong > 1e-6 * len(a) else (0, 0)


def is_copy(first: Values, second: Values, is_crowded: bool = False) -> bool:
    """Return whether two examples agree everywhere, and also in their fine detail.

    Two exposures of one scene differ in their noise, and two products in some spot.
    """
    *sides, channels = np.minimum(first.shape, second.shape)
    is_scan = len(sides) == 3  # pictures are halved, since compression changes their finest detail
    sides = [min(s if is_scan else max(s // 2, min(s, 4)), _COMPARED[len(sides)]) for s in sides]
    a, b = (
        _along_each_axis(
            _finite(values[..., :channels]),
            [_averaging(old, new) for old, new in zip(values.shape, sides, strict=False)],
        )
        for values in (first, second)
    )
    span, errors = max(np.ptp(a[0]), np.ptp(b[0])), (a - b).reshape(channels, -1)
    if np.abs(errors).max() > _LARGEST_DIFFERENCE * span:
        return False
    own, other = _detail(a[0]), _detail(b[0])
    agreement, ratio = _grain(own, other)
    if is_scan:
        return agreement > 0.5
    is_shifted = np.abs(errors.mean(1)).max() > _LARGEST_SHIFT * max(span, abs(a[0].mean()))
    if (ratio > 0.6 and agreement < 0.2) or (is_shifted and (is_crowded or agreement < 0.6)):
        return False
    strength = np.sqrt((own @ own + other @ other) / 2)
    smooth = 0 if is_crowded else 0.01 * span * np.sqrt(len(own))  # what compression may add
    return bool(np.linalg.norm(own - other) < (0.8 if is_crowded else 1.1) * strength + smooth)


def _verified(signatures: Signatures, read: Callable[[int], Values | None], threads: int) -> str:
    """Try each example's nearest look-alikes in turn, until one is no copy of it."""
    near = near_pairs(signatures, _RADIUS)[:, :2]
    both = np.stack([near, near[:, ::-1]], axis=1).reshape(-1, 2)
    both = both[np.argsort(both[:, 0], kind="stable")]
    counts = np.bincount(both[:, 0], minlength=len(signatures))
    ranks = np.arange(len(both)) - (np.cumsum(counts) - counts)[both[:, 0]]
    verdicts, refused = dict[tuple[int, int], bool](), set[int]()

    def decide(pair: int) -> str:
        first, second = map(read, untried[pair])
        is_crowded = counts[list(untried[pair])].max() >= _CROWD
        if first is None or second is None:
            return ""
        return "copy" if is_copy(first, second, is_crowded) else ""

    for rank in range(_TRIES):
        turn = {
            a: (min(a, b), max(a, b)) for a, b in both[ranks == rank].tolist() if a not in refused
        }
        untried = sorted(set(turn.values()) - verdicts.keys())
        results = digests.in_threads("comparing", range(len(untried)), decide, threads)
        verdicts |= dict(zip(untried, map(bool, results), strict=True))
        refused |= {item for item, pair in turn.items() if not verdicts[pair]}
    unlike = {item for pair, is_same in verdicts.items() if not is_same for item in pair}
    return json.dumps([[pair for pair, is_same in verdicts.items() if is_same], sorted(unlike)])


def find(
    place: Path, keys: Sequence[str], read: Callable[[int], Values | None], threads: int = 8
) -> Looks:
    """Look at each example once. A key changes with the example's file, and with how it is read."""

    def look_at(item: int) -> str:
        return digests.UNREADABLE if (values := read(item)) is None else look(values)

    def verify(_: int) -> str:
        # Of examples with identical values, one stands for all.
        is_chosen = np.zeros(len(keys), bool)
        is_chosen[list({digest: item for item, digest in enumerate(values)}.values())] = True
        return _verified(signatures * is_chosen[:, None], read, threads)

    found = digests.remembered("looking", place, keys, look_at, threads)
    found = ["" if text == digests.UNREADABLE else text for text in found]
    values = [text[:16] for text in found]
    joined = bytes.fromhex("".join(text[16:] or "0" * 64 for text in found))
    signatures = np.frombuffer(joined, np.uint64).reshape(-1, 4)
    (text,) = digests.remembered("comparing", place, [digests.of_text(*keys)], verify)
    return Looks(values, signatures, *json.loads(text))
