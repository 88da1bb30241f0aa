"""Writing an ONNX graph node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """Each method that adds a value returns its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: type = np.float32, name: str = "") -> str:
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def classifier(self, images: str, shape: Sequence[int | str], classes: int) -> onnx.ModelProto:
        """Return the model from a batch of `images`, each of that shape, to the node `logits`."""
        inputs, outputs = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sides])]
            for name, sides in ((images, shape), ("logits", [classes]))
        )
        body = helper.make_graph(self.nodes, "resnet", inputs, outputs, self.constants)
        return helper.make_model(body, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
