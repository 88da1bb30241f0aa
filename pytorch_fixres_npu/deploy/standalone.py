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
INPUT, OUTPUTS = "square", ["probabilities", "unknown"]
OPSET = 18  # from which on Resize antialiases


class Calibrated(torch.nn.Module):
    """All but the resizing, which PyTorch cannot export with antialiasing."""

    def __init__(self, config: Config, network: torch.nn.Module, known: Confidence) -> None:
        super().__init__()
        self.model, self.network, self.known = config.model, network, known
        self.normalise = Augment(torch.contiguous_format, config.mean, config.std)

    def forward(self, square: torch.Tensor) -> tuple[Any, Any]:
        with networks.recording_features(self.model, self.network) as latest:
            return self.known.answers(self.network(self.normalise(square)), latest())


def _resizing(transform: Transform) -> Graph:
    """Return the steps of `Transform.view`. With these attributes, Resize computes as Pillow."""
    graph, side = Graph(), transform.size
    node, whole = graph.node, lambda *values: graph.constant(values, np.int64)
    sizes = whole(side, side)
    if transform.crop != WHOLE:
        own = node("Shape", "pixels", start=1, end=3)
        sizes = node("Div", node("Mul", own, whole(transform.resize_to)), node("ReduceMin", own))
    mode = "cubic" if transform.filter == "bicubic" else "linear"
    as_pillow: Any = {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
    batch = node("Shape", "pixels", end=1)
    shape = node("Concat", batch, whole(3), sizes, axis=0)
    planes = node("Transpose", "pixels", perm=[0, 3, 1, 2])
    resized = node("Resize", planes, "", "", shape, mode=mode, **as_pillow)
    margins = node("Cast", node("Sub", sizes, whole(side)), to=onnx.TensorProto.FLOAT)
    halves = node("Round", node("Div", margins, graph.constant(2)))
    starts = node("Cast", halves, to=onnx.TensorProto.INT64)
    cut = node("Slice", resized, starts, node("Add", starts, whole(side)), whole(2, 3))
    node("Transpose", cut, perm=[0, 2, 3, 1], name=INPUT)
    return graph


def completed(traced: bytes, config: Config, classes: list[str], known: Confidence) -> bytes:
    """Put the resizing before a traced `Calibrated`, and the names into its metadata."""
    model, first = onnx.load_from_string(traced), _resizing(config.test_transform)
    nodes = [*first.nodes, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(first.constants)
    shape: list[str | int] = ["batch", "height", "width", 3]
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, shape)
    )
    facts = {"classes": classes, "thresholds": known.label_thresholds, "size": config.image_size}
    helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    return bytes(model.SerializeToString())
