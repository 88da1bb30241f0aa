"""Checkpoints of Golden Stick's SLB and of the reference's float ResNet, under this app's names.

Golden Stick is Huawei's compression library, and the reference is their example that uses it. There
a convolution's `weight` has a fifth axis, with a score for each level. Here those are its `scores`,
and its `weight` holds the best levels.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspore_slb.packed.levels import count_bits, list_levels
from mindspore_slb.packed.structure import Arrays

_KERNEL_AXES = 4
_SCORE_AXES = 5
_MOMENTUM_PREFIX = "moments."
_BLOCK_PREFIX = re.compile(r"(layer\d+\.\d+|blocks\.\d+)\.")  # such as "layer2.0."
_RENAMED = {  # parts of names, which are replaced in this order
    "down_sample_layer": "shortcut",
    "bn1d": "bn1",
    "bn2d": "bn2",
    "_weight_quantizer.temperature": "temperature",
    "_input_quantizer._float_": "input_range.",
    "_output_quantizer._float_": "output_range.",
    "_range.min": "_range.minimum",
    "_range.max": "_range.maximum",
}
# The reference's blocks give their two main normalisations an epsilon of 1e-4, not 1e-5.
_VARIANCES_WITH_LARGER_EPSILON = ("bn1d.moving_variance", "bn2d.moving_variance")
_EPSILON_SURPLUS = 9e-5


def needs_translation(arrays: Arrays) -> bool:
    """Return whether the arrays have the reference's names or Golden Stick's scores."""
    for name, values in arrays.items():
        if name.startswith("layer1."):
            return True
        if name.endswith("weight") and values.ndim == _SCORE_AXES:
            return True
    return False


def translate(arrays: Arrays, optimizer_prefix: str) -> Arrays:
    """Return a Golden Stick or reference checkpoint's arrays under this app's names.

    Arrays that this app has no use for are dropped. Each array of scores also gives a `weight` with
    its best levels. The names of the optimiser's momentum get `optimizer_prefix` in front.
    """
    convolution_names = _name_convolutions(arrays)
    blocks = _list_blocks(arrays)
    translated: Arrays = {}
    for old_name, values in arrays.items():
        is_momentum = old_name.startswith(_MOMENTUM_PREFIX)
        parameter = old_name.removeprefix(_MOMENTUM_PREFIX)
        # Beside the scores, Golden Stick leaves the float weights behind, unused.
        # `convolution_names` is empty for a float network, whose kernels are kept.
        is_replaced_kernel = bool(convolution_names) and values.ndim == _KERNEL_AXES
        if is_replaced_kernel or _is_internal_state(parameter):
            continue
        # Our epsilon is smaller, so the difference goes into the variance that it is added to.
        if old_name.endswith(_VARIANCES_WITH_LARGER_EPSILON):
            values = values + np.float32(_EPSILON_SURPLUS)

        name = _rename(parameter, convolution_names, blocks)
        if values.ndim == _SCORE_AXES:
            if not is_momentum:
                translated[name] = _pick_best_levels(values)
            name = name.removesuffix("weight") + "scores"
        if name.endswith("_range.minimum"):  # our activation quantisers also have a switch
            translated[name.removesuffix("minimum") + "active"] = np.ones(1, np.float32)
        if is_momentum:
            name = optimizer_prefix + _MOMENTUM_PREFIX + name
        translated[name] = values
    return translated


def _is_internal_state(name: str) -> bool:
    """Return whether an array is of no use here, such as a learning rate or the list of levels."""
    is_of_a_layer = "." in name
    is_counter = name.endswith("_num")  # epoch_num and step_num
    if not is_of_a_layer and not is_counter:
        return True
    return "_changing" in name or name.endswith("w_list")  # the end flag, and the levels


def _rename(name: str, convolution_names: dict[str, str], blocks: list[str]) -> str:
    """Return this app's name for a parameter of Golden Stick or of the reference.

    `convolution_names` maps old names of layers to new ones. `blocks` has the old names of all
    residual blocks in order, since this app numbers them through all stages.
    """
    for old_layer, new_layer in convolution_names.items():
        if name.startswith(f"{old_layer}."):
            name = new_layer + name.removeprefix(old_layer)
            break
    name = _BLOCK_PREFIX.sub(lambda match: f"blocks.{blocks.index(match[1])}.", name, count=1)
    for old_part, new_part in _RENAMED.items():
        name = name.replace(old_part, new_part)
    return name


def _name_convolutions(arrays: Arrays) -> dict[str, str]:
    """Map each layer that has scores to a name that ends in conv1, conv2 and so on.

    Golden Stick numbers the layers that it adds, such as Conv2d_3, in the order of their use. One
    in a sequence, such as a shortcut's, has kept its index as its name.
    """
    layers = {
        name.removesuffix(".weight")
        for name, values in arrays.items()
        if values.ndim == _SCORE_AXES and not name.startswith(_MOMENTUM_PREFIX)
    }
    new_names = {}
    counts_by_parent: Counter[str] = Counter()
    for layer in _sort_by_numbers(layers):
        parent, dot, last_part = layer.rpartition(".")
        counts_by_parent[parent] += 1
        if last_part.isdecimal():
            new_names[layer] = layer
        else:
            new_names[layer] = f"{parent}{dot}conv{counts_by_parent[parent]}"
    return new_names


def _list_blocks(arrays: Arrays) -> list[str]:
    """Return the names of the residual blocks, such as layer2.0, from the first to the last."""
    matches = [_BLOCK_PREFIX.match(name) for name in arrays]
    return _sort_by_numbers({match[1] for match in matches if match})


def _sort_by_numbers(names: Iterable[str]) -> list[str]:
    """Sort names by the numbers in them, so that Conv2d_2 comes before Conv2d_10."""
    return sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def _pick_best_levels(scores: NDArray[Any]) -> NDArray[np.float32]:
    """Return for each weight the level with the highest score. The last axis is the levels'."""
    levels = list_levels(count_bits(scores.shape[-1]))
    return np.asarray(levels[scores.argmax(-1)])
