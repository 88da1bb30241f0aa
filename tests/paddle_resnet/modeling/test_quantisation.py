"""The rounding layers against formulas, and the INT8 graph against the layers."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest

from paddle_resnet.deploy import engines, int8
from paddle_resnet.modeling import architectures, quantisation, resnet
from paddle_resnet.modeling.architectures import Architecture
from tests.paddle_resnet.engine.test_program import IMAGES, TINY, batches, build


@pytest.mark.parametrize(("signed", "low", "high"), [(False, 0, 255), (True, -128, 127)])
def test_an_activation_is_rounded_and_passes_the_gradient_inside_its_range(signed, low, high):
    layer, values = (
        quantisation.Activation(signed=signed),
        np.linspace(-3, 3.1, 50, dtype=np.float32),
    )
    layer.range.set_value(np.float32([2]))
    x = paddle.to_tensor(values, stop_gradient=False)
    y = layer(x)
    y.sum().backward()
    steps = values * high / 2
    np.testing.assert_allclose(y.numpy(), steps.round().clip(low, high) * 2 / high, atol=1e-6)
    np.testing.assert_allclose(x.grad.numpy(), (steps > low) & (steps < high), atol=1e-6)


def test_a_range_is_the_moving_maximum_of_the_replicas_mean():
    trainer = build(qat=True, replicas=2)
    peak = np.abs(IMAGES).max()
    trainer.step(iter([next(batches()), next(batches(3 * IMAGES))]))
    assert trainer.network.round_data.range.item() == pytest.approx(2 * peak)
    trainer.step(batches())
    assert trainer.network.round_data.range.item() == pytest.approx((0.9 * 2 + 0.1) * peak)
    assert all(v > 0 for n, v in trainer.network.copy_weights().items() if n.endswith(".range"))


def served(graph, folder, bits=8):
    onnx.checker.check_model(graph, full_check=True)
    onnx.save(graph, folder / "n.onnx")
    return engines.open_in_onnxruntime(folder / "n", weight_bits=bits)


@pytest.mark.parametrize(("bits", "layout"), [(8, "NCHW"), (7, "NHWC")])
def test_the_int8_graph_computes_the_network_in_integers(bits, layout, tmp_path, monkeypatch):
    bottlenecks = Architecture((2, 1), bottleneck=True, width=8)
    monkeypatch.setitem(architectures.ARCHITECTURES, "ResNet8", bottlenecks)
    images = IMAGES if layout == "NCHW" else IMAGES.transpose(0, 2, 3, 1).copy()
    trainer = build(qat=True, weight_bits=bits, data_layout=layout, eager=True)
    for _ in range(3):
        trainer.step(batches(images))
    weights = trainer.network.copy_weights()
    weights["bn1.weight"][:3] = [-0.5, 0, 1e-12]  # as pretrained networks have them
    network = resnet.create(trainer.config, 7, weights)
    network.eval()
    images = paddle.to_tensor(images)
    expected = network(images).numpy()
    graph, largest = int8.build(trainer.config, weights), np.abs(expected).max()
    assert np.abs(served(graph, tmp_path, bits)(images) - expected).max() < 0.02 * largest
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in graph.graph.initializer}
    integers = stored["layer1.0.conv2.weight"]
    assert integers.dtype == np.int8
    assert (np.abs(integers).max(axis=(1, 2, 3)) == 2 ** (bits - 1) - 1).all()

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "kernels.onnx")
    onnxruntime.InferenceSession(tmp_path / "n.onnx", options, ["CPUExecutionProvider"])
    kernels = Counter(node.op_type for node in onnx.load(tmp_path / "kernels.onnx").graph.node)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (12, 3, 1)
    assert kernels["QuantizeLinear"] == 1 and not kernels["DequantizeLinear"]

    signed = int8.convert_for_tensorrt(graph)
    kinds = {t.data_type for t in signed.graph.initializer}
    assert kinds == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT8}
    assert np.abs(served(signed, tmp_path)(images) - expected).max() < 0.1 * largest


def test_rounding_changes_neither_the_initial_weights_nor_the_optimisers_names():
    plain, rounding = resnet.create(TINY, 7), resnet.create(replace(TINY, qat=True), 7)
    for one, other in zip(plain.parameters(), rounding.parameters(), strict=True):
        assert one.name == other.name and (one == other).all()
