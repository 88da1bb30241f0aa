"""Checkpoints of Golden Stick's SLB and of the reference's float ResNet, under this app's names."""

import re

import numpy as np

from mindspore_slb.modeling.quant_types import Arrays, levels

_BLOCK = re.compile(r"(layer\d+\.\d+|blocks\.\d+)\.")
_RENAMED = {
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
_WITH_LARGER_EPSILON, _EPSILON_SURPLUS = ("bn1d.moving_variance", "bn2d.moving_variance"), 9e-5


def is_foreign(arrays: Arrays) -> bool:
    return any(
        name.startswith("layer1.") or (name.endswith("weight") and values.ndim == 5)
        for name, values in arrays.items()
    )


def _in_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def _convolutions(arrays: Arrays) -> dict[str, str]:
    """Golden Stick numbers the layers that it adds, such as Conv2d_3, in the order of their use."""
    found = {name.removesuffix(".weight") for name, values in arrays.items() if values.ndim == 5}
    names: dict[str, str] = {}
    for layer in _in_order({layer for layer in found if not layer.startswith("moments.")}):
        block, dot, own = layer.rpartition(".")
        number = 1 + sum(other.rpartition(".")[0] == block for other in names)
        names[layer] = layer if own.isdecimal() else f"{block}{dot}conv{number}"
    return names


def translate(arrays: Arrays, optimizer_prefix: str) -> Arrays:
    convolutions = _convolutions(arrays)
    blocks = _in_order({found[1] for name in arrays if (found := _BLOCK.match(name))})
    translated: Arrays = {}
    for key, values in arrays.items():
        name = key.removeprefix("moments.")
        prefix = f"{optimizer_prefix}moments." if name != key else ""
        is_replaced = convolutions and values.ndim == 4  # the float weights stay behind, unused
        if is_replaced or not (name.endswith("_num") or "." in name) or "_changing" in name:
            continue
        if name.endswith("w_list"):
            continue
        if key.endswith(_WITH_LARGER_EPSILON):
            values = values + np.float32(_EPSILON_SURPLUS)
        if layer := next((old for old in convolutions if name.startswith(f"{old}.")), None):
            name = convolutions[layer] + name.removeprefix(layer)
        name = _BLOCK.sub(lambda found: f"blocks.{blocks.index(found[1])}.", name, count=1)
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if values.ndim == 5:
            if not prefix:
                translated[name] = levels(values.shape[-1].bit_length() - 1)[values.argmax(-1)]
            name = name.removesuffix("weight") + "scores"
        if name.endswith("_range.minimum"):
            translated[name.removesuffix("minimum") + "active"] = np.ones(1, np.float32)
        translated[prefix + name] = values
    return translated
