"""2:4 sparsity: of each four consecutive input channels of a convolution, two weights are zero.

A mask is True where a weight stays. The algorithms are those of Paddle's ASP. Each takes the
weights' magnitudes as 4 x 4 blocks, with a row for each output and a column for each input.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Masks = dict[str, Mask]

MASKS_FILE = "masks.npz"
_GROUP = 4  # of each this many weights,
_NONZERO = 2  # this many stay


def _mask_rows(blocks: NDArray[Any]) -> Mask:
    """Keep the two largest weights of each row."""
    smallest_first = np.argsort(blocks, axis=2, kind="stable")
    mask = np.ones(blocks.shape, bool)
    np.put_along_axis(mask, smallest_first[..., : _GROUP - _NONZERO], values=False, axis=2)
    return mask


def _mask_greedily(blocks: NDArray[Any]) -> Mask:
    """From the largest weight down, keep each one whose row and column do not yet have two.

    All blocks advance together, so the loop has 16 turns however many there are.
    """
    count = len(blocks)
    each_block = np.arange(count)
    mask = np.zeros(blocks.shape, bool)
    row_counts = np.zeros((count, _GROUP), np.int8)
    column_counts = np.zeros((count, _GROUP), np.int8)
    smallest_first = np.argsort(blocks.reshape(count, _GROUP**2), kind="stable")
    # Each turn has one position, from 0 to 15, for each block: that of its next largest weight.
    for positions in smallest_first.T[::-1]:
        rows, columns = np.divmod(positions, _GROUP)
        row_has_room = row_counts[each_block, rows] < _NONZERO
        column_has_room = column_counts[each_block, columns] < _NONZERO
        stays = row_has_room & column_has_room
        mask[each_block, rows, columns] = stays
        row_counts[each_block[stays], rows[stays]] += 1
        column_counts[each_block[stays], columns[stays]] += 1
    return mask


def _mask_exhaustively(blocks: NDArray[Any]) -> Mask:
    """Of the 90 patterns with two weights in each row and column, take the one with most weight."""
    # The six rows that keep two of four weights. Patterns are [pattern, row, column].
    possible_rows = sorted(set(itertools.permutations((False, False, True, True))))
    patterns = np.array(list(itertools.product(possible_rows, repeat=_GROUP)))
    column_counts = patterns.sum(axis=1)
    patterns = patterns[(column_counts == _NONZERO).all(axis=1)]
    flat_blocks = blocks.reshape(-1, _GROUP**2).astype(np.float64)
    sums = flat_blocks @ patterns.reshape(-1, _GROUP**2).T  # by block and pattern
    return np.asarray(patterns[sums.argmax(axis=1)])


ALGORITHMS = {
    "mask_1d": _mask_rows,
    "mask_2d_greedy": _mask_greedily,
    "mask_2d_best": _mask_exhaustively,
}


def compute_mask(weight: NDArray[Any], algorithm: str) -> Mask:
    """Return which weights of a convolution stay. The 2D algorithms keep 2:4 along both axes."""
    outputs, inputs, height, width = weight.shape
    grouped_shape = (outputs // _GROUP, _GROUP, inputs // _GROUP, _GROUP, height * width)
    magnitudes = np.abs(weight).reshape(grouped_shape)
    # To [output group, input group, kernel position, 4 outputs, 4 inputs].
    blocks = magnitudes.transpose(0, 2, 4, 1, 3)
    mask = ALGORITHMS[algorithm](blocks.reshape(-1, _GROUP, _GROUP))
    # The inverse of that transposition gives the weight's own order.
    return mask.reshape(blocks.shape).transpose(0, 3, 1, 4, 2).reshape(weight.shape)


def select_prunable(weights: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the convolutions with at least four inputs. The classifier stays dense."""
    return {
        name: weight
        for name, weight in weights.items()
        if weight.ndim == 4 and weight.shape[1] >= _GROUP
    }


def has_pattern(weights: Mapping[str, NDArray[Any]]) -> bool:
    """Return whether every prunable convolution is 2:4 sparse."""
    for weight in select_prunable(weights).values():
        outputs, inputs = weight.shape[:2]
        groups = weight.reshape(outputs, inputs // _GROUP, _GROUP, -1)
        if (np.count_nonzero(groups, axis=2) > _NONZERO).any():
            return False
    return True


def save_masks(masks: Masks, folder: Path) -> None:
    """Write the masks into a checkpoint's folder, with one bit for each weight."""
    packed: dict[str, Any] = {name: np.packbits(mask) for name, mask in masks.items()}
    np.savez(folder / MASKS_FILE, **packed)


def load_masks(folder: Path, weights: Mapping[str, NDArray[Any]]) -> Masks:
    """Load the stored masks. They cannot be derived, since a weight that stays may be zero too."""
    masks = {}
    with np.load(folder / MASKS_FILE) as packed:
        for name, weight in select_prunable(weights).items():
            if name in packed:  # frozen layers have no mask
                bits = np.unpackbits(packed[name], count=weight.size)
                masks[name] = bits.reshape(weight.shape).astype(bool)
    return masks
