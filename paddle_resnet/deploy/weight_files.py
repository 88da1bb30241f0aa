"""Reading weights from Paddle's pickles and from safetensors, under the network's own names."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.images.tuning import pretrained, weight_names
from paddle_resnet.modeling.architectures import ARCHITECTURES

Arrays = dict[str, NDArray[Any]]

_BN_PARTS = {"w_0": "weight", "b_0": "bias", "w_1": "_mean", "w_2": "_variance"}
_GENERATED = re.compile(r"(conv2d|batch_norm|batch_norm2d|linear)_(\d+)\.([wb]_\d)(.*)")
_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),  # how protocol 2 stores bytes
}


class _ArraysOnly(pickle.Unpickler):
    """Unpickles arrays and nothing else; `paddle.load` would run any code that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_pickle(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file, encoding="latin1").load()
        return {name: value for name, value in content.items() if isinstance(value, np.ndarray)}
    except Exception as error:  # a damaged pickle raises all kinds
        raise UsageError(f"{path} is not a file of arrays ({error}). Give another.") from error


def _from_generated(arrays: Arrays, architecture: str, suffix: str) -> Arrays:
    """Paddle numbers layers as they are created, and the reference creates them in our order."""
    units, named = ARCHITECTURES[architecture].units(), {}
    for key, values in arrays.items():
        parts = _GENERATED.fullmatch(key)
        if parts and re.fullmatch(suffix, parts[4]) and int(parts[2]) < len(units):
            conv, bn = units[int(parts[2])]
            layer = {"conv2d": conv, "linear": "fc"}.get(parts[1], bn)
            named[f"{layer}.{_BN_PARTS.get(parts[3])}"] = values
    return named


def _names(architecture: str) -> set[str]:
    units = ARCHITECTURES[architecture].units()
    bns = {f"{bn}.{part}" for _, bn in units for part in _BN_PARTS.values()}
    return {f"{conv}.weight" for conv, _ in units} | bns


def _recognise(arrays: Arrays, path: Path) -> tuple[str, Arrays]:
    for architecture in ARCHITECTURES:
        named = arrays
        convolutions = sum(bool(re.fullmatch(r"conv2d_\d+\.w_0", name)) for name in arrays)
        if convolutions == len(ARCHITECTURES[architecture].units()):
            named = _from_generated(arrays, architecture, "")
        optional = {"fc.weight", "fc.bias", *(name for name in named if name.endswith(".range"))}
        if named.keys() - optional == _names(architecture):
            if not all(np.isfinite(values).all() for values in named.values()):
                raise UsageError(f"{path} holds values that are not finite. Give other weights.")
            return architecture, {k: np.ascontiguousarray(v, np.float32) for k, v in named.items()}
    raise UsageError(
        f"{path} does not hold the layers of {', '.join(ARCHITECTURES)} under torchvision's or "
        "the reference's names. Give other weights."
    )


def read_params(path: Path) -> tuple[str, Arrays]:
    """The architecture and the weights in a .pdparams file, ours or the reference's."""
    return _recognise(weight_names.unwrap(read_pickle(path), weight_names.RESNET_STEM), path)


def read_optimizer(path: Path, architecture: str) -> tuple[Arrays, Arrays]:
    """The velocities and the master weights in a .pdopt file."""
    arrays = read_pickle(path)
    velocities = _from_generated(arrays, architecture, r"(_fp32_master_\d+)?_velocity_\d+")
    return velocities, _from_generated(arrays, architecture, r"_fp32_master_\d+")


def read_safetensors(path: Path) -> tuple[str, Arrays]:
    """The architecture and the weights in a file with torchvision's names."""
    arrays = {
        name.replace("running_mean", "_mean").replace("running_var", "_variance"): values
        for name, values in pretrained.read_safetensors(path).items()
    }
    if "fc.weight" in arrays:
        arrays["fc.weight"] = arrays["fc.weight"].T  # Paddle stores inputs by outputs
    return _recognise(arrays, path)
