"""Reading SLB's packed file, which reprise-predict takes too. SLB's README has the format.

It is a safetensors file. Its *header* is a manifest in the file's metadata, with a `PackedPart`.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import upgrade
from common.errors import UsageError
from common.manifests import Manifest
from common.metrics import weights_sha256
from common.records import DamagedError
from mindspore_slb.packed.levels import BIT_WIDTHS, list_levels, unpack_bits
from mindspore_slb.packed.structure import Arrays

SUFFIX = ".slb"
HEADER_KEY = "slb"  # in the metadata of the safetensors file


@dataclass(frozen=True)
class PackedPart:
    """The keys that the header has besides those of an export's manifest."""

    version: int
    bits: int  # of a packed weight; 32 in a float network, where none is packed
    shapes: dict[str, tuple[int, ...]]  # of the packed weights, by name


def read_header(path: Path) -> Manifest:
    with _open(path) as (_, header):
        return header


def read(path: Path) -> tuple[Arrays, Manifest]:
    """Return the float32 weights, exactly as they were before packing, and the header."""
    with _open(path) as (file, header):
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        packing = header.read_part(PackedPart)
        if packing.shapes and packing.bits not in BIT_WIDTHS:
            raise ValueError(f"it has {packing.bits} bits")
        for name, shape in packing.shapes.items():
            indices = unpack_bits(weights[name], packing.bits, math.prod(shape))
            weights[name] = list_levels(packing.bits)[indices].reshape(shape)
        if weights_sha256(weights) != header.weights_sha256:
            raise ValueError("its weights fail their checksum")
    return weights, header


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Manifest]]:
    """Yield the open safetensors file and its header, in today's format.

    An error that comes of bad contents, also one in the `with` block, is reported as damage.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            stored = json.loads(file.metadata()[HEADER_KEY])
            version = stored["version"]  # says how to read the other keys
            if version > upgrade.FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer release. Upgrade to read it.")
            yield file, Manifest.read(upgrade.upgrade_manifest(stored, version), path)
    except DamagedError as error:  # its message would blame the file's folder
        raise UsageError(f"{path} is damaged or not a packed file (bad header).") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged or not a packed file ({error}).") from error
