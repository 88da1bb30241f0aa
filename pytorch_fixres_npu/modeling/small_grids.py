"""A quicker gradient for a network's last convolutions, for small images on a CPU in bfloat16.

Those convolutions have large kernels and a grid of a few cells. There, PyTorch's own gradient of
the kernel takes two to four times as long as the matrix product that gives the same sums.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input

_MIN_CHANNELS = 256
_MAX_CELLS = 9  # of the output's grid; on a larger one, PyTorch's gradient is as quick
_WINDOW = 3
_PADDING = 1


def speed_up(network: nn.Module) -> None:
    """Give the wide 3 x 3 convolutions the quicker gradient. Their outputs stay the same."""
    for module in network.modules():
        if type(module) is nn.Conv2d and _is_wide_and_plain(module):
            module.forward = partial(_convolve, module)  # type: ignore[method-assign]


def _is_wide_and_plain(layer: nn.Conv2d) -> bool:
    return (
        layer.out_channels >= _MIN_CHANNELS
        and layer.kernel_size == (_WINDOW, _WINDOW)
        and layer.padding == (_PADDING, _PADDING)
        and layer.padding_mode == "zeros"
        and layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.bias is None
    )


def _convolve(layer: nn.Conv2d, images: Tensor) -> Any:
    rows, columns = images.shape[2:]
    row_stride, column_stride = layer.stride
    cells = len(range(0, rows, row_stride)) * len(range(0, columns, column_stride))
    if cells > _MAX_CELLS or not torch.is_autocast_enabled("cpu"):
        return nn.Conv2d.forward(layer, images)
    dtype = torch.get_autocast_dtype("cpu")
    return _Convolution.apply(images.to(dtype), layer.weight.to(dtype), layer.stride)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, kernel: Tensor, stride: tuple[int, int]) -> Tensor:
        context.save_for_backward(images, kernel)
        context.stride = stride
        return functional.conv2d(images, kernel, stride=stride, padding=_PADDING)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        images, kernel = context.saved_tensors
        stride = context.stride
        images_gradient = conv2d_input(images.shape, kernel, gradient, stride, _PADDING)
        return images_gradient, _compute_kernel_gradient(images, gradient, stride), None


def _compute_kernel_gradient(images: Tensor, gradient: Tensor, stride: tuple[int, int]) -> Tensor:
    """Multiply each output cell's gradient by the window that it read, and sum over the cells."""
    # With the channels last, as they lie in memory, the windows are quick to copy.
    padded = functional.pad(images, [_PADDING] * 4).movedim(1, 3)
    windows = padded.unfold(1, _WINDOW, stride[0]).unfold(2, _WINDOW, stride[1])
    window_rows = windows.movedim(3, 5).flatten(0, 2).flatten(1)  # [cells, 3 x 3 x inputs]
    gradient_rows = gradient.movedim(1, 3).flatten(0, 2)  # [cells, outputs]
    sums = gradient_rows.T @ window_rows
    return sums.view(len(sums), _WINDOW, _WINDOW, -1).movedim(3, 1)
