"""Weights under torchvision's names, as the hub has them, and their names here."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.images.tuning.pretrained import read_safetensors
from tensorflow_epl_resnet.config import ARCHITECTURES

if TYPE_CHECKING:  # doctor imports this module, and must not wait for TensorFlow
    from tensorflow_epl_resnet.modeling.resnet import Backbone, ConvBn

Arrays = dict[str, NDArray[Any]]
_BN = {"gamma": "weight", "beta": "bias", "mean": "running_mean", "variance": "running_var"}


def read(path: Path) -> tuple[str, Arrays]:
    """Return the name of the ResNet in a safetensors file, and its tensors."""
    arrays = read_safetensors(path)
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    blocks = {tuple(name.split(".")[:2]) for name in arrays if name.startswith("layer")}
    stages = sorted(stage for stage, _ in blocks)
    units = tuple(stages.count(stage) for stage in dict.fromkeys(stages))
    for model, own in ARCHITECTURES.items():
        if own.units == units and own.is_bottleneck == ("layer1.0.conv3.weight" in arrays):
            return model, arrays
    raise UsageError(
        f"{path} does not hold one of {', '.join(ARCHITECTURES)} under torchvision's "
        "names. Give other weights."
    )


def _named(backbone: "Backbone") -> list[tuple[str, str, "ConvBn"]]:
    """Return each layer with torchvision's names of its convolution and its BN."""
    layers = [("conv1", "bn1", backbone.stem.conv)]
    for unit in backbone.units:
        stage, number = unit.name.removeprefix("block").split("_unit")
        at = f"layer{stage}.{int(number) - 1}"
        layers += [(f"{at}.conv{n}", f"{at}.bn{n}", conv) for n, conv in enumerate(unit.convs, 1)]
        if unit.shortcut is not None:
            layers.append((f"{at}.downsample.0", f"{at}.downsample.1", unit.shortcut))
    return layers


def load(backbone: "Backbone", arrays: Arrays) -> None:
    for conv, bn, layer in _named(backbone):
        names = {"kernel": f"{conv}.weight"} | {own: f"{bn}.{part}" for own, part in _BN.items()}
        for own, name in names.items():
            variable, values = getattr(layer, own), arrays.get(name, np.zeros(0))
            values = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values
            if values.shape != tuple(variable.shape):
                raise UsageError(f"the weights' {name} is absent or of another shape. Give others.")
            variable.assign(values.astype(np.float32))
