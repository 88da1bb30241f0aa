"""Finding and loading the weights that --checkpoint, --from-checkpoint or --pretrained name."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoints
from common.checkpoints import Checkpoint
from common.deploy import inference
from common.errors import UsageError
from common.images.tuning.pretrained import fetch_pretrained
from common.manifests import Manifest
from common.metrics import weights_sha256
from common.run.weights import start_manifest
from paddle_resnet import APP
from paddle_resnet.config import NETWORK, PREPROCESSING, Config
from paddle_resnet.deploy import weight_files
from paddle_resnet.deploy.records import QuantisationPart
from paddle_resnet.deploy.weight_files import Arrays


@dataclass(frozen=True)
class WeightSource:
    """A checkpoint, an export, or a file of weights from elsewhere."""

    path: Path  # the file of weights, or an export's folder
    architecture: str
    weights: Arrays  # empty for an export, whose weights only its runtime reads
    manifest: Manifest | None = None  # None for files from elsewhere

    @property
    def is_export(self) -> bool:
        return self.manifest is not None and self.manifest.is_export

    @property
    def classes(self) -> list[str]:
        """The names of the outputs, or an empty list if the weights came without names."""
        return self.manifest.classes if self.manifest else []

    @property
    def output_count(self) -> int:
        """The number of classes, or 0 for weights without a classifier."""
        if self.classes:
            return len(self.classes)
        # The classifier, "fc", has one bias for each class.
        return len(self.weights.get("fc.bias", ()))

    @property
    def weight_bits(self) -> int | None:
        """The size of a weight if the network was trained with --qat, and otherwise None."""
        return self.manifest.read_part(QuantisationPart).weight_bits if self.manifest else None

    @property
    def sha256(self) -> str:
        if self.manifest and self.manifest.weights_sha256:
            return self.manifest.weights_sha256
        return weights_sha256(self.weights)


def describe_weights(config: Config, classes: list[str], weights: Arrays) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable without their run."""
    # It begins with the values of the settings that `NETWORK` and `PREPROCESSING` name.
    manifest = start_manifest(APP, config, NETWORK, PREPROCESSING)
    manifest |= {"weights_sha256": weights_sha256(weights), "classes": classes}
    onnx_usage: dict[str, Any] = {
        "file": f"{config.model}.onnx",
        "input": "data",
        "channels": config.channels,
        "layout": config.data_layout,
    }
    if config.qat:
        manifest |= asdict(QuantisationPart(config.weight_bits))
        onnx_usage["file"] = config.model + inference.INT8_SUFFIX
        # On some x86 CPUs, onnxruntime is exact with 8-bit weights only under these options.
        uses_all_bits = config.weight_bits == 8
        onnx_usage["session_options"] = inference.FULL_RANGE_OPTIONS if uses_all_bits else {}
    return manifest | inference.to_manifest(config.test_transform, **onnx_usage)


def read_stored(stored: Checkpoint) -> WeightSource:
    """Read a checkpoint or an export that this app wrote."""
    if stored.manifest.is_export:
        architecture = stored.manifest.network["model"]
        return WeightSource(stored.folder, architecture, {}, stored.manifest)
    path = stored.file(".pdparams")
    architecture, weights = weight_files.read_params(path)
    return WeightSource(path, architecture, weights, stored.manifest)


def _find_params_file(config: Config, place: Path) -> Path:
    """Return the .pdparams file in a checkpoint of NVIDIA's reference, which has no manifest.

    `place` is that file, its folder, or a folder of numbered epochs, of which the newest counts.
    --from-checkpoint also needs the optimiser's state beside it.
    """
    file_name = f"{config.model_prefix}.pdparams"
    needs_optimizer = not config.checkpoint  # then --from-checkpoint has named the place
    folders = [
        *checkpoints.list_newest_first(place),
        *checkpoints.list_newest_first(place / "ResNet50"),  # the reference's folder of epochs
        place,
    ]
    candidates = [place, *(folder / file_name for folder in folders)]
    for path in candidates:
        if path.is_file() and (not needs_optimizer or path.with_suffix(".pdopt").is_file()):
            return path
    needed = f"{file_name} and .pdopt" if needs_optimizer else file_name
    raise UsageError(f"{place} holds no checkpoint, nor {needed}. Check the path.")


def load(config: Config, warn: Callable[[str], None]) -> WeightSource | None:
    """Load the weights that the config names, or return None if it names none."""
    if config.pretrained:
        path = fetch_pretrained(config.pretrained)
        architecture, weights = weight_files.read_safetensors(path)
        return WeightSource(path, architecture, weights)
    place = config.checkpoint or config.from_checkpoint
    if not place:
        return None
    if stored := checkpoints.find(place, APP, warn):
        return read_stored(stored)
    path = _find_params_file(config, place)
    architecture, weights = weight_files.read_params(path)
    return WeightSource(path, architecture, weights)


def load_with_classifier(config: Config, warn: Callable[[str], None]) -> WeightSource:
    """Load the named weights for a command that classifies, and refuse a bare backbone."""
    source = load(config, warn)
    assert source, "the arguments name weights for every command that needs them"
    if not source.output_count:
        raise UsageError(f"{source.path} has no classifier (fc), so it can only start a training.")
    return source


def fit_input_channels(config: Config, arrays: Arrays) -> Arrays:
    """Add or drop the stem's weights for a fourth input channel, which only ever holds zeros."""
    if "conv1.weight" not in arrays:
        return arrays
    # The first convolution's weight is [outputs, input channels, height, width].
    stem = arrays["conv1.weight"][:, : config.channels]
    missing_channels = config.channels - stem.shape[1]
    padding = [(0, 0), (0, missing_channels), (0, 0), (0, 0)]
    return {**arrays, "conv1.weight": np.pad(stem, padding)}
