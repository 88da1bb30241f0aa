"""Checkpoints of NVIDIA's V-Net, whose variables are numbered in the order of their creation."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tensorflow as tf

from common.errors import UsageError
from common.manifests import Manifest
from tensorflow_vnet import APP
from tensorflow_vnet.modeling.vnet import Convolution, VNet

_FIRST = "vnet/conv3d/kernel"
_STATISTICS = {"gamma": "gamma", "beta": "beta", "mean": "moving_mean"}
_STATISTICS["variance"] = "moving_variance"


def _name(kind: str, number: int, part: str) -> str:
    return f"vnet/{kind}{f'_{number}' if number else ''}/{part}"


def _plain_names(stored_names: Collection[str]) -> dict[str, str]:
    """Map the original's names to the stored ones, which may all lie in a scope such as tower_0."""
    firsts = [name for name in stored_names if f"/{name}".endswith(f"/{_FIRST}")]
    if not firsts:
        return {}
    scope = min(sorted(firsts), key=len).removesuffix(_FIRST)
    return {name.removeprefix(scope): name for name in stored_names if name.startswith(scope)}


def find(place: Path) -> Path | None:
    """Return the prefix of the original's checkpoint that a folder or an index file names."""
    prefix: Path | None = place.with_suffix("") if place.suffix == ".index" else None
    if place.is_dir():  # its `checkpoint` file may hold the paths of another machine
        prefixes = [index.with_suffix("") for index in place.glob("model.ckpt-*.index")]
        prefix = max(prefixes, key=lambda path: (len(path.name), path.name), default=None)
    try:
        is_original = prefix and _plain_names(dict(tf.train.list_variables(str(prefix))))
        return prefix if is_original else None
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise UsageError(f"{prefix}.index is damaged. Copy it again.") from error


def describe(prefix: Path) -> Manifest:
    """Return a manifest, read from the variables' shapes. They do not tell the labels' names."""
    values = _read(prefix)
    shapes = {name: list(value.shape) for name, value in values.items()}

    def sizes(kind: str, part: str) -> list[list[int]]:
        names = (_name(kind, number, part) for number in itertools.count())
        return [shapes[name] for name in itertools.takewhile(shapes.__contains__, names)]

    # A level down is a run of one width. A level up is a narrow entry, then a run.
    runs = [len(list(run)) for _, run in itertools.groupby(sizes("batch_normalization", "gamma"))]
    levels, (size, _, _, channels, width) = len(sizes("conv3d_transpose", "bias")), shapes[_FIRST]
    (labels,) = sizes("conv3d", "bias")[-1]
    network = {"convolution_size": size, "base_width": width}
    blocks = {"downscale_blocks": [count - 1 for count in runs[1 : levels + 1]]}
    blocks["upscale_blocks"] = runs[levels + 2 :: 2]
    digest = hashlib.sha256(b"".join(values[name].tobytes() for name in sorted(values)))
    stored = {
        "app": APP,
        "original": True,
        "files": {f"{prefix.name}.index": ""},
        "network": network | blocks,
        "preprocessing": {"modalities": ["MRI"] * channels, "orientation": "RAS"},
        "loss": "dice",
        "weights_sha256": digest.hexdigest(),
        "classes": ["background", *(f"label {value}" for value in range(1, labels))],
        "label_values": list(range(labels)),
    }
    return Manifest.read(stored, prefix)


def _read(prefix: Path) -> dict[str, Any]:
    """The network's variables, without the optimiser's slots."""
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        names = _plain_names(reader.get_variable_to_shape_map())
        return {name: reader.get_tensor(names[name]) for name in names if name.count("/") == 2}
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise UsageError(f"{prefix}.data-* is missing or damaged. Copy it again.") from error


def restore(network: VNet, prefix: Path) -> None:
    values, counts = _read(prefix), Counter[str]()

    def assign(kind: str, layer: tf.Module, parts: dict[str, str]) -> None:
        for ours, theirs in parts.items():
            name, variable = _name(kind, counts[kind], theirs), getattr(layer, ours)
            if name not in values or values[name].shape != variable.shape:
                raise UsageError(f"{prefix} is not laid out as NVIDIA's V-Net is, at {name}.")
            variable.assign(values[name])
        counts[kind] += 1

    def assign_convolution(layer: Convolution) -> None:
        kind = "conv3d_transpose" if layer.scale > 1 else "conv3d"
        assign(kind, layer, {"kernel": "kernel", "bias": "bias"})

    inner = [unit for one in (*network.down, *network.up) for unit in (one.entry, *one.block)]
    for unit in (network.first, *inner, network.last):
        assign_convolution(unit.convolution)
        assign("batch_normalization", unit, _STATISTICS)
    assign_convolution(network.output)
