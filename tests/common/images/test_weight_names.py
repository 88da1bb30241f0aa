"""Weights that were saved from a wrapped network."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from common.images.tuning import pretrained, weight_names

RESNET = ["conv1.weight", "layer1.0.conv1.weight", "layer1.0.bn1.bias", "fc.weight"]


def numbered(names):
    return {name: number for number, name in enumerate(names)}


@pytest.mark.parametrize(
    "prefix",
    ["", "_orig_mod.", "module.", "model.", "backbone.", "module._orig_mod.", "model.net.module."],
)
def test_a_shared_prefix_is_removed(tmp_path, prefix):
    tensors = {prefix + name: np.float32([number]) for name, number in numbered(RESNET).items()}
    save_file(tensors, tmp_path / "weights.safetensors")
    loaded = pretrained.read_safetensors(tmp_path / "weights.safetensors")
    assert {name: values[0] for name, values in loaded.items()} == numbered(RESNET)


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module", "_checkpoint_wrapped_module"])
def test_a_wrapper_around_a_layer_is_removed(wrapper):
    wrapped = ["model." + name.replace("layer1.0.", f"layer1.0.{wrapper}.") for name in RESNET]
    assert weight_names.unwrap(numbered(wrapped), weight_names.RESNET_STEM) == numbered(RESNET)


@pytest.mark.parametrize("prefix", ["", "model.", "module.", "_orig_mod.backbone."])
@pytest.mark.parametrize(
    "names",
    [
        ["model.stem.weight", "model.head.weight"],
        ["backbone.conv1.weight", "head.weight"],
        ["blocks.0.module.weight", "stem.weight"],
        ["module.weight", "weight"],
    ],
)
def test_the_networks_own_names_stay_whole(names, prefix):
    wrapped = numbered(prefix + name for name in names)
    assert weight_names.unwrap(wrapped, names) == numbered(names)


def test_two_networks_in_one_file_are_not_merged():
    both = numbered(prefix + name for prefix in ("student.", "teacher.") for name in RESNET)
    assert weight_names.unwrap(both, weight_names.RESNET_STEM) == both
