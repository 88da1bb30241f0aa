"""INT8 for networks whose work is in linear layers, such as transformers and ConvNeXt.

Only those layers compute in integers. Each rounds its input by that image's own range, so an image
unlike the training's is not clipped. Three things keep the accuracy:

- A few channels of an input are far larger than the rest, and would take up its range. So each
  channel is divided by a factor, and its weights are multiplied by it (SmoothQuant, Xiao et al.).
- The mean error that rounding the weights causes is taken out of the bias.
- An x86 CPU without VNNI adds two neighbouring products in 16 bits, where they can saturate. The
  weights are scaled so that no such sum can, which costs less than giving up their eighth bit.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from common import machine, watchdog
from common.deploy.onnx_graph import Graph

Floats = NDArray[np.float32]

_WEIGHTS_INPUT = 1  # their position among the inputs of a MatMul or a Conv
# Of a weight, and of the sum of two neighbours. Rounded, that sum is 128 at most, and 128 times
# the largest input, 255, fits in 16 bits.
_LARGEST_INTEGER = 127
_SMALLEST_SHARE = 0.01  # of the largest channel; a smaller one is smoothed as if it had that size
_TINY = 1e-12  # keeps a channel of zeros from dividing by zero
_LOG_ERRORS_ONLY = 3


class _InputStatistics(NamedTuple):
    """For each channel of a layer's input, over the calibration images."""

    largest: Floats  # magnitude
    mean: Floats


def find_layers(model: onnx.ModelProto, float_scopes: Collection[str]) -> list[onnx.NodeProto]:
    """Return the linear layers to quantise: the nodes that multiply by a constant matrix.

    A node whose name contains one of the `float_scopes` stays in float, and is left out.
    """
    matrices = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2}
    return [
        node
        for node in model.graph.node
        if node.op_type == "MatMul"
        and node.input[_WEIGHTS_INPUT] in matrices
        and not any(scope in node.name for scope in float_scopes)
    ]


def is_mostly_linear(model: onnx.ModelProto, float_scopes: Collection[str]) -> bool:
    """Return whether the linear layers have more weights than the convolutions.

    The largest linear layer does not count, since it may be a convolutional network's classifier.
    """
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    linear = sorted(
        sizes[layer.input[_WEIGHTS_INPUT]] for layer in find_layers(model, float_scopes)
    )
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    return sum(linear[:-1]) > sum(sizes.get(node.input[_WEIGHTS_INPUT], 0) for node in convolutions)


def _measure_inputs(
    model: onnx.ModelProto, names: list[str], images: Iterable[Floats]
) -> dict[str, _InputStatistics]:
    """Run the float model on the images, and return the statistics of the values of these names."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    del probed.graph.output[:]
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    options.intra_op_num_threads = machine.count_cores()
    session = onnxruntime.InferenceSession(
        probed.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    largest: dict[str, list[Floats]] = {name: [] for name in names}
    means: dict[str, list[Floats]] = {name: [] for name in names}
    for image in images:
        watchdog.heartbeat()
        outputs = session.run(names, {model.graph.input[0].name: image[None]})
        for name, values in zip(names, outputs, strict=True):
            rows = values.reshape(-1, values.shape[-1])
            largest[name].append(np.abs(rows).max(0))
            means[name].append(rows.mean(0))
    return {
        name: _InputStatistics(np.max(largest[name], axis=0), np.mean(means[name], axis=0))
        for name in names
    }


def _to_shares(sizes: Floats) -> Floats:
    """Return each size as a share of the largest, but no less than `_SMALLEST_SHARE`."""
    shares = sizes / max(sizes.max(), _TINY)
    return np.asarray(shares.clip(min=_SMALLEST_SHARE), np.float32)


def _compute_smoothing(weights: Floats, largest_inputs: Floats) -> Floats:
    """Return the factor by which each input channel is divided and its weights are multiplied.

    It is the square root of the ratio of the channel's inputs to its weights, so that both end up
    equally uneven. `weights` is [inputs, outputs].
    """
    magnitudes = np.abs(weights)
    # Each output is rounded by its own step, so a weight counts relative to its output's largest.
    largest_weights = (magnitudes / magnitudes.max(0).clip(min=_TINY)).max(1)
    return np.asarray(np.sqrt(_to_shares(largest_inputs) / _to_shares(largest_weights)))


def round_weights(weights: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Return weights [inputs, outputs] as integers that cannot saturate, and each output's step."""
    # The sums of inputs 0 and 1, 2 and 3 and so on, which the CPU adds in 16 bits.
    neighbour_sums = weights[:-1:2] + weights[1::2]
    largest = np.abs(np.concatenate([weights, neighbour_sums])).max(0)
    steps = largest.clip(min=_TINY) / _LARGEST_INTEGER
    return np.round(weights / steps).astype(np.int8), steps


def _add_integer_layer(
    graph: Graph, source: str, target: str, weights: Floats, bias: Floats, inputs: _InputStatistics
) -> None:
    """Add nodes for `target = source @ weights + bias`, in the form that onnxruntime fuses.

    `source` and `target` are names of values in the graph. `inputs` has the statistics of `source`.
    """
    smoothing = _compute_smoothing(weights, inputs.largest)
    integers, steps = round_weights(weights * smoothing[:, None])
    # For the mean input: the output with the rounded weights, less that with the exact ones.
    mean_error = (inputs.mean / smoothing) @ (integers * steps) - inputs.mean @ weights

    smoothed = graph.node("Mul", source, graph.constant(1 / smoothing))
    rounded, input_step, zero_point = (f"{smoothed}_{part}" for part in ("uint8", "step", "zero"))
    graph.nodes.append(
        helper.make_node("DynamicQuantizeLinear", [smoothed], [rounded, input_step, zero_point])
    )
    sums = graph.node("MatMulInteger", rounded, graph.constant(integers, np.int8), zero_point)
    output_steps = graph.node("Mul", input_step, graph.constant(steps))
    product = graph.node("Mul", graph.node("Cast", sums, to=onnx.TensorProto.FLOAT), output_steps)
    graph.node("Add", product, graph.constant(bias - mean_error), name=target)


def _find_bias(
    model: onnx.ModelProto, layer: onnx.NodeProto, constants: dict[str, onnx.TensorProto]
) -> tuple[onnx.NodeProto, Floats] | None:
    """Return the node that adds a layer's bias, and that bias.

    Returns None if the layer has no bias, or if another node also reads the layer's product.
    """
    product = layer.output[0]
    readers = [node for node in model.graph.node if product in node.input]
    if len(readers) != 1 or readers[0].op_type != "Add":
        return None
    for name in readers[0].input:
        if name in constants and len(constants[name].dims) == 1:
            return readers[0], numpy_helper.to_array(constants[name])
    return None


def _replace_layers(
    model: onnx.ModelProto, layers: list[onnx.NodeProto], statistics: dict[str, _InputStatistics]
) -> Graph:
    """Return the model's nodes and constants, with these layers in integers."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    products = {layer.output[0] for layer in layers}
    written = set()  # the outputs of the additions that have become part of their layer
    graph = Graph(prefix="int8/")
    for node in model.graph.node:
        target = node.output[0]
        if target in products:
            source = node.input[0]
            weights = numpy_helper.to_array(constants[node.input[_WEIGHTS_INPUT]])
            bias: Floats = np.zeros(weights.shape[1], np.float32)
            if addition := _find_bias(model, node, constants):
                adding_node, bias = addition
                target = adding_node.output[0]
                written.add(target)
            _add_integer_layer(graph, source, target, weights, bias, statistics[source])
        elif target not in written:
            graph.nodes.append(node)
    used = {name for node in graph.nodes for name in node.input}
    graph.constants += [tensor for name, tensor in constants.items() if name in used]
    return graph


def _describe_one_image(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Return an input's or an output's description for a batch of one."""
    single = onnx.ValueInfoProto()
    single.CopyFrom(value)
    single.type.tensor_type.shape.dim[0].dim_value = 1
    return single


def _loop_over_images(model: onnx.ModelProto, body: Graph) -> onnx.ModelProto:
    """Return a model with the inputs and outputs of `model`, which runs `body` on each image alone.

    The range by which a layer rounds is that of its whole input. In a batch, an image's answer
    would so depend on its neighbours.
    """
    (images,) = model.graph.input
    outputs = list(model.graph.output)
    one_image = helper.make_graph(
        body.nodes,
        "one_image",
        [_describe_one_image(images)],
        [_describe_one_image(output) for output in outputs],
        body.constants,
    )
    prefix = "image/"  # no name may be both inside and outside the loop
    one_image = onnx.compose.add_prefix_graph(one_image, prefix, inplace=True)

    graph = Graph()
    # Scan takes one entry of the first axis at a time. With an axis added after it, each entry is a
    # batch of one image. That axis is removed again from the outputs.
    second_axis = graph.constant([1], np.int64)
    batches_of_one = graph.node("Unsqueeze", images.name, second_axis)
    stacks = [f"stacked_{output.name}" for output in outputs]
    graph.nodes.append(
        helper.make_node("Scan", [batches_of_one], stacks, body=one_image, num_scan_inputs=1)
    )
    for stack, output in zip(stacks, outputs, strict=True):
        graph.node("Squeeze", stack, second_axis, name=output.name)
    batch = helper.make_graph(graph.nodes, "batch", [images], outputs, graph.constants)
    return helper.make_model(batch, ir_version=model.ir_version, opset_imports=model.opset_import)


def quantise(
    model: onnx.ModelProto, images: Iterable[Floats], float_scopes: Collection[str]
) -> onnx.ModelProto:
    """Return the model with its linear layers in integers. It calibrates on the `images`."""
    layers = find_layers(model, float_scopes)
    statistics = _measure_inputs(model, sorted({layer.input[0] for layer in layers}), images)
    return _loop_over_images(model, _replace_layers(model, layers, statistics))
