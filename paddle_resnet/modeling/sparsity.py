"""2:4 sparsity: of each four consecutive input channels of a convolution, two weights are zero."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Masks = dict[str, Mask]
FILE = "masks.npz"


def _by_rows(blocks: NDArray[Any]) -> Mask:
    order = np.argsort(blocks, axis=2, kind="stable")
    kept = np.ones(blocks.shape, bool)
    np.put_along_axis(kept, order[..., :2], False, axis=2)
    return kept


def _greedy(blocks: NDArray[Any]) -> Mask:
    """Take the largest weight whose row and column still have room, in all blocks at once."""
    count = len(blocks)
    every, kept = np.arange(count), np.zeros(blocks.shape, bool)
    in_row, in_column = np.zeros((2, count, 4), np.int8)
    for place in np.argsort(blocks.reshape(count, 16), kind="stable").T[::-1]:
        row, column = np.divmod(place, 4)
        fits = (in_row[every, row] < 2) & (in_column[every, column] < 2)
        kept[every, row, column] = fits
        in_row[every, row] += fits
        in_column[every, column] += fits
    return kept


def _best(blocks: NDArray[Any]) -> Mask:
    """The heaviest of the 90 patterns with two weights in each row and column."""
    rows = sorted(set(itertools.permutations((False, False, True, True))))
    patterns = np.array(list(itertools.product(rows, repeat=4)))
    patterns = patterns[(patterns.sum(axis=1) == 2).all(axis=1)]
    kept_sums = blocks.reshape(-1, 16).astype(np.float64) @ patterns.reshape(-1, 16).T
    return np.asarray(patterns[kept_sums.argmax(axis=1)])


ALGORITHMS = {"mask_1d": _by_rows, "mask_2d_greedy": _greedy, "mask_2d_best": _best}


def mask(weight: NDArray[Any], algorithm: str) -> Mask:
    """Which weights of a convolution stay. The 2D algorithms also keep two of four outputs."""
    outputs, inputs, height, width = weight.shape
    tiles = np.abs(weight).reshape(outputs // 4, 4, inputs // 4, 4, height * width)
    blocks = tiles.transpose(0, 2, 4, 1, 3)
    kept = ALGORITHMS[algorithm](blocks.reshape(-1, 4, 4)).reshape(blocks.shape)
    return kept.transpose(0, 3, 1, 4, 2).reshape(weight.shape)


def prunable(weights: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The convolutions with at least four inputs; the classifier stays dense."""
    return {name: w for name, w in weights.items() if w.ndim == 4 and w.shape[1] >= 4}


def has_pattern(weights: Mapping[str, NDArray[Any]]) -> bool:
    groups = (w.reshape(len(w), w.shape[1] // 4, 4, -1) for w in prunable(weights).values())
    return all((np.count_nonzero(group, axis=2) <= 2).all() for group in groups)


def save(masks: Masks, folder: Path) -> None:
    packed: dict[str, Any] = {name: np.packbits(kept) for name, kept in masks.items()}
    np.savez(folder / FILE, **packed)


def load(folder: Path, weights: Mapping[str, NDArray[Any]]) -> Masks:
    """Load the stored masks. They cannot be derived, since a kept weight may happen to be zero."""
    with np.load(folder / FILE) as packed:
        return {
            name: np.unpackbits(packed[name], count=w.size).reshape(w.shape).astype(bool)
            for name, w in prunable(weights).items()
            if name in packed  # frozen layers have none
        }
