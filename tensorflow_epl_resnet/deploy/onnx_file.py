"""The network as an ONNX graph, from NCHW pixels of 0 to 255 to logits, with BN folded in."""

import numpy as np

from common.deploy.onnx_graph import Graph
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.modeling.resnet import DEVIATION, EPSILON, MEAN, Backbone, ConvBn, Unit


class _Graph(Graph):
    def conv(self, x: str, layer: ConvBn) -> str:
        gain = layer.gamma.numpy() / np.sqrt(layer.variance.numpy() + EPSILON)
        kernel = self.constant((layer.kernel.numpy() * gain).transpose(3, 2, 0, 1))
        bias = self.constant(layer.beta.numpy() - gain * layer.mean.numpy())
        strides, pads = [layer.stride] * 2, [layer.size // 2] * 4
        return self.node("Conv", x, kernel, bias, strides=strides, pads=pads)

    def unit(self, x: str, unit: Unit) -> str:
        branch = x
        for conv in unit.convs[:-1]:
            branch = self.node("Relu", self.conv(branch, conv))
        if unit.shortcut is not None:
            x = self.conv(x, unit.shortcut)
        elif unit.stride > 1:
            x = self.node("MaxPool", x, kernel_shape=[1, 1], strides=[unit.stride] * 2)
        return self.node("Relu", self.node("Add", x, self.conv(branch, unit.convs[-1])))


def build(backbone: Backbone, classifier: parallel.Classifier, side: int) -> bytes:
    graph, stem = _Graph(), backbone.stem
    x = graph.node("Sub", "images", graph.constant(np.reshape(MEAN, (3, 1, 1))))
    x = graph.node("Div", x, graph.constant(np.reshape(DEVIATION, (3, 1, 1))))
    x = graph.node("Relu", graph.conv(x, stem.conv))
    if stem.is_large:
        # TensorFlow's SAME pads an even side at its end alone.
        first = int(not stem.is_slim or -(-side // 2) % 2 == 1)
        x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[first, first, 1, 1])
    for unit in backbone.units:
        x = graph.unit(x, unit)
    x = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    parameters = (graph.constant(part.numpy()) for part in (classifier.kernel, classifier.bias))
    graph.node("Gemm", x, *parameters, name="logits", transB=1)
    model = graph.classifier("images", (3, side, side), classifier.classes)
    return bytes(model.SerializeToString())
