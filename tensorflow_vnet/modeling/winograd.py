"""The matrices of Winograd's method F(4, 3), which convolves with fewer multiplications.

Along one axis, a kernel of 3 takes 12 products for a *tile* of 4 outputs. After a linear transform
of the tile's 6 inputs, and of the kernel, 6 products are enough, and another transform turns those
into the outputs. The result is the same but for rounding, which is harmless in float32 and would
not be in 16 bits.

The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

TILE = 4
PRODUCTS = 6
KERNEL_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = np.array(
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)


def count_tiles(size: int) -> int:
    return math.ceil(size / TILE)


def build_transforms(size: int) -> tuple[Floats, Floats]:
    """Return the matrices that transform all tiles of an axis: the inputs, and the products.

    Between the two, the rows are sorted by product and then by tile.
    """
    tiles = count_tiles(size)
    inputs = np.zeros((PRODUCTS, tiles, tiles * TILE + 2), np.float32)  # padded at both ends
    outputs = np.zeros((tiles, TILE, PRODUCTS, tiles), np.float32)
    for tile in range(tiles):
        start = tile * TILE
        inputs[:, tile, start : start + PRODUCTS] = _INPUT_TRANSFORM
        outputs[tile, :, :, tile] = _OUTPUT_TRANSFORM
    without_padding = inputs[..., 1 : size + 1].reshape(-1, size)
    return np.ascontiguousarray(without_padding), outputs.reshape(tiles * TILE, -1)[:size]
