"""Writing an ONNX graph node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_IR_VERSION = 7
_OPSET = 13


class Graph:
    """A graph that is being built. Values are known by their names, which are made if not given."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix  # of the names that are made
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add an operator of that kind, such as Conv, and return the name of its output."""
        name = name or f"{self._prefix}{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: type = np.float32, name: str = "") -> str:
        """Add a constant tensor, and return its name."""
        name = name or f"{self._prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def classifier(self, images: str, shape: Sequence[int | str], classes: int) -> onnx.ModelProto:
        """Return the model from a batch of `images`, each of that shape, to the node `logits`."""
        float32 = onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(images, float32, ["batch", *shape])]
        outputs = [helper.make_tensor_value_info("logits", float32, ["batch", classes])]
        graph = helper.make_graph(self.nodes, "resnet", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets)
