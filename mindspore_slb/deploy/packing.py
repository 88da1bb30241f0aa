"""Writing the packed file, in which a weight takes 1, 2 or 4 bits. The README has the format.

A weight's *levels* are the 2^bits evenly spaced values from -1 to 1 that it may take.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from common.errors import UsageError
from common.upgrade import FORMAT_VERSION
from mindspore_slb.config import FLOAT_BITS
from mindspore_slb.deploy.records import Sizes
from mindspore_slb.packed import slb_file
from mindspore_slb.packed.levels import BITS_PER_BYTE, list_levels, pack_bits
from mindspore_slb.packed.slb_file import PackedPart
from mindspore_slb.packed.structure import Arrays, is_convolution


def write(path: Path, weights: Arrays, bits: int, manifest_entries: dict[str, Any]) -> None:
    """Write the packed file of `weights`, with `manifest_entries` in its header.

    Each convolution's weight is stored as the index of its level, in `bits` bits. A float network,
    whose `bits` are 32, is stored as it is.
    """
    tensors = dict(weights)
    packed_shapes = {}
    for name, values in weights.items():
        if bits < FLOAT_BITS and is_convolution(name, values):
            tensors[name] = pack_bits(_find_level_indices(name, values, bits), bits)
            packed_shapes[name] = values.shape
    header = asdict(PackedPart(FORMAT_VERSION, bits, packed_shapes)) | manifest_entries
    metadata = {slb_file.HEADER_KEY: json.dumps(header)}
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


def _find_level_indices(name: str, weight: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Return the index of each value's level, or refuse values that lie between the levels."""
    levels = list_levels(bits)
    # Without the last level, no index lies beyond the end, even for a value above 1.
    indices = np.searchsorted(levels[:-1], weight).astype(np.uint8)
    if not np.array_equal(levels[indices], weight):
        raise UsageError(f"{name} is not on the {2**bits} levels, so packing would change it.")
    return indices


def measure_sizes(path: Path) -> Sizes:
    """Return the bytes of a packed file and of its convolutions, as stored and in float32."""
    unpacked, _ = slb_file.read(path)
    stored = safetensors.numpy.load_file(path)
    convolutions = [name for name, values in unpacked.items() if is_convolution(name, values)]
    return Sizes(
        packed_file=path.stat().st_size,
        float_network=sum(values.nbytes for values in unpacked.values()),
        packed_convolutions=sum(stored[name].nbytes for name in convolutions),
        float_convolutions=sum(unpacked[name].nbytes for name in convolutions),
    )


def describe_size(sizes: Sizes) -> str:
    """Return words such as "1,400 kB, 30.2 times smaller than in float32"."""
    ratio = sizes.float_network / sizes.packed_file
    return f"{sizes.packed_file / 1000:,.0f} kB, {ratio:.1f} times smaller than in float32"


def estimate_bytes(weights: Arrays, bits: int) -> float:
    """Return the bytes that these weights take in a packed file, besides its header."""
    total_bits = 0
    for name, values in weights.items():
        bits_per_value = bits if is_convolution(name, values) else FLOAT_BITS
        total_bits += values.size * bits_per_value
    return total_bits / BITS_PER_BYTE
