"""The network as an ONNX graph, from NCHW pixels of 0 to 255 to logits.

Each `_add_` function takes the name of its input tensor, and returns the name of its output.
"""

import math

import numpy as np

from common.deploy.onnx_graph import Graph
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.modeling import resnet


def build(backbone: resnet.Backbone, classifier: parallel.Classifier, image_size: int) -> bytes:
    """Return the contents of the ONNX file, for square images of that size."""
    graph = Graph()
    # `node` takes an operator and the names of its inputs. The graph's input is "images".
    x = graph.node("Sub", "images", graph.constant(np.reshape(resnet.PIXEL_MEAN, (3, 1, 1))))
    x = graph.node("Div", x, graph.constant(np.reshape(resnet.PIXEL_STD, (3, 1, 1))))
    x = _add_stem(graph, x, backbone.stem, image_size)
    for unit in backbone.units:
        x = _add_unit(graph, x, unit)
    x = graph.node("GlobalAveragePool", x)
    x = graph.node("Flatten", x)
    kernel = graph.constant(classifier.kernel.numpy())
    bias = graph.constant(classifier.bias.numpy())
    graph.node("Gemm", x, kernel, bias, name="logits", transB=1)
    model = graph.classifier("images", (3, image_size, image_size), classifier.classes)
    return bytes(model.SerializeToString())


def _add_conv(graph: Graph, x: str, layer: resnet.ConvBn) -> str:
    """Add a convolution, with the batch normalisation folded into its kernel and bias."""
    scale = layer.gamma.numpy() / np.sqrt(layer.variance.numpy() + resnet.BN_EPSILON)
    folded_kernel = layer.kernel.numpy() * scale
    kernel = graph.constant(folded_kernel.transpose(3, 2, 0, 1))  # from HWIO to OIHW
    bias = graph.constant(layer.beta.numpy() - scale * layer.mean.numpy())
    margin = layer.kernel_size // 2
    return graph.node("Conv", x, kernel, bias, strides=[layer.stride] * 2, pads=[margin] * 4)


def _add_stem(graph: Graph, x: str, stem: resnet.Stem, image_size: int) -> str:
    """Add the first convolution with its ReLU, and the max pooling of a large stem."""
    x = graph.node("Relu", _add_conv(graph, x, stem.conv))
    if not stem.is_large:
        return x
    pads = [1, 1, 1, 1]  # top, left, bottom, right
    pooling_input_size = math.ceil(image_size / stem.conv.stride)
    # `is_slim` means TF-slim's form of the ResNet, and not torchvision's.
    if stem.is_slim and pooling_input_size % 2 == 0:
        pads = [0, 0, 1, 1]  # TensorFlow's SAME pads an even size at its end alone
    return graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=pads)


def _add_unit(graph: Graph, x: str, unit: resnet.Unit) -> str:
    """Add a residual block: its branch of convolutions, its shortcut, and the ReLU of their sum."""
    branch = x
    for conv in unit.convs[:-1]:
        branch = graph.node("Relu", _add_conv(graph, branch, conv))
    if unit.shortcut is not None:
        x = _add_conv(graph, x, unit.shortcut)
    elif unit.stride > 1:  # a pooling of 1x1 only subsamples
        x = graph.node("MaxPool", x, kernel_shape=[1, 1], strides=[unit.stride] * 2)
    branch = _add_conv(graph, branch, unit.convs[-1])
    return graph.node("Relu", graph.node("Add", x, branch))
