"""The packed file, in which a weight takes 1, 2 or 4 bits. The README describes the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from common.errors import UsageError
from common.upgrade import FORMAT_VERSION
from mindspore_slb.config import QUANT_TYPES
from mindspore_slb.modeling.quant_types import Arrays, is_convolution, levels
from mindspore_slb.packed.slb_file import HEADER_KEY, read


def pack_bits(indices: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The first index goes into the lowest bits of the first byte; the last byte is zero-filled."""
    planes = indices.astype(np.uint8).reshape(-1, 1) >> np.arange(bits, dtype=np.uint8)
    return np.packbits(planes & 1, bitorder="little")


def _indices(name: str, weight: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    indices = np.searchsorted(levels(bits)[:-1], weight).astype(np.uint8)
    if not np.array_equal(levels(bits)[indices], weight):
        raise UsageError(f"{name} is not on the {2**bits} levels, so packing would change it.")
    return indices


def write(path: Path, weights: Arrays, details: dict[str, Any]) -> None:
    """`details` has the keys of an export's manifest that describe the network."""
    bits = QUANT_TYPES[details["network"]["quant_type"]].bits
    shapes = {n: w.shape for n, w in weights.items() if bits < 32 and is_convolution(n, w)}
    packed = {name: pack_bits(_indices(name, weights[name], bits), bits) for name in shapes}
    header = {"version": FORMAT_VERSION, "bits": bits, "shapes": shapes, **details}
    path.write_bytes(safetensors.numpy.save(weights | packed, {HEADER_KEY: json.dumps(header)}))


def sizes(path: Path) -> dict[str, int]:
    """Bytes of the file and of its convolution weights, and what they would take in float32."""
    weights, _ = read(path)
    stored = safetensors.numpy.load_file(path)
    convolutions = [name for name, values in weights.items() if is_convolution(name, values)]
    return {
        "packed_file": path.stat().st_size,
        "float_network": sum(values.nbytes for values in weights.values()),
        "packed_convolutions": sum(stored[name].nbytes for name in convolutions),
        "float_convolutions": sum(weights[name].nbytes for name in convolutions),
    }


def size_of(weights: Arrays, bits: int) -> float:
    """Return the bytes that these weights take in a packed file, besides its header."""
    return sum(a.size * (bits if is_convolution(n, a) else 32) / 8 for n, a in weights.items())
