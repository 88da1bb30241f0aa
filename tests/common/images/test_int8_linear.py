"""INT8 in linear layers, and the rules by which a calibrated INT8 file is kept."""

import numpy as np
import onnxruntime
import pytest

from common.deploy import int8_loss
from common.images.results.scoring import ClassificationMetrics

onnx = pytest.importorskip("onnx")
from common.deploy import int8_linear  # noqa: E402

RANDOM = np.random.default_rng(0)


def build(first, second, bias):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        network (float[N, 6, 64] images) => (float[N, 6, 16] logits) {
            product = MatMul(images, first)
            hidden = Add(bias, product)
            active = Relu(hidden)
            logits = MatMul(active, second)
        }""")
    for name, values in {"first": first, "second": second, "bias": bias}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    return model


def run(model, images):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"images": np.float32(images)})[0]


def test_an_outlying_channel_costs_little_and_the_batch_nothing():
    sizes = np.r_[300, np.ones(63)]
    first = RANDOM.normal(size=(64, 32)) / sizes[:, None]
    second, bias = RANDOM.normal(size=(32, 16)), RANDOM.normal(size=32)
    images = np.float32(RANDOM.normal(size=(20, 6, 64)) * sizes)
    integers = int8_linear.quantise(build(first, second, bias), images[:16], ())
    assert b"MatMulInteger" in integers.SerializeToString()
    expected = np.maximum(images[16:] @ first + bias, 0) @ second
    alone = np.concatenate([run(integers, image[None]) for image in images[16:]])
    assert np.linalg.norm(alone - expected) < 0.05 * np.linalg.norm(expected)
    beside_a_bright_image = run(integers, [*images[16:], 50 * images[0]])
    np.testing.assert_array_equal(beside_a_bright_image[:-1], alone)


def test_the_largest_products_do_not_saturate():
    """Equal weights and equal inputs are the worst case of a CPU without VNNI."""
    images = np.ones((1, 6, 64), np.float32)
    model = build(np.ones((64, 32)), np.ones((32, 16)), np.zeros(32))
    assert run(int8_linear.quantise(model, images, ()), images) == pytest.approx(64 * 32, rel=1e-3)
    integers, _steps = int8_linear.round_weights(RANDOM.normal(size=(65, 500)).astype(np.float32))
    assert np.abs(integers[:-1:2].astype(int) + integers[1::2]).max() * 255 < 2**15
    assert np.median(np.abs(integers).max(0)) > 80  # 7 bits would end at 64


def answers(mistakes=(), unknown=3, confidence=0.9):
    """Of 200 images, the first 10 are of a rare class."""
    labels = (np.arange(200) < 10).astype(np.int64)
    predicted = labels ^ np.isin(np.arange(200), mistakes)
    probabilities = np.where(np.eye(2)[predicted], confidence, 1 - confidence)
    meter = ClassificationMetrics(labels)
    meter.add(range(200), np.log(probabilities))
    return int8_loss.Answers(meter, probabilities, np.arange(200) < unknown)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"mistakes": [50, 51]}, None),
        ({"mistakes": [50, 51, 52]}, "top1 is 0.9850"),
        ({"mistakes": [0]}, None),
        ({"mistakes": [0, 1]}, "balanced accuracy is 0.9000"),
        ({"confidence": 0.87}, None),
        ({"confidence": 0.8}, "probabilities are off by 0.10"),
        ({"unknown": 7}, None),
        ({"unknown": 8}, "4.0% are unknown"),
    ],
)
def test_what_a_calibrated_file_may_lose(change, fault):
    faults = int8_loss.find_faults(answers(), answers(**change))
    assert [fault in text for text in faults] == ([True] if fault else [])
