"""The quicker gradient of wide convolutions on small grids, held against PyTorch's own."""

import copy

import pytest
import torch
from torch import nn

from pytorch_fixres_npu.modeling import small_grids

LAYER = {"in_channels": 4, "out_channels": 256, "kernel_size": 3, "padding": 1, "bias": False}


def differentiate(layer, grid, layout=torch.channels_last, *, in_bfloat16=True):
    """Return the layer's output, and the gradients of its input and of its kernel."""
    torch.manual_seed(0)
    images = torch.randn(5, 4, *grid).contiguous(memory_format=layout).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
        output = layer.to(memory_format=layout)(images)
    output.backward(torch.randn(output.shape).to(output.dtype))
    return output, images.grad, layer.weight.grad


def is_computed_by_pytorch(output):
    return output.grad_fn.name() == "ConvolutionBackward0"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("grid", "stride"), [((1, 1), 1), ((3, 3), 1), ((2, 4), 1), ((5, 6), 2), ((4, 3), (2, 1))]
)
def test_the_output_and_the_gradients_are_pytorchs(grid, stride, layout):
    plain = nn.Conv2d(**LAYER, stride=stride)
    quick = copy.deepcopy(plain)
    small_grids.speed_up(quick)

    output, *gradients = differentiate(quick, grid, layout)
    expected_output, *expected_gradients = differentiate(plain, grid, layout)

    assert not is_computed_by_pytorch(output)
    assert torch.equal(output, expected_output)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    "change",
    [
        {"out_channels": 128},
        {"kernel_size": 1},
        {"padding": 0},
        {"padding_mode": "reflect"},
        {"dilation": 2},
        {"groups": 2},
        {"bias": True},
    ],
    ids=str,
)
def test_other_layers_are_left_to_pytorch(change):
    layer = nn.Conv2d(**LAYER | change, stride=2)
    small_grids.speed_up(layer)
    output, *_ = differentiate(layer, (3, 3))
    assert is_computed_by_pytorch(output)


@pytest.mark.parametrize(("grid", "in_bfloat16"), [((4, 4), True), ((3, 3), False)])
def test_larger_grids_and_float32_are_left_to_pytorch(grid, in_bfloat16):
    layer = nn.Conv2d(**LAYER)
    small_grids.speed_up(layer)
    output, *_ = differentiate(layer, grid, in_bfloat16=in_bfloat16)
    assert is_computed_by_pytorch(output)
