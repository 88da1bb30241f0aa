"""Loading pretrained weights, which have torchvision's names and layout, into the backbone."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.images.tuning.pretrained import read_safetensors
from tensorflow_epl_resnet.config import ARCHITECTURES

if TYPE_CHECKING:  # this module is imported before TensorFlow
    from tensorflow_epl_resnet.modeling.resnet import Backbone, ConvBn

StateDict = dict[str, NDArray[Any]]


def read(path: Path) -> tuple[str, StateDict]:
    """Return the name of the ResNet in a safetensors file, and its tensors."""
    state_dict = read_safetensors(path)
    if not all(np.isfinite(values).all() for values in state_dict.values()):
        raise UsageError(f"{path} holds values that are not finite. Give other weights.")
    unit_counts = _count_units(state_dict)
    # Only a bottleneck block has a third convolution.
    is_bottleneck = "layer1.0.conv3.weight" in state_dict
    for model, architecture in ARCHITECTURES.items():
        if architecture.units == unit_counts and architecture.is_bottleneck == is_bottleneck:
            return model, state_dict
    raise UsageError(
        f"{path} does not hold one of {', '.join(ARCHITECTURES)} under torchvision's "
        "names. Give other weights."
    )


def load(backbone: "Backbone", state_dict: StateDict) -> None:
    """Assign the tensors to the backbone's variables. The file's classifier is not used."""
    for name, variable in name_variables(backbone).items():
        values = state_dict.get(name)
        if values is not None and values.ndim == 4:
            values = values.transpose(2, 3, 1, 0)  # a kernel, from OIHW to HWIO
        if values is None or values.shape != tuple(variable.shape):
            raise UsageError(f"the weights' {name} is absent or of another shape. Give others.")
        variable.assign(values.astype(np.float32))


def name_variables(backbone: "Backbone") -> dict[str, Any]:
    """Return the backbone's variables by their names in torchvision."""
    variables = _name_layer_variables(backbone.stem.conv, "conv1", "bn1")
    for unit in backbone.units:
        stage, number = unit.name.removeprefix("block").split("_unit")  # as in block2_unit1
        # Our residual blocks, the units, count from 1, and torchvision's from 0.
        prefix = f"layer{stage}.{int(number) - 1}"
        for index, conv in enumerate(unit.convs, start=1):
            variables |= _name_layer_variables(conv, f"{prefix}.conv{index}", f"{prefix}.bn{index}")
        if unit.shortcut is not None:
            variables |= _name_layer_variables(
                unit.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1"
            )
    return variables


def _name_layer_variables(layer: "ConvBn", conv_name: str, bn_name: str) -> dict[str, Any]:
    """Return the variables of a convolution and its normalisation, by torchvision's names."""
    return {
        f"{conv_name}.weight": layer.kernel,
        f"{bn_name}.weight": layer.gamma,
        f"{bn_name}.bias": layer.beta,
        f"{bn_name}.running_mean": layer.mean,
        f"{bn_name}.running_var": layer.variance,
    }


def _count_units(state_dict: StateDict) -> tuple[int, ...]:
    """Return the number of residual units in each stage, from names like layer2.3.conv1.weight."""
    units_by_stage = defaultdict(set)
    for name in state_dict:
        if name.startswith("layer"):
            stage, _, rest = name.partition(".")
            units_by_stage[stage].add(rest.partition(".")[0])
    return tuple(len(units_by_stage[stage]) for stage in sorted(units_by_stage))
