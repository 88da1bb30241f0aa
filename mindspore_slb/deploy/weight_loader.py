"""The weights that --checkpoint, --pre-trained or --pretrained name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from common import checkpoints
from common.checkpoints import Checkpoint
from common.deploy import inference
from common.errors import UsageError, show
from common.images.sources import pick_data_details
from common.images.transform import WHOLE
from common.images.tuning import weight_names
from common.images.tuning.pretrained import fetch_pretrained
from common.logging import silence_output
from common.manifests import Manifest
from common.metrics import weights_sha256
from common.run.weights import start_manifest
from mindspore_slb import APP
from mindspore_slb.config import ARCHITECTURES, FLOAT, NETWORK, PREPROCESSING, Config
from mindspore_slb.deploy import float_weights, golden_stick
from mindspore_slb.modeling import resnet, slb
from mindspore_slb.modeling.quant_types import Arrays, levels
from mindspore_slb.packed import slb_file

OPTIMIZER = "optimizer."  # the start of the names of its state in a checkpoint
COUNTERS = ("epoch_num", "step_num")


@dataclass(frozen=True)
class Weights:
    path: Path
    arrays: Arrays  # all that the file holds
    manifest: Manifest | None = None  # None for a lone .ckpt file

    @property
    def is_packed(self) -> bool:
        return "bits" in self.stored

    @property
    def weights(self) -> Arrays:
        """What inference needs."""
        return {
            name: values
            for name, values in self.arrays.items()
            if not (slb.is_search_state(name) or name.startswith(OPTIMIZER) or name in COUNTERS)
        }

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
        return len(self.arrays["end_point.bias"])

    @property
    def sha256(self) -> str:
        return weights_sha256(self.weights)


def describe(config: Config, classes: list[str], weights: Arrays) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = start_manifest(APP, config, NETWORK, PREPROCESSING)
    manifest |= inference.to_manifest(config.test_transform, file=f"{config.model}.onnx")
    return manifest | {"weights_sha256": weights_sha256(weights), "classes": classes}


def read_ckpt(path: Path) -> Arrays:
    try:
        with silence_output():
            arrays = {name: p.asnumpy() for name, p in ms.load_checkpoint(str(path)).items()}
    except (AttributeError, RuntimeError, ValueError) as error:
        raise UsageError(f"{path} is neither a .ckpt file nor a packed one.") from error
    arrays = weight_names.unwrap(arrays, ["end_point.bias"])
    if golden_stick.is_foreign(arrays):
        arrays = golden_stick.translate(arrays, OPTIMIZER)
    if not {"conv1.weight", "blocks.0.conv1.weight", "end_point.bias"} <= arrays.keys():
        raise UsageError(
            f"{path} is not a ResNet of this app or of Golden Stick. Give one that is."
        )
    return arrays


def read_packed(path: Path) -> Weights:
    arrays, header = slb_file.read(path)
    return Weights(path, arrays, Manifest.read(header, path))


def from_stored(stored: Checkpoint) -> Weights:
    if stored.manifest.is_export:
        path = stored.file(slb_file.SUFFIX)
        return read_packed(path)
    return Weights(stored.file(".ckpt"), read_ckpt(stored.file(".ckpt")), stored.manifest)


def load(config: Config, warn: Callable[[str], None]) -> Weights:
    place = config.checkpoint or config.pre_trained
    return _load_own(place, warn) if place else load_pretrained(config)


def _load_own(place: Path, warn: Callable[[str], None]) -> Weights:
    if stored := checkpoints.find(place.resolve() if place.is_symlink() else place, APP, warn):
        return from_stored(stored)
    if not place.is_file():
        raise UsageError(f"{place} holds no checkpoint. Check the path.")
    if place.suffix.lower() == ".ckpt":
        return Weights(place, read_ckpt(place))
    return read_packed(place)


def load_pretrained(config: Config) -> Weights:
    """Return the float weights of the hub, of this app, or of another app's export."""
    name = config.pretrained
    assert name, "the arguments name weights for every command that needs them"
    place = Path(name)
    manifest = checkpoints.find_manifest(place) if place.exists() else None
    app = manifest.app if manifest else None
    if app == APP or (place.is_file() and place.suffix.lower() in (".ckpt", slb_file.SUFFIX)):
        source = _load_own(place, show)
        if (kind := network_of(source)["quant_type"]) != FLOAT:
            raise UsageError(
                f"{source.path} holds a {kind} network; --pretrained takes float weights."
            )
        return replace(source, arrays=source.weights)
    if app or place.is_dir():
        return _from_other_app(place)
    path = fetch_pretrained(name)
    return _recognised(path, float_weights.from_torchvision(path), {"transforms": "imagenet"})


def _from_other_app(place: Path) -> Weights:
    arrays, export = float_weights.from_export(place)
    size, fraction = export.inference.size, export.inference.size / export.inference.resize_to
    preprocessing = {"transforms": "imagenet", "eval_image_size": size}
    preprocessing["whole_picture"] = export.inference.crop == WHOLE
    source = _recognised(export.file, arrays, preprocessing | {"crop_fraction": min(fraction, 1)})
    float_weights.check_same_outputs(arrays, export)
    is_folded = not arrays["bn1.moving_mean"].any()
    known = pick_data_details(export.manifest) | {"classes": export.classes, "is_folded": is_folded}
    return replace(source, manifest=Manifest.read({**source.stored, **known}, export.file))


def _recognised(path: Path, arrays: Arrays, preprocessing: dict[str, Any]) -> Weights:
    name = resnet.name_of(arrays)
    if not (name and ARCHITECTURES[name].has_large_stem and "end_point.bias" in arrays):
        raise UsageError(
            f"{path} is not a ResNet-18, -34 or -50 with a classifier. Give one that is."
        )
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    network = {"model": name, "quant_type": FLOAT}
    known = {"app": APP, "network": network, "preprocessing": preprocessing}
    return Weights(path, arrays, Manifest.read(known, path))


def network_of(source: Weights) -> dict[str, str]:
    if source.manifest and source.manifest.network:
        return dict(source.manifest.network)
    arrays, quant_type = source.arrays, FLOAT
    if not (name := resnet.name_of(arrays)):
        raise UsageError(
            f"{source.path} is none of {', '.join(ARCHITECTURES)}. Give other weights."
        )
    if "conv1.scores" in arrays:
        quant_type = f"W{arrays['conv1.scores'].shape[-1].bit_length() - 1}"
    elif "conv1.latent" in arrays:
        values = np.unique(arrays["blocks.0.conv1.weight"])
        quant_type = f"W{next(bits for bits in (1, 2, 4) if np.isin(values, levels(bits)).all())}"
    if "conv1.input_range.active" in arrays:
        quant_type += "A8"
    return {"model": name, "quant_type": quant_type}
