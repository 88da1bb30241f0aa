"""A rewritten convolution computes what the plain formula does."""

import numpy as np
import pytest

pytest.importorskip("tensorflow_vnet.deploy.winograd", exc_type=ModuleNotFoundError)

import openvino
from openvino import opset13 as ops

from tensorflow_vnet.deploy import winograd

RANDOM = np.random.default_rng(0)


def convolve(volume, kernel, stride, padding):
    padded = np.pad(volume[0], [(0, 0), *[(padding, padding)] * 3])
    patches = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[2:], (1, 2, 3))
    patches = patches[:, ::stride, ::stride, ::stride]
    return np.einsum("idhwabc,oiabc->odhw", patches, kernel, optimize=True)[None]


@pytest.mark.parametrize(
    ("size", "width", "side", "stride", "padding", "is_rewritten"),
    [
        (8, 32, 3, 1, 1, True),
        (7, 32, 3, 1, 1, True),  # the last tile is not full
        (8, 4, 3, 1, 1, False),  # the transforms would cost more than they save
        (2, 32, 3, 1, 1, False),
        (8, 32, 5, 1, 2, False),
        (8, 32, 3, 2, 1, False),
        (8, 32, 3, 1, 0, False),
    ],
)
@pytest.mark.parametrize("has_skip", [False, True])
def test_only_what_gains_is_rewritten(size, width, side, stride, padding, is_rewritten, has_skip):
    volume = RANDOM.standard_normal((1, width, size, 5, 6), np.float32)
    kernel = RANDOM.standard_normal((width + 8, width, side, side, side), np.float32) / 30
    bias = RANDOM.standard_normal((1, width + 8, 1, 1, 1), np.float32)
    parameter = ops.parameter(volume.shape, np.float32)
    pads = [padding] * 3
    biased = ops.add(ops.convolution(parameter, kernel, [stride] * 3, pads, pads, [1] * 3), bias)
    output = ops.add(ops.relu(biased), biased) if has_skip else ops.relu(biased)
    model = openvino.Model([output], [parameter])

    winograd.rewrite(model)
    assert any(node.get_type_name() == "MatMul" for node in model.get_ops()) == is_rewritten
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = convolve(volume, kernel, stride, padding) + bias
    expected = np.maximum(expected, 0) + has_skip * expected
    np.testing.assert_allclose(compiled(volume)[0], expected, atol=1e-4)
