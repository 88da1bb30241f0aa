"""The weights that --checkpoint, --from-checkpoint or --pretrained name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from paddle_resnet.deploy.weight_files import Arrays


@dataclass(frozen=True)
class Weights:
    path: Path
    architecture: str
    weights: Arrays  # empty for an export, whose weights only its runtime reads
    manifest: Manifest | None = None  # None for files from elsewhere

    @property
    def is_export(self) -> bool:
        return self.manifest is not None and self.manifest.is_export

    @property
    def classes(self) -> list[str]:
        """The names of the outputs, or none for weights that came without."""
        return self.manifest.classes if self.manifest else []

    @property
    def stored(self) -> Mapping[str, Any]:
        """All keys of the manifest, or none for weights that came without."""
        return self.manifest.stored if self.manifest else {}

    @property
    def outputs(self) -> int:
        return len(self.classes or self.weights.get("fc.bias", ()))

    @property
    def weight_bits(self) -> int | None:
        """Of a network that was trained with --qat."""
        bits: int | None = self.stored.get("weight_bits")
        return bits

    @property
    def sha256(self) -> str:
        return str(self.stored.get("weights_sha256") or weights_sha256(self.weights))


def describe(config: Config, classes: list[str], weights: Arrays) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = start_manifest(APP, config, NETWORK, PREPROCESSING)
    manifest |= {"weights_sha256": weights_sha256(weights), "classes": classes}
    form: dict[str, Any] = {"file": f"{config.model}.onnx", "input": "data"}
    form |= {"channels": config.channels, "layout": config.data_layout}
    if config.qat:
        manifest["weight_bits"] = config.weight_bits
        form["file"] = config.model + inference.INT8_SUFFIX
        form["session_options"] = inference.FULL_RANGE_OPTIONS if config.weight_bits == 8 else {}
    return manifest | inference.to_manifest(config.test_transform, **form)


def from_stored(stored: Checkpoint) -> Weights:
    if stored.manifest.is_export:
        architecture = stored.manifest.network["model"]
        return Weights(stored.folder, architecture, {}, stored.manifest)
    path = stored.file(".pdparams")
    return Weights(path, *weight_files.read_params(path), stored.manifest)


def load(config: Config, warn: Callable[[str], None]) -> Weights | None:
    if config.pretrained:
        path = fetch_pretrained(config.pretrained)
        return Weights(path, *weight_files.read_safetensors(path))
    if not (place := config.checkpoint or config.from_checkpoint):
        return None
    if stored := checkpoints.find(place, APP, warn):
        return from_stored(stored)
    # The reference's checkpoints have no manifest.
    numbered = [
        *checkpoints.list_newest_first(place),
        *checkpoints.list_newest_first(place / "ResNet50"),
    ]
    in_folders = [folder / f"{config.model_prefix}.pdparams" for folder in (*numbered, place)]
    for path in (place, *in_folders):
        if path.is_file() and (config.checkpoint or path.with_suffix(".pdopt").is_file()):
            return Weights(path, *weight_files.read_params(path))
    needed = f"{config.model_prefix}.pdparams" + ("" if config.checkpoint else " and .pdopt")
    raise UsageError(f"{place} holds no checkpoint, nor {needed}. Check the path.")


def require(config: Config, warn: Callable[[str], None]) -> Weights:
    source = load(config, warn)
    assert source, "the arguments name weights for every command that needs them"
    if not source.outputs:
        raise UsageError(f"{source.path} has no classifier (fc), so it can only start a training.")
    return source


def fit(config: Config, arrays: Arrays) -> Arrays:
    """Add or drop the stem's weights for a fourth channel, which only ever sees zeros."""
    if "conv1.weight" not in arrays:
        return arrays
    stem = arrays["conv1.weight"][:, : config.channels]
    missing = [(0, 0), (0, config.channels - stem.shape[1]), (0, 0), (0, 0)]
    return {**arrays, "conv1.weight": np.pad(stem, missing)}
