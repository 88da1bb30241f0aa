"""classifier.onnx: from 8-bit pixels of any size to calibrated probabilities, in one file.

It holds the weights of model.onnx too, which so stays small. ONNX calls that external data.
"""

import json
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper

from common.deploy.inference import PROBABILITIES, UNKNOWN
from common.deploy.onnx_graph import Graph
from common.images.transform import WHOLE, Transform
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.modeling.confidence import Confidence

FILE = "classifier.onnx"
INPUT = "pixels"
OPSET = 18  # the first in which Resize antialiases
# With these attributes, ONNX's Resize computes as Pillow does.
_AS_PILLOW: dict[str, Any] = {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
_SMALLEST_SHARED_BYTES = 1024  # smaller tensors may be shapes, which must be in the graph itself


def _build_preprocessing_graph(transform: Transform, output: str) -> Graph:
    """Return ONNX nodes that resize, crop and normalise INPUT, which is N x H x W x 3.

    They are written by hand, since PyTorch cannot export resizing with antialiasing.
    """
    graph = Graph()
    node = graph.node
    input_shape = transform.shape

    def add_integers(*values: float) -> Any:
        return graph.constant(values, np.int64)

    # The height and width to resize to: the input's, or those that give the shorter side its size.
    new_sides = add_integers(*input_shape)
    if transform.crop != WHOLE:
        input_sides = node("Shape", INPUT, start=1, end=3)
        enlarged_sides = node("Mul", input_sides, add_integers(transform.resize_to))
        new_sides = node("Div", enlarged_sides, node("ReduceMin", input_sides))

    batch_size = node("Shape", INPUT, end=1)
    new_shape = node("Concat", batch_size, add_integers(3), new_sides, axis=0)
    channels_first = node("Transpose", INPUT, perm=[0, 3, 1, 2])
    mode = "cubic" if transform.filter == "bicubic" else "linear"
    # The empty names leave out the optional inputs `roi` and `scales`.
    resized = node("Resize", channels_first, "", "", new_shape, mode=mode, **_AS_PILLOW)

    # Cut out the centre: half of the excess goes on each side of the axes 2 and 3.
    excess = node("Sub", new_sides, add_integers(*input_shape))
    excess = node("Cast", excess, to=onnx.TensorProto.FLOAT)
    margins = node("Round", node("Div", excess, graph.constant(2)))
    starts = node("Cast", margins, to=onnx.TensorProto.INT64)
    ends = node("Add", starts, add_integers(*input_shape))
    centre = node("Slice", resized, starts, ends, add_integers(2, 3))

    values = node("Cast", centre, to=onnx.TensorProto.FLOAT)
    centred = node("Sub", values, graph.constant(np.reshape(transform.mean, (3, 1, 1))))
    node("Div", centred, graph.constant(np.reshape(transform.std, (3, 1, 1))), name=output)
    return graph


def assemble(
    network: onnx.ModelProto, config: Config, classes: list[str], confidence: Confidence
) -> bytes:
    """Return the file's content: the preprocessing, the `network`, and the classes as metadata."""
    model = onnx.ModelProto()
    model.CopyFrom(network)
    preprocessing = _build_preprocessing_graph(config.test_transform, network.graph.input[0].name)
    del model.graph.node[:]
    model.graph.node.extend([*preprocessing.nodes, *network.graph.node])
    model.graph.initializer.extend(preprocessing.constants)
    del model.graph.output[:]
    model.graph.output.extend(
        output for output in network.graph.output if output.name in (PROBABILITIES, UNKNOWN)
    )
    shape: list[str | int] = ["batch", "height", "width", 3]
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, shape)
    )
    metadata = {
        "classes": classes,
        "thresholds": confidence.label_thresholds,
        "recall_thresholds": confidence.list_recall_thresholds(len(classes)),
        "size": config.image_size,
    }
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return bytes(model.SerializeToString())


def share_weights(network: onnx.ModelProto, content: bytes) -> None:
    """Make the `network` read its weights from classifier.onnx, so that they are stored once.

    `content` is that file's, as `assemble` made it of this network. Each large tensor's values are
    replaced by their offset and length in it.
    """
    position = 0  # the tensors are stored in their order
    for tensor in network.graph.initializer:
        values = tensor.raw_data
        if len(values) < _SMALLEST_SHARED_BYTES:
            continue
        offset = content.index(values, position)
        position = offset + len(values)
        external_data_helper.set_external_data(tensor, FILE, offset, len(values))
        tensor.ClearField("raw_data")
