"""The ONNX graphs that are built from a packed file's weights, against the MindSpore network."""

import numpy as np
import onnx
import onnxruntime
import pytest
from mindspore import Tensor

from mindspore_slb.config import Config
from mindspore_slb.deploy import integer_file
from mindspore_slb.modeling import layerwise, networks, resnet, slb
from mindspore_slb.modeling.layers import ActivationQuantiser
from mindspore_slb.modeling.parameters import find_cells, load_parameters
from mindspore_slb.packed.slb_graph import FloatGraph
from tests.mindspore_slb.files import float_weights, smooth_images

IMAGES = smooth_images(64, 16)


def compute_logits(model, images, options=None):
    return onnxruntime.InferenceSession(model, options).run(None, {"images": images})[0]


def build_network(quant_type):
    """With A8, its ranges are those of IMAGES."""
    network = slb.create_slb(quant_type).apply_for_inference(resnet.ResNet("resnet8", 4))
    weights = layerwise.round_plainly(float_weights(), IMAGES, int(quant_type[1]))
    weights["blocks.1.bn1.gamma"][:2] = 0, -1
    load_parameters(network, weights, strict=False)
    slb.quantise_activations(network)
    for quantiser in find_cells(network.set_train(False), ActivationQuantiser):
        quantiser.set_train()
    network(Tensor(IMAGES))
    return networks.build_for_inference(
        Config(model="resnet8", quant_type=quant_type), slb.hard_weights(network)
    )


def test_the_float_graph_has_resnet50s_strides_and_pooling():
    weights = float_weights("resnet50")
    images = smooth_images(2, 36)
    expected = networks.build_for_inference(Config(model="resnet50", quant_type="float"), weights)(
        Tensor(images)
    )
    actual = compute_logits(FloatGraph(weights).build().SerializeToString(), images)
    np.testing.assert_allclose(actual, expected.asnumpy(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("quant_type", ["W1", "W4", "W2A8"])
def test_every_convolution_runs_in_an_integer_kernel_on_the_exact_levels(quant_type, tmp_path):
    network = build_network(quant_type)
    bits = int(quant_type[1])
    weights = slb.hard_weights(network)
    expected = network(Tensor(IMAGES)).asnumpy()
    spread = expected.std(0).mean()
    has_a8 = "A8" in quant_type
    exact = compute_logits(FloatGraph(weights).build().SerializeToString(), IMAGES)
    assert np.abs(exact - expected).mean() < (0.01 if has_a8 else 1e-4) * spread

    ranges = (
        integer_file.read_trained_ranges(weights)
        if has_a8
        else integer_file.calibrate(weights, IMAGES)
    )
    model = integer_file.build(weights, bits, ranges)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    assert np.abs(compute_logits(model, IMAGES, options) - expected).mean() < 0.1 * spread
    kinds = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert kinds.count("QLinearConv") == 9 and not {"Conv", "FusedConv"} & set(kinds)
    stem = next(t for t in onnx.load_from_string(model).graph.initializer if len(t.dims) == 4)
    odd = np.rint(weights["conv1.weight"] * (2**bits - 1))
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stem), odd)
