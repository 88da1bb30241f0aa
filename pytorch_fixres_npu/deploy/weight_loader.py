"""The weights that --checkpoint or --pretrained name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from common import checkpoints
from common.checkpoints import Checkpoint
from common.deploy import inference
from common.errors import UsageError
from common.images.tuning.pretrained import pretrained_file
from common.metrics import weights_sha256
from common.run.weights import manifest_of
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import ARCHITECTURES, DEVIATION, MEAN, PREPROCESSING, Config
from pytorch_fixres_npu.modeling import resnet
from pytorch_fixres_npu.modeling.resnet import StateDict


@dataclass(frozen=True)
class Weights:
    path: Path
    architecture: str
    weights: StateDict
    content: dict[str, Any]  # the rest of a checkpoint
    manifest: dict[str, Any] = field(default_factory=dict)  # empty for files from elsewhere

    @property
    def outputs(self) -> int:
        return len(self.weights.get("fc.bias", ()))

    def has_classifier_for(self, classes: list[str]) -> bool:
        return self.outputs == len(classes) and self.manifest.get("classes", classes) == classes

    def network(self) -> Any:
        return resnet.create(self.architecture, self.outputs, weights=self.weights)

    def backbone(self) -> Any:
        """Return the network, which may have come without a classifier."""
        return resnet.create(self.architecture, self.outputs or 2, weights=self.weights)


def digest(weights: StateDict) -> str:
    return weights_sha256({n: t.numpy() for n, t in weights.items() if t.is_floating_point()})


def describe(config: Config, classes: list[str], weights: StateDict) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = manifest_of(APP, config, ["model"], PREPROCESSING)
    manifest["preprocessing"] |= {"mean": MEAN, "std": DEVIATION}
    manifest |= inference.stored(config.test_transform)
    return manifest | {"weights_sha256": digest(weights), "classes": classes}


def _unpickle(path: Path) -> dict[str, Any]:
    """Tensors and plain values only. The reference may store its accuracy as a NumPy number."""
    scalar: Any = np.float64(0).__reduce__()[0]
    numbers = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    with torch.serialization.safe_globals(
        [*numbers, np.dtypes.Float32DType, np.dtypes.Float64DType]
    ):
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def _read(path: Path, manifest: dict[str, Any]) -> Weights:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the hub's cache does not keep file names
    try:
        content: dict[str, Any] = load_file(path) if is_safetensors else _unpickle(path)
        tensors = content.pop("model", None) or content.pop("state_dict", None) or content
        weights = {
            name.removeprefix("module."): t.float() if t.is_floating_point() else t
            for name, t in tensors.items()
        }
    except Exception as error:  # damaged and foreign files raise all kinds
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}). Give a checkpoint or a safetensors file."
        ) from error
    architecture = manifest.get("network", {}).get("model") or resnet.recognise(weights)
    if architecture is None:
        raise UsageError(
            f"{path} does not hold every tensor of one of {', '.join(ARCHITECTURES)} under "
            "torchvision's names. Give other weights."
        )
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    return Weights(path, architecture, weights, content, manifest)


def from_stored(stored: Checkpoint) -> Weights:
    is_export = stored.manifest["kind"] == "export"
    return _read(stored.file(".safetensors" if is_export else ".pth"), stored.manifest)


def load(config: Config, warn: Callable[[str], None]) -> Weights | None:
    if config.pretrained:
        return _read(pretrained_file(config.pretrained), {})
    if not config.checkpoint:
        return None
    # A run's checkpoint.pth is a link into the folder that has the manifest.
    place = config.checkpoint.resolve() if config.checkpoint.is_file() else config.checkpoint
    if stored := checkpoints.find(place, APP, warn):
        return from_stored(stored)
    for path in (place, place / "checkpoint.pth"):  # the reference's have no manifest
        if path.is_file():
            return _read(path, {})
    raise UsageError(f"{place} holds no checkpoint. Check the path.")


def require(config: Config, warn: Callable[[str], None]) -> Weights:
    source = load(config, warn)
    assert source, "the arguments name weights for every command that needs them"
    if not source.outputs:
        raise UsageError(f"{source.path} has no classifier (fc), so it can only start a training.")
    return source
