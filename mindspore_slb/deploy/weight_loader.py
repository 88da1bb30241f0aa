"""Loading the weights that --checkpoint, --pre-trained or --pretrained name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np

from common import checkpoints
from common.checkpoints import Checkpoint
from common.errors import UsageError, show
from common.images.sources import pick_data_details
from common.images.transform import WHOLE
from common.images.tuning import weight_names
from common.images.tuning.pretrained import fetch_pretrained
from common.logging import silence_output
from common.manifests import Manifest
from mindspore_slb import APP
from mindspore_slb.config import ARCHITECTURES, FLOAT, Config
from mindspore_slb.deploy import float_weights, golden_stick
from mindspore_slb.deploy.saved_weights import OPTIMIZER_PREFIX, SavedWeights
from mindspore_slb.modeling import resnet
from mindspore_slb.packed import slb_file
from mindspore_slb.packed.levels import BIT_WIDTHS, count_bits, list_levels
from mindspore_slb.packed.structure import Arrays

_CKPT_SUFFIX = ".ckpt"
_WEIGHTS_OF_EVERY_RESNET = {"conv1.weight", "blocks.0.conv1.weight", "end_point.bias"}


class NetworkSettings(NamedTuple):
    """The values of --model and --quant-type that build the network of some weights."""

    model: str
    quant_type: str


def load(config: Config, warn: Callable[[str], None]) -> SavedWeights:
    """Load the weights of --checkpoint, --pre-trained or --pretrained. `warn` gets any warning."""
    path = config.checkpoint or config.pre_trained
    if path:
        return _load_native(path, warn)
    return load_pretrained(config)


def load_pretrained(config: Config) -> SavedWeights:
    """Load the float weights that --pretrained names.

    They may be a float network of this app, another app's export, or torchvision-style weights from
    the hub or a file. This app's low-bit networks are refused.
    """
    assert config.pretrained, "the arguments name weights for every command that needs them"
    path = Path(config.pretrained)
    manifest = checkpoints.find_manifest(path) if path.exists() else None
    is_native_file = path.is_file() and path.suffix.lower() in (_CKPT_SUFFIX, slb_file.SUFFIX)
    if is_native_file or (manifest and manifest.app == APP):
        source = _load_native(path, show)
        quant_type = identify_network(source).quant_type
        if quant_type != FLOAT:
            raise UsageError(
                f"{source.path} holds a {quant_type} network; --pretrained takes float weights."
            )
        return replace(source, arrays=source.inference_weights)
    if manifest or path.is_dir():
        return _load_export_of_other_app(path)
    file = fetch_pretrained(config.pretrained)
    arrays = float_weights.read_torchvision_file(file)
    return _adopt_float_weights(file, arrays, preprocessing={"transforms": "imagenet"})


def load_folder(folder: Checkpoint) -> SavedWeights:
    """Load the weights in one of this app's checkpoints or exports."""
    if folder.manifest.is_export:
        return load_packed(folder.file(slb_file.SUFFIX))
    ckpt_file = folder.file(_CKPT_SUFFIX)
    return SavedWeights(ckpt_file, read_ckpt(ckpt_file), folder.manifest)


def load_packed(path: Path) -> SavedWeights:
    arrays, manifest = slb_file.read(path)
    return SavedWeights(path, arrays, manifest, is_packed=True)


def read_ckpt(path: Path) -> Arrays:
    """Return the arrays of a MindSpore .ckpt file, under this app's names."""
    try:
        with silence_output():
            parameters = ms.load_checkpoint(str(path))
            arrays = {name: parameter.asnumpy() for name, parameter in parameters.items()}
    except (AttributeError, RuntimeError, ValueError) as error:
        raise UsageError(f"{path} is neither a .ckpt file nor a packed one.") from error
    # Removes a prefix that a wrapping cell gave to all names. Every ResNet has this one array.
    arrays = weight_names.unwrap(arrays, ["end_point.bias"])
    if golden_stick.needs_translation(arrays):
        arrays = golden_stick.translate(arrays, OPTIMIZER_PREFIX)
    if not _WEIGHTS_OF_EVERY_RESNET.issubset(arrays):
        raise UsageError(
            f"{path} is not a ResNet of this app or of Golden Stick. Give one that is."
        )
    return arrays


def identify_network(source: SavedWeights) -> NetworkSettings:
    """Return the network that the manifest names, or else the one that the arrays show."""
    if source.manifest and source.manifest.network:
        # The manifest stores both values under the names of these fields.
        return NetworkSettings(*(source.manifest.network[name] for name in NetworkSettings._fields))
    architecture = resnet.identify_architecture(source.arrays)
    if architecture is None:
        raise UsageError(
            f"{source.path} is none of {', '.join(ARCHITECTURES)}. Give other weights."
        )
    return NetworkSettings(architecture, _identify_quant_type(source.arrays))


def _identify_quant_type(arrays: Arrays) -> str:
    """Return the --quant-type that a checkpoint's arrays were trained with.

    A low-bit convolution stores the parameter that its search trains: `scores` or `latent`. A
    network with neither is a float one.
    """
    if "conv1.scores" in arrays:  # one for each level
        bits = count_bits(arrays["conv1.scores"].shape[-1])
    elif "conv1.latent" in arrays:  # the fewest bits whose levels include a layer's weights
        values = np.unique(arrays["blocks.0.conv1.weight"])
        bits = next(bits for bits in BIT_WIDTHS if np.isin(values, list_levels(bits)).all())
    else:
        return FLOAT
    has_a8 = "conv1.input_range.active" in arrays
    return f"W{bits}A8" if has_a8 else f"W{bits}"


def _load_native(path: Path, warn: Callable[[str], None]) -> SavedWeights:
    """Load a run, a checkpoint or an export of this app, or a lone .ckpt or packed file."""
    folder = checkpoints.find(path.resolve() if path.is_symlink() else path, APP, warn)
    if folder:
        return load_folder(folder)
    if not path.is_file():
        raise UsageError(f"{path} holds no checkpoint. Check the path.")
    if path.suffix.lower() == _CKPT_SUFFIX:
        return SavedWeights(path, read_ckpt(path))
    return load_packed(path)


def _load_export_of_other_app(folder: Path) -> SavedWeights:
    """Load the ResNet in an export's ONNX file, with its classes and its test transform."""
    arrays, export = float_weights.read_export(folder)
    transform = export.inference
    preprocessing = {
        "transforms": "imagenet",
        "eval_image_size": transform.size,
        "whole_picture": transform.crop == WHOLE,
        # The image is resized to `resize_to` pixels, of which the network sees the central `size`.
        "crop_fraction": min(transform.size / transform.resize_to, 1),
    }
    # The export's entries on how its images were split and decoded, and its classes.
    details = pick_data_details(export.manifest) | {"classes": export.classes}
    source = _adopt_float_weights(export.file, arrays, preprocessing, details)
    float_weights.check_same_outputs(arrays, export)
    # If the ONNX file had batch normalisation folded into its convolutions, the means are zero.
    has_measured_statistics = arrays["bn1.moving_mean"].any()
    return replace(source, is_bn_folded=not has_measured_statistics)


def _adopt_float_weights(
    path: Path, arrays: Arrays, preprocessing: dict[str, Any], details: dict[str, Any] | None = None
) -> SavedWeights:
    """Check float weights from outside this app, and return them with a manifest made for them.

    The manifest gets the `preprocessing` settings, and any further keys in `details`.
    """
    architecture = resnet.identify_architecture(arrays)
    is_for_imagenet = architecture is not None and ARCHITECTURES[architecture].has_large_stem
    if not is_for_imagenet or "end_point.bias" not in arrays:
        raise UsageError(
            f"{path} is not a ResNet-18, -34 or -50 with a classifier. Give one that is."
        )
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    entries = {
        "app": APP,
        "network": {"model": architecture, "quant_type": FLOAT},
        "preprocessing": preprocessing,
        **(details or {}),
    }
    return SavedWeights(path, arrays, Manifest.read(entries, path))
