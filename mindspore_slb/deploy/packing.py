"""The packed file, in which a weight takes 1, 2 or 4 bits. The README describes the format."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from common.errors import UsageError
from common.metrics import weights_sha256
from mindspore_slb.config import QUANT_TYPES
from mindspore_slb.modeling.quant_types import Arrays, is_convolution, levels

SUFFIX, VERSION = ".slb", 1
_KEY = "slb"


def pack_bits(indices: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The first index goes into the lowest bits of the first byte; the last byte is zero-filled."""
    planes = indices.astype(np.uint8).reshape(-1, 1) >> np.arange(bits, dtype=np.uint8)
    return np.packbits(planes & 1, bitorder="little")


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    if len(packed) != math.ceil(count * bits / 8):
        raise ValueError(f"{len(packed)} bytes are not {count} weights of {bits} bits")
    fields = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (2**bits - 1), np.uint8).reshape(-1)[:count]


def _indices(name: str, weight: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    indices = np.searchsorted(levels(bits)[:-1], weight).astype(np.uint8)
    if not np.array_equal(levels(bits)[indices], weight):
        raise UsageError(f"{name} is not on the {2**bits} levels, so packing would change it.")
    return indices


def write(path: Path, weights: Arrays, details: dict[str, Any]) -> None:
    """`details` has the manifest's `network`, `classes`, `preprocessing` and `weights_sha256`."""
    bits = QUANT_TYPES[details["network"]["quant_type"]].bits
    shapes = {n: w.shape for n, w in weights.items() if bits < 32 and is_convolution(n, w)}
    packed = {name: pack_bits(_indices(name, weights[name], bits), bits) for name in shapes}
    header = {"version": VERSION, "bits": bits, "shapes": shapes, **details}
    path.write_bytes(safetensors.numpy.save(weights | packed, {_KEY: json.dumps(header)}))


def read(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The float32 weights, exactly as they were, and the header."""
    try:
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()[_KEY])
            if header["version"] > VERSION:
                raise UsageError(f"{path} was written by a newer release. Upgrade to read it.")
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["shapes"] and header["bits"] not in (1, 2, 4):
            raise ValueError(f"it has {header['bits']} bits")
        for name, shape in header["shapes"].items():
            indices = unpack_bits(weights[name], header["bits"], math.prod(shape))
            weights[name] = levels(header["bits"])[indices].reshape(shape)
        if weights_sha256(weights) != header["weights_sha256"]:
            raise ValueError("its weights fail their checksum")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged or not a packed file ({error}).") from error
    return weights, header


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
