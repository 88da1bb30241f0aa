"""Reading SLB's packed file, which reprise-predict takes too. SLB's README has the format."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import upgrade
from common.errors import UsageError
from common.metrics import weights_sha256

SUFFIX, HEADER_KEY = ".slb", "slb"
BN_EPSILON = 1e-5

Arrays = dict[str, NDArray[Any]]  # by parameter name


class Unit(NamedTuple):
    """A convolution and its batch normalisation, by name."""

    conv: str
    bn: str
    stride: int = 1

    def affine(self, weights: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the gain and the bias that batch normalisation amounts to."""
        deviation = np.sqrt(weights[f"{self.bn}.moving_variance"] + np.float32(BN_EPSILON))
        gain = weights[f"{self.bn}.gamma"] / deviation
        return gain, weights[f"{self.bn}.beta"] - gain * weights[f"{self.bn}.moving_mean"]


class Block(NamedTuple):
    name: str
    branch: list[Unit]
    shortcut: Unit | None


def layers_of(weights: Mapping[str, NDArray[Any]]) -> tuple[Unit, list[Block]]:
    """Return a ResNet's stem and blocks. A stem of stride 2 is followed by max pooling."""
    blocks = list[Block]()
    while f"{(at := f'blocks.{len(blocks)}')}.conv1.weight" in weights:
        has_shortcut = f"{at}.shortcut.0.weight" in weights
        stride = 2 if has_shortcut and blocks else 1
        strides = (1, stride, 1) if f"{at}.conv3.weight" in weights else (stride, 1)
        branch = [Unit(f"{at}.conv{n}", f"{at}.bn{n}", own) for n, own in enumerate(strides, 1)]
        shortcut = Unit(f"{at}.shortcut.0", f"{at}.shortcut.1", stride) if has_shortcut else None
        blocks.append(Block(at, branch, shortcut))
    return Unit("conv1", "bn1", 2 if weights["conv1.weight"].shape[-1] == 7 else 1), blocks


def levels(bits: int) -> NDArray[np.float32]:
    return np.linspace(-1, 1, 2**bits).astype(np.float32)


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    if len(packed) != math.ceil(count * bits / 8):
        raise ValueError(f"{len(packed)} bytes are not {count} weights of {bits} bits")
    fields = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (2**bits - 1), np.uint8).reshape(-1)[:count]


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and path.is_file()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()[HEADER_KEY])
            if header["version"] > upgrade.FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer release. Upgrade to read it.")
            yield file, upgrade.upgrade_manifest(header, header["version"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged or not a packed file ({error}).") from error


def read_header(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, header):
        return header


def read(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The float32 weights, exactly as they were, and the header."""
    with _opened(path) as (file, header):
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["shapes"] and header["bits"] not in (1, 2, 4):
            raise ValueError(f"it has {header['bits']} bits")
        for name, shape in header["shapes"].items():
            indices = unpack_bits(weights[name], header["bits"], math.prod(shape))
            weights[name] = levels(header["bits"])[indices].reshape(shape)
        if weights_sha256(weights) != header["weights_sha256"]:
            raise ValueError("its weights fail their checksum")
    return weights, header
