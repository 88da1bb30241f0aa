"""Reading weights from Paddle's pickles and from safetensors, under the network's names.

The network has torchvision's names, such as `layer1.0.conv1.weight`. NVIDIA's reference, and any
Paddle optimiser, store *generated* names instead, such as `conv2d_1.w_0`: the kind of layer, its
number in the order of creation, and the parameter.
"""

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

_PARAMETER_NAMES = {"w_0": "weight", "b_0": "bias", "w_1": "_mean", "w_2": "_variance"}
_GENERATED_NAME = re.compile(
    r"(?P<kind>conv2d|batch_norm|batch_norm2d|linear)_(?P<number>\d+)"
    r"\.(?P<parameter>[wb]_\d)(?P<suffix>.*)"
)
_GENERATED_CONV_WEIGHT = re.compile(r"conv2d_\d+\.w_0")
_MASTER_SUFFIX = r"_fp32_master_\d+"
_VELOCITY_SUFFIX = rf"({_MASTER_SUFFIX})?_velocity_\d+"
_ALLOWED_IN_PICKLES = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),  # how protocol 2 stores bytes
}


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles arrays and nothing else; `paddle.load` would run any code that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_IN_PICKLES:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        numpy2_module = module.replace("numpy.core", "numpy._core")
        return super().find_class(numpy2_module, name)


def read_pickle(path: Path) -> Arrays:
    """Return the arrays of a pickled dict, without running any code from the file."""
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        return {name: value for name, value in content.items() if isinstance(value, np.ndarray)}
    except Exception as error:  # a damaged pickle raises all kinds
        raise UsageError(f"{path} is not a file of arrays ({error}). Give another.") from error


def _rename_generated(arrays: Arrays, architecture: str, suffix_pattern: str = "") -> Arrays:
    """Return the arrays that have generated names, under the network's names.

    Only names whose ending matches `suffix_pattern` count, such as that of a velocity; by default,
    those with no ending. A layer's number says which layer it is, since the reference creates its
    layers in the same order as the architecture lists them.
    """
    conv_bn_names = ARCHITECTURES[architecture].list_conv_bn_names()
    renamed = {}
    for generated_name, values in arrays.items():
        match = _GENERATED_NAME.fullmatch(generated_name)
        if not match or not re.fullmatch(suffix_pattern, match["suffix"]):
            continue
        number = int(match["number"])
        if number >= len(conv_bn_names):
            continue
        conv, bn = conv_bn_names[number]
        layers = {"conv2d": conv, "batch_norm": bn, "batch_norm2d": bn, "linear": "fc"}
        parameter = _PARAMETER_NAMES.get(match["parameter"])
        renamed[f"{layers[match['kind']]}.{parameter}"] = values
    return renamed


def _has_backbone_of(architecture: str, arrays: Arrays) -> bool:
    """Return whether these are the architecture's arrays, classifier and INT8 ranges aside."""
    expected = set()
    for conv, bn in ARCHITECTURES[architecture].list_conv_bn_names():
        expected.add(f"{conv}.weight")
        # A BN layer has all four: weight, bias, _mean and _variance.
        expected.update(f"{bn}.{parameter}" for parameter in _PARAMETER_NAMES.values())
    names = {name for name in arrays if not name.endswith(".range")}
    return names - {"fc.weight", "fc.bias"} == expected


def _recognise_architecture(arrays: Arrays, path: Path) -> tuple[str, Arrays]:
    """Return the architecture that fits, and the arrays in float32 under the network's names."""
    generated_convs = [name for name in arrays if _GENERATED_CONV_WEIGHT.fullmatch(name)]
    for architecture in ARCHITECTURES:
        weights = arrays
        # A file with generated names can be renamed only if it has as many convolutions.
        if len(generated_convs) == len(ARCHITECTURES[architecture].list_conv_bn_names()):
            weights = _rename_generated(arrays, architecture)
        if not _has_backbone_of(architecture, weights):
            continue
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise UsageError(f"{path} holds values that are not finite. Give other weights.")
        return architecture, {
            name: np.ascontiguousarray(values, np.float32) for name, values in weights.items()
        }
    raise UsageError(
        f"{path} does not hold the layers of {', '.join(ARCHITECTURES)} under torchvision's or "
        "the reference's names. Give other weights."
    )


def read_params(path: Path) -> tuple[str, Arrays]:
    """Return the architecture and the weights in a .pdparams file, ours or the reference's."""
    # Drops a prefix that a wrapper has put before all names, such as "module.".
    arrays = weight_names.unwrap(read_pickle(path), weight_names.RESNET_STEM)
    return _recognise_architecture(arrays, path)


def read_optimizer(path: Path, architecture: str) -> tuple[Arrays, Arrays]:
    """Return the velocities and the float32 master weights in a .pdopt file."""
    arrays = read_pickle(path)
    velocities = _rename_generated(arrays, architecture, _VELOCITY_SUFFIX)
    masters = _rename_generated(arrays, architecture, _MASTER_SUFFIX)
    return velocities, masters


def read_safetensors(path: Path) -> tuple[str, Arrays]:
    """Return the architecture and the weights in a file with torchvision's names."""
    arrays = {
        name.replace("running_mean", "_mean").replace("running_var", "_variance"): values
        for name, values in pretrained.read_safetensors(path).items()
    }
    if "fc.weight" in arrays:
        arrays["fc.weight"] = arrays["fc.weight"].T  # Paddle stores inputs by outputs
    return _recognise_architecture(arrays, path)
