"""What reaches an inference engine: the graph as it is written, and the batch without a copy."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest

from common.errors import UsageError
from paddle_resnet.commands import inference, inference_config
from paddle_resnet.config import Config
from paddle_resnet.deploy import engines, exporting, int8
from paddle_resnet.modeling import resnet

CONFIG = Config(model="ResNet8", image_shape=(3, 16, 16), image_size=16)
CLASSES = 3
CPU = ["CPUExecutionProvider"]


@pytest.fixture(scope="module")
def weights():
    weights = resnet.create(replace(CONFIG, qat=True), CLASSES).copy_weights()
    ranges = {name: np.float32([4]) for name in weights if name.endswith(".range")}
    return weights | ranges


@pytest.fixture(scope="module")
def signed_model(weights):
    return int8.convert_for_tensorrt(int8.build(CONFIG, weights))


def load_as_a_provider_gets_it(model, options, folder):
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, CPU)
    return onnx.load(folder / "optimised.onnx").graph


def list_constant_types(graph):
    return {tensor.data_type for tensor in graph.initializer}


def test_tensorrt_gets_the_int8_graph_with_float_biases(signed_model, tmp_path):
    # The basic level is the part of onnxruntime's default that comes before any provider.
    basic = onnxruntime.SessionOptions()
    basic.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    optimised = load_as_a_provider_gets_it(signed_model, basic, tmp_path)
    assert onnx.TensorProto.INT32 in list_constant_types(optimised)

    options = engines.create_tensorrt_session_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
    graph = load_as_a_provider_gets_it(signed_model, options, tmp_path)
    assert list_constant_types(graph) == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT8}
    given = Counter(node.op_type for node in graph.node)
    written = Counter(node.op_type for node in signed_model.graph.node)
    # onnxruntime always repeats a DequantizeLinear node for each of its readers.
    assert given.pop("DequantizeLinear") >= written.pop("DequantizeLinear")
    assert given == written


@pytest.mark.skipif(
    "TensorrtExecutionProvider" in onnxruntime.get_available_providers(), reason="it has TensorRT"
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_cpu_never_stands_in_for_tensorrt(signed_model):
    with pytest.raises(UsageError, match=r"(?s)TensorRT did not start.*--engine paddle"):
        engines.start_tensorrt_session(signed_model.SerializeToString(), {})


def test_onnxruntime_reads_a_batch_in_paddles_memory(signed_model, tmp_path, monkeypatch):
    addresses = []
    bind_input = onnxruntime.IOBinding.bind_input

    def note_address(*arguments):
        addresses.append(arguments[-1])
        bind_input(*arguments)

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", note_address)
    onnx.save(signed_model, tmp_path / "n.onnx")
    predict = engines.open_in_onnxruntime(tmp_path / "n")
    session = onnxruntime.InferenceSession(tmp_path / "n.onnx", providers=CPU)
    images = paddle.randn(CONFIG.batch_shape(3)).cpu()
    # The second batch is shorter, and the third is a view with other strides.
    for batch in (images, images[:2], images.transpose([0, 1, 3, 2])):
        (expected,) = session.run(None, {"data": np.ascontiguousarray(batch.numpy())})
        np.testing.assert_array_equal(predict(batch), expected)
    assert addresses[0] == images.data_ptr()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_paddle_inference_leaves_a_shared_batch_as_it_is(layout):
    config = replace(CONFIG, data_layout=layout)
    network = resnet.create(config, CLASSES)
    network.eval()
    predict = exporting.create_cpu_predictor(config, network.copy_weights(), features=False)
    for batch_size in (3, 2):
        images = paddle.randn(config.batch_shape(batch_size))
        before = images.numpy().copy()
        for _ in range(2):
            np.testing.assert_allclose(predict(images.cpu()), network(images).numpy(), atol=1e-3)
        np.testing.assert_array_equal(images.numpy(), before)


def test_a_timing_moves_its_random_batch_to_the_device_once():
    config = inference_config.read(["--use-synthetic", "true", "--image-shape", "3,16,16"])
    batches = inference._predict_forever(config, 2, predict=lambda images: images)
    first = next(batches)
    assert isinstance(first, paddle.Tensor)
    assert next(batches) is first
