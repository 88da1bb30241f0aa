"""The levels of a low-bit weight, and how their indices are packed into bytes.

A weight of n bits takes one of 2^n values, its levels, which are evenly spaced from -1 to 1.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

BIT_WIDTHS = (1, 2, 4)
BITS_PER_BYTE = 8


def list_levels(bits: int) -> NDArray[np.float32]:
    """Return the 2^bits levels, from -1 to 1."""
    return np.linspace(-1, 1, 2**bits).astype(np.float32)


def count_bits(level_count: int) -> int:
    """Return the bits of a weight that has this number of levels, which is a power of two."""
    return level_count.bit_length() - 1


def pack_bits(indices: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Pack indices of `bits` bits each into bytes.

    The first index goes into the lowest bits of the first byte. Zeros fill the last byte.
    """
    # [indices, bits]: the lowest bit of column b is bit b of the index.
    shifted = indices.astype(np.uint8).reshape(-1, 1) >> np.arange(bits, dtype=np.uint8)
    return np.packbits(shifted & 1, bitorder="little")


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """Return the `count` indices that `pack_bits` has packed."""
    if len(packed) != math.ceil(count * bits / BITS_PER_BYTE):
        raise ValueError(f"{len(packed)} bytes are not {count} weights of {bits} bits")
    # [bytes, indices in a byte]: the lowest bits of column i are the byte's i-th index.
    shifted = packed[:, None] >> np.arange(0, BITS_PER_BYTE, bits, dtype=np.uint8)
    mask = 2**bits - 1
    indices = np.asarray(shifted & mask, np.uint8).reshape(-1)
    return indices[:count]
