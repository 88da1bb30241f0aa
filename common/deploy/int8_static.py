"""INT8 for convolutional networks: every activation is rounded by a range that is measured once."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import quantization

from common.scratch import scratch_folder

FAST_BITS = 7  # such weights are fast on every x86 CPU
_PER_CHANNEL_OPSET = 13  # the first one that has a scale for each channel
_LOG_ERRORS_ONLY = 3


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with batch normalisation folded into its convolutions."""
    with scratch_folder() as scratch:
        folded_file = scratch / "folded.onnx"
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_file)
        options.log_severity_level = _LOG_ERRORS_ONLY
        # Opening the session writes that file.
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        folded = onnx.load(folded_file)
    # ONNX's own operators have the empty domain.
    (standard_opset,) = (entry for entry in folded.opset_import if not entry.domain)
    if standard_opset.version < _PER_CHANNEL_OPSET:
        folded = onnx.version_converter.convert_version(folded, _PER_CHANNEL_OPSET)
    return folded


def _list_nodes_after_convolutions(model: onnx.ModelProto) -> list[str]:
    """Return the names of the heads' nodes: those that neither are a convolution nor lead to one.

    ONNX lists a node before those that read it, so one pass from the end finds them all.
    """
    feeding_tensors: set[str] = set()  # those that lead to a convolution
    names = []
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or feeding_tensors.intersection(node.output):
            feeding_tensors.update(node.input)
        else:
            names.append(node.name)
    return names


def quantise(
    model: onnx.ModelProto,
    images: Iterable[NDArray[np.float32]],
    target: Path,
    bits: int,
    *,
    keep_heads_in_float: bool,
) -> None:
    """Write the model in integers to `target`, with weights of that many `bits`.

    The activations' ranges are measured on the `images`. With `keep_heads_in_float`, the nodes
    after the last convolutions are not quantised.
    """
    folded = _fold_constants(model)
    feeds = ({model.graph.input[0].name: image[None]} for image in images)
    # onnxruntime calls `get_next` for each calibration input, until it gets None.
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    float_nodes = _list_nodes_after_convolutions(folded) if keep_heads_in_float else []
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # onnxruntime would advise the folding done above
    try:
        quantization.quantize_static(
            folded,
            target,
            reader,
            per_channel=True,
            reduce_range=bits == FAST_BITS,  # onnxruntime's word for 7-bit weights
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=float_nodes,
        )
    finally:
        logging.disable(previous_level)
