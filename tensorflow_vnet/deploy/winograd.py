"""Halving the multiplications of a network's 3-D convolutions in OpenVINO, by Winograd's method.

OpenVINO's convolutions already run near the processor's peak, so only less arithmetic is quicker.
The method is applied along the first axis, and each of its products is a 2-D convolution along the
other two. modeling/winograd.py explains it.
"""

from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import opset13 as ops
from openvino import passes

from tensorflow_vnet.modeling import winograd
from tensorflow_vnet.modeling.winograd import KERNEL_TRANSFORM, PRODUCTS, Floats

_TO_CHANNELS_LAST = [0, 2, 3, 4, 1]
_TO_CHANNELS_FIRST = [0, 4, 1, 2, 3]
# A transform waits for memory, so its multiplications cost this many of a convolution's.
_TRANSFORM_COST = 4


def _is_worth_rewriting(node: Any) -> bool:
    """Return whether a node is a plain 3 x 3 x 3 convolution that would become quicker."""
    if node.get_type_name() != "Convolution":
        return False
    kernel = node.input_value(1).get_node()
    outputs, inputs, *kernel_shape = kernel.shape
    is_plain = kernel.get_type_name() == "Constant" and kernel_shape == [3, 3, 3]
    _, _, size, *plane_shape = node.input_value(0).shape
    if not is_plain or list(node.shape)[2:] != [size, *plane_shape]:  # else it is not padded
        return False
    # These count the multiplications for one line of voxels along the first axis.
    rows = PRODUCTS * winograd.count_tiles(size)
    saved = (3 * size - rows) * 3 * 3 * inputs * outputs
    added = rows * size * (inputs + outputs)
    return bool(saved > _TRANSFORM_COST * added)


def _reshape(values: Any, *shape: int) -> Any:
    return ops.reshape(values, list(shape), special_zero=False)


def _multiply(matrix: Floats, rows: Any) -> Any:
    return ops.matmul(matrix, rows, transpose_a=False, transpose_b=False)


def _convolve_planes(planes: Any, kernel: NDArray[Any]) -> Any:
    """Return the 2-D convolution of planes (tile, height, width, channel), with a row for each."""
    convolved = ops.convolution(
        ops.transpose(planes, [0, 3, 1, 2]),
        np.ascontiguousarray(kernel, np.float32),
        strides=[1, 1],
        pads_begin=[1, 1],
        pads_end=[1, 1],
        dilations=[1, 1],
    )
    return _reshape(ops.transpose(convolved, [0, 2, 3, 1]), planes.shape[0], -1)


def _build_convolution(convolution: Any) -> Any:
    """Return a node that computes a convolution's output, but with the channels last."""
    volume = convolution.input_value(0)
    _, _, size, *plane_shape = volume.shape
    kernel = convolution.input_value(1).get_node().get_data()
    plane_kernels = np.einsum("pk,oikhw->poihw", KERNEL_TRANSFORM, kernel)
    input_matrix, output_matrix = winograd.build_transforms(size)

    rows = _reshape(ops.transpose(volume, _TO_CHANNELS_LAST), size, -1)
    planes = _reshape(_multiply(input_matrix, rows), len(input_matrix), *plane_shape, -1)
    planes_by_product = ops.split(planes, 0, PRODUCTS).outputs()
    products = list(map(_convolve_planes, planes_by_product, plane_kernels))
    return _reshape(_multiply(output_matrix, ops.concat(products, 0)), 1, size, *plane_shape, -1)


def _find_only_reader(node: Any, kind: str) -> Any:
    """Return the node that reads this one's output, if it is the only one and of that kind."""
    readers = [port.get_node() for port in node.output(0).get_target_inputs()]
    return readers[0] if [reader.get_type_name() for reader in readers] == [kind] else None


def _is_bias(term: Any) -> bool:
    """Return whether a term of a sum is a constant with all of a convolution's axes."""
    is_constant = term.get_node().get_type_name() == "Constant"
    return bool(is_constant and len(term.shape) == len(_TO_CHANNELS_LAST))


def _replace(convolution: Any) -> None:
    """Replace a convolution, together with the bias and the ReLU that may follow it.

    OpenVINO keeps a convolution's channels last in memory, whatever their place in its shape. So
    transposing them moves no values, unless such a step stands between two transpositions.
    """
    result = _build_convolution(convolution)
    replaced = convolution
    addition = _find_only_reader(replaced, "Add")
    if addition and _is_bias(addition.input_value(1)):
        result = ops.add(result, ops.transpose(addition.input_value(1), _TO_CHANNELS_LAST))
        replaced = addition
    if relu := _find_only_reader(replaced, "Relu"):
        result = ops.relu(result)
        replaced = relu
    replaced.output(0).replace(ops.transpose(result, _TO_CHANNELS_FIRST).output(0))


def rewrite(model: openvino.Model) -> None:
    """Replace the convolutions that gain by it, in a model for one volume of a fixed shape."""
    passes.ConstantFolding().run_on_model(model)  # the shapes of the biases are computed
    for node in model.get_ordered_ops():
        if _is_worth_rewriting(node):
            _replace(node)
    model.validate_nodes_and_infer_types()
