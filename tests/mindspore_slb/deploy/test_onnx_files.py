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


def logits(model, images, options=None):
    return onnxruntime.InferenceSession(model, options).run(None, {"images": images})[0]


def network_of(quant_type):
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
    weights, images = float_weights("resnet50"), smooth_images(2, 36)
    expected = networks.build_for_inference(Config(model="resnet50", quant_type="float"), weights)(
        Tensor(images)
    )
    found = logits(FloatGraph(weights).build().SerializeToString(), images)
    np.testing.assert_allclose(found, expected.asnumpy(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("quant_type", ["W1", "W4", "W2A8"])
def test_every_convolution_runs_in_an_integer_kernel_on_the_exact_levels(quant_type, tmp_path):
    network, bits = network_of(quant_type), int(quant_type[1])
    weights, expected = slb.hard_weights(network), network(Tensor(IMAGES)).asnumpy()
    spread, has_a8 = expected.std(0).mean(), "A8" in quant_type
    exact = logits(FloatGraph(weights).build().SerializeToString(), IMAGES)
    assert np.abs(exact - expected).mean() < (0.01 if has_a8 else 1e-4) * spread

    ranges = (
        integer_file.read_trained_ranges(weights)
        if has_a8
        else integer_file.calibrate(weights, IMAGES)
    )
    model, options = integer_file.build(weights, bits, ranges), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    assert np.abs(logits(model, IMAGES, options) - expected).mean() < 0.1 * spread
    kinds = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert kinds.count("QLinearConv") == 9 and not {"Conv", "FusedConv"} & set(kinds)
    stem = next(t for t in onnx.load_from_string(model).graph.initializer if len(t.dims) == 4)
    odd = np.rint(weights["conv1.weight"] * (2**bits - 1))
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stem), odd)
