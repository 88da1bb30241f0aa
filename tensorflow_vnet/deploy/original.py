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
# The original's name for each of a layer's variables, by our attribute's name.
_CONVOLUTION_NAMES = {"kernel": "kernel", "bias": "bias"}
_BATCH_NORM_NAMES = {
    "gamma": "gamma",
    "beta": "beta",
    "mean": "moving_mean",
    "variance": "moving_variance",
}


def _format_name(kind: str, number: int, variable: str) -> str:
    """Return TensorFlow 1's name for a variable: layers are conv3d, conv3d_1, conv3d_2 and on."""
    layer = f"{kind}_{number}" if number else kind
    return f"vnet/{layer}/{variable}"


def _map_names(stored_names: Collection[str]) -> dict[str, str]:
    """Map the original's names to the stored ones, which may all lie in a scope such as tower_0."""
    # The scope is whatever precedes the first kernel's name. Of several, the shortest is taken.
    firsts = [name for name in stored_names if f"/{name}".endswith(f"/{_FIRST}")]
    if not firsts:
        return {}
    scope = min(sorted(firsts), key=len).removesuffix(_FIRST)
    return {name.removeprefix(scope): name for name in stored_names if name.startswith(scope)}


def find_prefix(place: Path) -> Path | None:
    """Return the prefix of the original's checkpoint that a folder or an index file names.

    Return None if there is no such checkpoint. A prefix is the files' path without their endings.
    """
    prefix: Path | None = place.with_suffix("") if place.suffix == ".index" else None
    if place.is_dir():  # its `checkpoint` file may hold the paths of another machine
        prefixes = [index.with_suffix("") for index in place.glob("model.ckpt-*.index")]
        # The latest step. Comparing lengths first sorts the numbers as numbers.
        prefix = max(prefixes, key=lambda path: (len(path.name), path.name), default=None)
    try:
        is_original = prefix and _map_names(dict(tf.train.list_variables(str(prefix))))
        return prefix if is_original else None
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise UsageError(f"{prefix}.index is damaged. Copy it again.") from error


def _list_shapes(values: dict[str, Any], kind: str, variable: str) -> list[tuple[int, ...]]:
    """Return the shape of one variable in each layer of a kind, in the order of creation."""
    shapes: list[tuple[int, ...]] = []
    while (name := _format_name(kind, len(shapes), variable)) in values:
        shapes.append(values[name].shape)
    return shapes


def infer_manifest(prefix: Path) -> Manifest:
    """Return a manifest, read from the variables' shapes. They do not tell the labels' names.

    The batch normalisations form stretches of equal width: one for the first layer, one for each
    level down (its entry and its block), and two for each level up (its entry, then its block).
    """
    values = _read_variables(prefix)
    widths = _list_shapes(values, "batch_normalization", "gamma")
    stretches = [len(list(layers)) for _, layers in itertools.groupby(widths)]
    levels = len(_list_shapes(values, "conv3d_transpose", "bias"))
    kernel_size, _, _, channels, base_width = values[_FIRST].shape
    # The last convolution has a bias for each label.
    (labels,) = _list_shapes(values, "conv3d", "bias")[-1]
    digest = hashlib.sha256(b"".join(values[name].tobytes() for name in sorted(values)))
    stored = {
        "app": APP,
        "original": True,
        "files": {f"{prefix.name}.index": ""},
        "network": {
            "convolution_size": kernel_size,
            "base_width": base_width,
            "downscale_blocks": [length - 1 for length in stretches[1 : levels + 1]],
            "upscale_blocks": stretches[levels + 2 :: 2],
        },
        "preprocessing": {"modalities": ["MRI"] * channels, "orientation": "RAS"},
        "loss": "dice",
        "weights_sha256": digest.hexdigest(),
        "classes": ["background", *(f"label {value}" for value in range(1, labels))],
        "label_values": list(range(labels)),
    }
    return Manifest.read(stored, prefix)


def _read_variables(prefix: Path) -> dict[str, Any]:
    """Return the variables vnet/LAYER/NAME. The optimiser's slots have longer names."""
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        names = _map_names(reader.get_variable_to_shape_map())
        return {name: reader.get_tensor(names[name]) for name in names if name.count("/") == 2}
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise UsageError(f"{prefix}.data-* is missing or damaged. Copy it again.") from error


def restore(network: VNet, prefix: Path) -> None:
    """Assign the original's variables, by visiting the layers in the order that it made them."""
    values = _read_variables(prefix)
    layers_done = Counter[str]()

    def assign(kind: str, layer: tf.Module, names: dict[str, str]) -> None:
        """Give a layer the variables of the original's next layer of that kind."""
        for attribute, original_name in names.items():
            name = _format_name(kind, layers_done[kind], original_name)
            variable = getattr(layer, attribute)
            if name not in values or values[name].shape != variable.shape:
                raise UsageError(f"{prefix} is not laid out as NVIDIA's V-Net is, at {name}.")
            variable.assign(values[name])
        layers_done[kind] += 1

    def assign_convolution(layer: Convolution) -> None:
        # A layer that enlarges its input is a transposed convolution.
        kind = "conv3d_transpose" if layer.scale > 1 else "conv3d"
        assign(kind, layer, _CONVOLUTION_NAMES)

    units = [network.first]
    for level in (*network.down, *network.up):
        units += [level.entry, *level.block]
    units.append(network.last)
    for unit in units:
        assign_convolution(unit.convolution)
        assign("batch_normalization", unit, _BATCH_NORM_NAMES)
    assign_convolution(network.output)
