"""classifier.onnx: from 8-bit pixels of any size to calibrated probabilities, in one file."""

import json
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from common.deploy.onnx_graph import Graph
from common.images.transform import WHOLE, Transform
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.confidence import Confidence

FILE = "classifier.onnx"
SQUARE = "square"  # the resized and cropped pixels, which the traced part takes
OUTPUTS = ["probabilities", "unknown"]
OPSET = 18  # the first in which Resize antialiases
# With these attributes, ONNX's Resize computes as Pillow does.
_AS_PILLOW: dict[str, Any] = {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}


class CalibratedNetwork(torch.nn.Module):
    """The part of the file that is traced. PyTorch cannot export resizing with antialiasing."""

    def __init__(self, config: Config, network: torch.nn.Module, confidence: Confidence) -> None:
        super().__init__()
        self.architecture = config.model
        self.network = network
        self.confidence = confidence
        self.normalise = Augment(torch.contiguous_format, config.mean, config.std)

    def forward(self, square: torch.Tensor) -> tuple[Any, Any]:
        """Return the probabilities of uint8 N x S x S x 3, and whether each image is unknown."""
        with networks.record_features(self.architecture, self.network) as get_features:
            logits = self.network(self.normalise(square))
            return self.confidence.predict(logits, get_features())


def _build_resizing_graph(transform: Transform) -> Graph:
    """Return ONNX nodes that resize the input "pixels", N x H x W x 3, and crop it to SQUARE."""
    graph = Graph()
    node = graph.node
    side = transform.size

    def add_integers(*values: float) -> Any:
        return graph.constant(values, np.int64)

    # The height and width to resize to: the square's, or those that give the shorter side its size.
    new_sides = add_integers(side, side)
    if transform.crop != WHOLE:
        input_sides = node("Shape", "pixels", start=1, end=3)
        enlarged_sides = node("Mul", input_sides, add_integers(transform.resize_to))
        new_sides = node("Div", enlarged_sides, node("ReduceMin", input_sides))

    batch_size = node("Shape", "pixels", end=1)
    new_shape = node("Concat", batch_size, add_integers(3), new_sides, axis=0)
    channels_first = node("Transpose", "pixels", perm=[0, 3, 1, 2])
    mode = "cubic" if transform.filter == "bicubic" else "linear"
    resized = node("Resize", channels_first, "", "", new_shape, mode=mode, **_AS_PILLOW)

    excess = node("Cast", node("Sub", new_sides, add_integers(side)), to=onnx.TensorProto.FLOAT)
    margins = node("Round", node("Div", excess, graph.constant(2)))
    starts = node("Cast", margins, to=onnx.TensorProto.INT64)
    ends = node("Add", starts, add_integers(side))
    centre = node("Slice", resized, starts, ends, add_integers(2, 3))
    node("Transpose", centre, perm=[0, 2, 3, 1], name=SQUARE)
    return graph


def assemble(traced: bytes, config: Config, classes: list[str], confidence: Confidence) -> bytes:
    """Put the resizing before a traced `CalibratedNetwork`, and the classes into its metadata."""
    model = onnx.load_from_string(traced)
    resizing = _build_resizing_graph(config.test_transform)
    nodes = [*resizing.nodes, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(resizing.constants)
    shape: list[str | int] = ["batch", "height", "width", 3]
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, shape)
    )
    metadata = {
        "classes": classes,
        "thresholds": confidence.label_thresholds,
        "recall_thresholds": confidence.list_recall_thresholds(len(classes)),
        "size": config.image_size,
    }
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return bytes(model.SerializeToString())
