"""Quicker ways to train a 3-D convolution on a CPU. On a GPU, cuDNN makes such choices itself.

With Winograd's method along all three axes, a tile of 4 x 4 x 4 outputs takes 216 products of
matrices in place of 1,728. The gradients come from the same few operations, so they gain as much.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.modeling import winograd
from tensorflow_vnet.modeling.winograd import KERNEL_TRANSFORM, PRODUCTS

_KERNEL_SHAPE = (3, 3, 3)
_PRODUCTS_PER_TILE = PRODUCTS**3
_AXES = (0, 1, 2)  # of a kernel; in a batch of volumes they come one later
# From (batch, product, tile, product, tile, product, tile) to the three products first.
_PRODUCTS_FIRST = (1, 3, 5, 0, 2, 4, 6)
# The transforms wait for memory. These are their costs, in multiplications of a convolution.
_COST_OF_VOLUME_MULTIPLICATION = 2
_COST_OF_KERNEL_VALUE = 50
_FEWEST_MULTIPLICATIONS = 5e7  # a millisecond of work; a smaller layer has little to gain
_NARROWING = 4  # a layer is narrow if it has more than this many inputs for each output


def convolve(volumes: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Return `tf.nn.conv3d` with a stride of 1 and "SAME" padding, the same but for rounding."""
    is_on_cpu = not tf.config.get_visible_devices("GPU")
    if is_on_cpu and volumes.dtype == tf.float32 and _is_large(volumes.shape, kernel.shape):
        *taps, inputs, outputs = kernel.shape
        has_centre = all(count % 2 == 1 for count in taps)
        if has_centre and inputs > _NARROWING * outputs:
            return convolve_as_transposed(volumes, kernel)
        if _is_winograd_quicker(volumes.shape, kernel.shape):
            return convolve_by_winograd(volumes, kernel)
    return tf.nn.conv3d(volumes, kernel, [1] * 5, "SAME")


def _count_multiplications(volume_shape: tf.TensorShape, kernel_shape: tf.TensorShape) -> int:
    """Return the number of multiplications in a plain convolution."""
    return int(math.prod(volume_shape[:-1]) * math.prod(kernel_shape))


def _is_large(volume_shape: tf.TensorShape, kernel_shape: tf.TensorShape) -> bool:
    if not volume_shape.is_fully_defined():
        return False
    return _count_multiplications(volume_shape, kernel_shape) >= _FEWEST_MULTIPLICATIONS


def convolve_as_transposed(volumes: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolve as a transposed convolution with the mirrored kernel.

    oneDNN fills its vectors with output channels, so a layer with few of them wastes most of its
    arithmetic. This form exchanges the roles of the inputs and the outputs. The kernel's sides must
    be odd: an even one is padded more at one end, and mirroring it would shift the result.
    """
    mirrored = tf.transpose(tf.reverse(kernel, _AXES), [*_AXES, 4, 3])
    shape = [*volumes.shape[:-1], kernel.shape[-1]]
    return tf.nn.conv3d_transpose(volumes, mirrored, shape, 1, "SAME")


def _is_winograd_quicker(volume_shape: tf.TensorShape, kernel_shape: tf.TensorShape) -> bool:
    """Compare the multiplications that Winograd's method saves with what its transforms cost."""
    *taps, inputs, outputs = kernel_shape
    if tuple(taps) != _KERNEL_SHAPE:
        return False
    batch, *sizes, _ = volume_shape
    direct = _count_multiplications(volume_shape, kernel_shape)
    rows = batch * math.prod(map(winograd.count_tiles, sizes)) * _PRODUCTS_PER_TILE
    products = rows * inputs * outputs
    # A pass of a transform multiplies each value by a whole axis, and on average the passes see
    # two thirds of the rows.
    multiplications = rows * (inputs + outputs) * sum(sizes) * 2 / 3
    volume_cost = _COST_OF_VOLUME_MULTIPLICATION * multiplications
    kernel_cost = _COST_OF_KERNEL_VALUE * _PRODUCTS_PER_TILE * inputs * outputs
    return bool(products + volume_cost + kernel_cost < direct)


def _multiply_along(matrix: NDArray[Any], tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Multiply each line of values along an axis by the matrix."""
    shape = tensor.shape.as_list()
    lines = tf.reshape(tensor, [math.prod(shape[:axis]), shape[axis], -1])
    shape[axis] = len(matrix)
    return tf.reshape(tf.matmul(matrix.astype(np.float32), lines), shape)


def convolve_by_winograd(volumes: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolve with a 3 x 3 x 3 kernel: transform both, multiply, and transform the products."""
    batch, *sizes, inputs = volumes.shape
    outputs = kernel.shape[-1]
    x_tiles, y_tiles, z_tiles = map(winograd.count_tiles, sizes)
    input_matrices, output_matrices = zip(*map(winograd.build_transforms, sizes), strict=True)

    # The last axis has the shortest runs in memory, so it is done while the tensors are smallest.
    for axis in reversed(_AXES):
        volumes = _multiply_along(input_matrices[axis], volumes, axis + 1)
        kernel = _multiply_along(KERNEL_TRANSFORM, kernel, axis)
    by_tile = tf.reshape(volumes, [batch, PRODUCTS, x_tiles, PRODUCTS, y_tiles, PRODUCTS, -1])
    by_product = tf.transpose(by_tile, _PRODUCTS_FIRST)

    products = tf.matmul(
        tf.reshape(by_product, [_PRODUCTS_PER_TILE, -1, inputs]),
        tf.reshape(kernel, [_PRODUCTS_PER_TILE, inputs, outputs]),
    )

    by_product = tf.reshape(products, [*by_product.shape[:-1], z_tiles * outputs])
    by_tile = tf.transpose(by_product, np.argsort(_PRODUCTS_FIRST))
    result = tf.reshape(by_tile, [*volumes.shape[:-1], outputs])
    for axis in _AXES:
        result = _multiply_along(output_matrices[axis], result, axis + 1)
    return result
