"""The packed file."""

import json

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from common.errors import UsageError
from mindspore_slb.config import Config
from mindspore_slb.deploy import packing
from mindspore_slb.deploy.saved_weights import describe_weights
from mindspore_slb.modeling import resnet, slb
from mindspore_slb.packed import slb_file
from mindspore_slb.packed.levels import list_levels, pack_bits, unpack_bits
from mindspore_slb.packed.structure import is_convolution


def write(path, quant_type, model="resnet8"):
    config = Config(model=model, quant_type=quant_type, transforms="cifar10")
    network = slb.create_slb(quant_type).apply_for_inference(resnet.ResNet(model, 10))
    weights = slb.hard_weights(network)
    random = np.random.default_rng(0)
    for name, values in weights.items():
        if is_convolution(name, values):
            weights[name] = random.choice(list_levels(int(quant_type[1])), values.shape)
    packing.write(path, weights, config.bits, describe_weights(config, list("abcdefghij"), weights))
    return weights


def test_the_bit_order_is_the_documented_one():
    assert pack_bits(np.array([1, 0, 0, 0, 0, 0, 1, 1, 1]), 1).tolist() == [0b11000001, 1]
    assert pack_bits(np.array([1, 2, 3, 0, 2]), 2).tolist() == [0b00111001, 2]
    assert pack_bits(np.array([1, 15, 7]), 4).tolist() == [0xF1, 7]


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_any_count_of_indices_comes_back(bits):
    random = np.random.default_rng(bits)
    for count in [*range(18), *random.integers(5000, size=30)]:
        indices = random.integers(2**bits, size=count)
        packed = pack_bits(indices, bits)
        np.testing.assert_array_equal(unpack_bits(packed, bits, count), indices)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_resnet18_takes_its_true_size_and_comes_back_exactly(tmp_path, bits):
    path = tmp_path / "network.slb"
    weights = write(path, f"W{bits}A8", "resnet18")
    back, _ = slb_file.read(path)
    assert back.keys() == weights.keys()
    for name, values in weights.items():
        np.testing.assert_array_equal(back[name], values, strict=True)
    sizes = packing.measure_sizes(path)
    assert sizes.float_convolutions == 4 * 11_166_912  # torchvision's ResNet-18 has as many
    assert sizes.packed_convolutions == sizes.float_convolutions * bits / 32
    rest = sizes.float_network - sizes.float_convolutions
    assert path.stat().st_size - rest < 1.02 * sizes.packed_convolutions


@pytest.mark.parametrize(
    "harm", [lambda raw: raw[:-1], lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), lambda _: b"text"]
)
def test_a_damaged_file_is_named(tmp_path, harm):
    path = tmp_path / "network.slb"
    write(path, "W1")
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(UsageError, match=r"network\.slb is damaged"):
        slb_file.read(path)


def test_a_newer_version_is_refused(tmp_path):
    path = tmp_path / "network.slb"
    write(path, "W2")
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["slb"]) | {"version": 99}
    tensors = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file(tensors, path, {"slb": json.dumps(header)})
    with pytest.raises(UsageError, match="newer release"):
        slb_file.read(path)


def test_weights_off_the_levels_are_not_packed(tmp_path):
    weights = {"conv.weight": np.full((1, 1, 1, 1), 0.5, np.float32)}
    with pytest.raises(UsageError, match="not on the 4 levels"):
        packing.write(tmp_path / "network.slb", weights, 2, {})


@pytest.mark.parametrize("wrong_entry", [{"bits": "two"}, {"shapes": None}, {"classes": 3}])
def test_a_header_with_a_value_of_the_wrong_type_is_named(tmp_path, wrong_entry):
    path = tmp_path / "network.slb"
    write(path, "W2")
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["slb"]) | wrong_entry
    tensors = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file(tensors, path, {"slb": json.dumps(header)})
    with pytest.raises(UsageError, match=r"network\.slb is damaged"):
        slb_file.read(path)
