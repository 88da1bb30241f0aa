"""The weights that --checkpoint or --pretrained name."""

import json
from collections.abc import Callable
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
from pytorch_fixres_npu.deploy.original_networks import fetch_weights
from pytorch_fixres_npu.deploy.stored_parts import WeightsPart
from pytorch_fixres_npu.modeling import heads, networks
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.networks import StateDict

_KEYS_OF_WEIGHTS = ("model", "state_dict", "model_state_dict")  # in a training's checkpoint
_SAFETENSORS_HEADER_OFFSET = 8  # such a file has the length of its JSON header, and then that


@dataclass(frozen=True)
class Weights:
    """A file of weights that has been read, with what is known about them."""

    path: Path
    architecture: str
    weights: StateDict
    content: dict[str, Any]  # the rest of a .pth file, such as the optimiser's state
    manifest: Manifest | None = None  # None for files from elsewhere
    timm_name: str = ""  # of such a file, if known; it says how its images were prepared
    confidence: Confidence | None = None  # calibrates probabilities and flags unknown images

    @property
    def description(self) -> WeightsPart:
        """What the manifest says about the network. Without a manifest, all its values are None."""
        return self.manifest.read_part(WeightsPart) if self.manifest else WeightsPart()

    @property
    def class_count(self) -> int:
        """The number of the classifier's outputs, or 0 if the file has no classifier."""
        classifier = networks.classifier_names(self.architecture)[0]
        return len(self.weights.get(f"{classifier}.weight", ()))

    def has_classifier_for(self, classes: list[str]) -> bool:
        """Whether the classifier has that many outputs and, if they are named, those names."""
        if self.manifest and self.manifest.classes and self.manifest.classes != classes:
            return False
        return self.class_count == len(classes)

    @property
    def has_heads(self) -> bool:
        return heads.has_heads(self.weights)

    def build_network(self, size: int | None = None) -> Any:
        """Return the network, which is a `NetworkWithHeads` if the weights have heads."""
        return heads.restore_network(self.architecture, self.class_count, self.weights, size)

    def build_backbone(self, size: int) -> Any:
        """Return the network with a small new classifier, for its features."""
        weights = networks.remove_classifier(self.architecture, self.weights)
        return networks.create(
            self.architecture, networks.ANY_CLASS_COUNT, weights=weights, size=size
        )


def digest(weights: StateDict) -> str:
    """Return the SHA-256 of the floating-point tensors."""
    return weights_sha256(
        {name: tensor.numpy() for name, tensor in weights.items() if tensor.is_floating_point()}
    )


def describe(config: Config, classes: list[str], weights: StateDict) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = start_manifest(APP, config, ["model", "multi_label"], PREPROCESSING)
    manifest |= inference.to_manifest(config.test_transform)
    manifest["has_heads"] = heads.has_heads(weights)
    return manifest | {"weights_sha256": digest(weights), "classes": classes}


def _unpickle(path: Path) -> dict[str, Any]:
    """Load a .pth file without running code. It may hold tensors, plain values and NumPy floats.

    The reference stores its accuracy as such a float.
    """
    # The function that pickle calls to rebuild a NumPy scalar. It has no public name.
    build_scalar: Any = np.float64(0).__reduce__()[0]
    numpy_types = [
        build_scalar,
        (build_scalar, "numpy.core.multiarray.scalar"),  # its name in NumPy 1
        np.dtype,
        np.dtypes.Float32DType,
        np.dtypes.Float64DType,
    ]
    with torch.serialization.safe_globals(numpy_types):
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def _read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the weights of a .pth or safetensors file in float32, and the rest of its content."""
    with path.open("rb") as file:  # the hub's cache does not keep file names
        file.seek(_SAFETENSORS_HEADER_OFFSET)
        is_safetensors = file.read(1) == b"{"
    try:
        content: dict[str, Any] = load_file(path) if is_safetensors else _unpickle(path)
        weights_key = next((key for key in _KEYS_OF_WEIGHTS if content.get(key)), None)
        tensors = content.pop(weights_key) if weights_key else content
        weights = {
            str(name): tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in tensors.items()
        }
    except Exception as error:  # damaged and foreign files raise all kinds
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}). Give a checkpoint or a safetensors file."
        ) from error
    return weights, content


def _read(path: Path, manifest: Manifest | None = None, model_name: str = "") -> Weights:
    """Read a file of weights. Its architecture is the manifest's, or else is recognised.

    `model_name` is what the user, or a file beside this one, calls the model.
    """
    weights, content = _read_tensors(path)
    architecture = manifest.read_part(WeightsPart).network.model if manifest else None
    if not architecture:
        architecture, weights = _recognise(path, weights, model_name)
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    timm_name = model_name if architecture_of(model_name) == architecture else ""
    return Weights(path, architecture, weights, content, manifest, timm_name)


def _recognise(
    path: Path, weights: StateDict, model_name: str
) -> tuple[str, dict[str, torch.Tensor]]:
    """Return the architecture of weights from elsewhere, and the weights under its names.

    Prefixes of wrappers, such as `module.`, are removed. A ResNet is recognised by its tensors. One
    of timm's models must be given as `model_name`, and is then checked.
    """
    # `ARCHITECTURES` are the ResNets, so any other name is one of timm's models.
    named = architecture_of(model_name)
    if named and named not in ARCHITECTURES:
        tensor_names = networks.list_backbone_tensors(named)
        weights = weight_names.unwrap(weights, tensor_names)
        if not networks.has_backbone_tensors(named, tensor_names, weights):
            raise UsageError(f"{path} does not hold every tensor of a {named}. Give other weights.")
        return named, weights
    weights = weight_names.unwrap(weights, weight_names.RESNET_STEM)
    if resnet := networks.recognise(weights):
        return resnet, weights
    raise UsageError(
        f"{path} does not hold every tensor of a ResNet under torchvision's names. If it is one of "
        "timm's models, name that with --model."
    )


def _find_model_name_beside(path: Path) -> str:
    """Return the model that a manifest or timm's config.json beside the file names, or ""."""
    manifest = checkpoints.find_manifest(path)
    if manifest and manifest.app == APP:
        return manifest.read_part(WeightsPart).network.model or ""
    try:
        timm_config = json.loads(path.with_name("config.json").read_bytes())
        name_and_tag = (timm_config["architecture"], timm_config["pretrained_cfg"].get("tag"))
        return ".".join(part for part in name_and_tag if part)
    except (KeyError, OSError, TypeError, ValueError):
        return ""


def _get_given_model(config: Config) -> str:
    """Return --model if the user chose it, and "" if it is the default."""
    return config.model if "model" in settings.get_given_names(config) else ""


def _load_pretrained(config: Config, name: str) -> Weights:
    """Read --pretrained: one of timm's names, another name on the hub, or a file."""
    if name.startswith("timm/") and not Path(name).exists():
        if "." not in name:  # take the model's default weights
            name = f"{name}.{networks.find_timm_config(name).tag}"
        networks.find_timm_config(name)  # a misspelt name gets a hint, and no download is tried
        return _read(fetch_weights(name), model_name=name)
    path = fetch_weights(name)
    given = _get_given_model(config)
    beside = _find_model_name_beside(path)
    # --model wins, but where the two agree, the name beside the file may also have a tag.
    if given and given != architecture_of(beside):
        return _read(path, model_name=given)
    return _read(path, model_name=beside)


def from_stored(stored: Checkpoint) -> Weights:
    """Read the weights of one of this app's checkpoints or exports."""
    file = stored.file(".safetensors" if stored.manifest.is_export else ".pth")
    return replace(_read(file, stored.manifest), confidence=Confidence.load(stored))


def load(config: Config, warn: Callable[[str], None]) -> Weights | None:
    """Read the weights that the config names, or return None if it names none."""
    if config.pretrained:
        return _load_pretrained(config, config.pretrained)
    if not config.checkpoint:
        return None
    # A run's checkpoint.pth is a link into the folder that has the manifest.
    place = config.checkpoint.resolve() if config.checkpoint.is_file() else config.checkpoint
    if stored := checkpoints.find(place, APP, warn):
        return from_stored(stored)
    for path in (place, place / "checkpoint.pth"):  # the reference's have no manifest
        if path.is_file():
            return _read(path, model_name=_get_given_model(config))
    raise UsageError(f"{place} holds no checkpoint. Check the path.")


def require(config: Config, warn: Callable[[str], None]) -> Weights:
    """Read the weights that the config names, and refuse them if they have no classifier."""
    source = load(config, warn)
    assert source, "the arguments name weights for every command that needs them"
    if not source.class_count:
        raise UsageError(f"{source.path} has no classifier, so it can only start a training.")
    return source
