"""The weights that --checkpoint or --pretrained name."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.deploy import inference
from common.errors import UsageError
from common.images.tuning import weight_names
from common.manifests import Manifest
from common.metrics import weights_sha256
from common.run.weights import start_manifest
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import ARCHITECTURES, PREPROCESSING, Config, architecture_of
from pytorch_fixres_npu.deploy.original_networks import weights_file
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.networks import StateDict

_KEYS_OF_WEIGHTS = ("model", "state_dict", "model_state_dict")  # in a training's checkpoint


@dataclass(frozen=True)
class Weights:
    path: Path
    architecture: str
    weights: StateDict
    content: dict[str, Any]  # the rest of a checkpoint
    manifest: Manifest | None = None  # None for files from elsewhere
    name: str = ""  # timm's name for such a file, which says how its pictures were prepared
    confidence: Confidence | None = None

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
        first = networks.classifier_names(self.architecture)[0]
        return len(self.weights.get(f"{first}.weight", ()))

    def has_classifier_for(self, classes: list[str]) -> bool:
        return self.outputs == len(classes) and self.classes in ([], classes)

    def network(self, size: int | None = None) -> Any:
        return networks.create(self.architecture, self.outputs, weights=self.weights, size=size)

    def backbone(self, size: int) -> Any:
        """Return the network with a small new classifier."""
        body = networks.without_classifier(self.architecture, self.weights)
        return networks.create(self.architecture, 2, weights=body, size=size)


def digest(weights: StateDict) -> str:
    return weights_sha256({n: t.numpy() for n, t in weights.items() if t.is_floating_point()})


def describe(config: Config, classes: list[str], weights: StateDict) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = start_manifest(APP, config, ["model", "multi_label"], PREPROCESSING)
    manifest |= inference.to_manifest(config.test_transform)
    return manifest | {"weights_sha256": digest(weights), "classes": classes}


def _unpickle(path: Path) -> dict[str, Any]:
    """Tensors and plain values only. The reference may store its accuracy as a NumPy number."""
    scalar: Any = np.float64(0).__reduce__()[0]
    numbers = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    with torch.serialization.safe_globals(
        [*numbers, np.dtypes.Float32DType, np.dtypes.Float64DType]
    ):
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def _read(path: Path, manifest: Manifest | None, name: str = "") -> Weights:
    """`name` is what the user or the file's neighbour calls the model."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the hub's cache does not keep file names
    try:
        content: dict[str, Any] = load_file(path) if is_safetensors else _unpickle(path)
        holder = next((key for key in _KEYS_OF_WEIGHTS if content.get(key)), None)
        tensors = content.pop(holder) if holder else content
        weights = {
            str(key): t.float() if t.is_floating_point() else t for key, t in tensors.items()
        }
    except Exception as error:  # damaged and foreign files raise all kinds
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}). Give a checkpoint or a safetensors file."
        ) from error
    architecture = manifest.network.get("model") if manifest else None
    if not architecture:
        architecture, weights = _recognise(path, weights, name)
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    is_named = architecture_of(name) == architecture
    return Weights(path, architecture, weights, content, manifest, name if is_named else "")


def _recognise(path: Path, weights: StateDict, name: str) -> tuple[str, dict[str, torch.Tensor]]:
    """Return the architecture of weights from elsewhere, and those under its own names."""
    named = architecture_of(name)
    if named and named not in ARCHITECTURES:
        names = networks.tensor_names(named)
        weights = weight_names.unwrap(weights, names)
        if not networks.is_whole(named, names, weights):
            raise UsageError(f"{path} does not hold every tensor of a {named}. Give other weights.")
        return named, weights
    weights = weight_names.unwrap(weights, weight_names.RESNET_STEM)
    if found := networks.recognise(weights):
        return found, weights
    raise UsageError(
        f"{path} does not hold every tensor of a ResNet under torchvision's names. If it is one of "
        "timm's models, name that with --model."
    )


def _name_beside(path: Path) -> str:
    """Return the model that an export's manifest, or timm's config.json, names beside a file."""
    if (manifest := checkpoints.find_manifest(path)) and manifest.app == APP:
        return str(manifest.network["model"])
    try:
        stated = json.loads(path.with_name("config.json").read_bytes())
        return ".".join(filter(None, (stated["architecture"], stated["pretrained_cfg"].get("tag"))))
    except (KeyError, OSError, TypeError, ValueError):
        return ""


def _pretrained(config: Config, name: str) -> Weights:
    if name.startswith("timm/") and not Path(name).exists():
        name = name if "." in name else f"{name}.{networks.card(name).tag}"
        networks.card(name)  # a misspelt name gets a hint, and no download is tried
        return _read(weights_file(name), None, name)
    path, given = weights_file(name), config.model * ("model" in settings.get_given_names(config))
    beside = _name_beside(path)
    return _read(path, None, beside if architecture_of(beside) == given else given or beside)


def from_stored(stored: Checkpoint) -> Weights:
    is_export = stored.manifest.is_export
    found = _read(stored.file(".safetensors" if is_export else ".pth"), stored.manifest)
    return replace(found, confidence=Confidence.load(stored))


def load(config: Config, warn: Callable[[str], None]) -> Weights | None:
    if config.pretrained:
        return _pretrained(config, config.pretrained)
    if not config.checkpoint:
        return None
    # A run's checkpoint.pth is a link into the folder that has the manifest.
    place = config.checkpoint.resolve() if config.checkpoint.is_file() else config.checkpoint
    if stored := checkpoints.find(place, APP, warn):
        return from_stored(stored)
    for path in (place, place / "checkpoint.pth"):  # the reference's have no manifest
        if path.is_file():
            return _read(path, None, config.model * ("model" in settings.get_given_names(config)))
    raise UsageError(f"{place} holds no checkpoint. Check the path.")


def require(config: Config, warn: Callable[[str], None]) -> Weights:
    source = load(config, warn)
    assert source, "the arguments name weights for every command that needs them"
    if not source.outputs:
        raise UsageError(f"{source.path} has no classifier, so it can only start a training.")
    return source
