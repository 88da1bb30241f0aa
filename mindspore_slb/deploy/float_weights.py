"""Float ResNets from outside this app, under its names: the hub's, and other apps' exports."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from common.deploy.classifier import Classifier
from common.errors import UsageError
from common.images.tuning.pretrained import read_safetensors
from mindspore_slb.config import STATISTICS
from mindspore_slb.modeling.quant_types import Arrays
from mindspore_slb.packed.slb_file import BN_EPSILON
from mindspore_slb.packed.slb_graph import FloatGraph

_BN = {"weight": "gamma", "bias": "beta"}
_BN |= {"running_mean": "moving_mean", "running_var": "moving_variance"}
_KERNEL_RMS = 0.1  # about that of timm's weights, for which the learning rate is meant


def from_torchvision(path: Path) -> Arrays:
    arrays, renamed = read_safetensors(path), {}
    places = {".".join(name.split(".")[:2]) for name in arrays if name.startswith("layer")}
    ordered = sorted(places, key=lambda place: (place[:6], len(place), place))
    for name, values in arrays.items():
        layer, _, part = name.rpartition(".")
        if (place := ".".join(name.split(".")[:2])) in places:
            layer = f"blocks.{ordered.index(place)}{layer.removeprefix(place)}"
        part = _BN.get(part, part) if values.ndim == 1 and layer != "fc" else part
        layer = "end_point" if layer == "fc" else layer.replace("downsample", "shortcut")
        renamed[f"{layer}.{part}"] = values.astype(np.float32)
    return renamed


def _unit(conv: str, bn: str, kernel: Any, bias: Any) -> Arrays:
    """Split a folded convolution again. The statistics are neutral, since its own are lost."""
    gain = np.sqrt(np.square(kernel).mean((1, 2, 3))) / _KERNEL_RMS + 1e-20
    arrays = {f"{conv}.weight": kernel / gain[:, None, None, None], f"{bn}.gamma": gain}
    arrays |= {f"{bn}.beta": bias, f"{bn}.moving_mean": np.zeros(len(gain))}
    return arrays | {f"{bn}.moving_variance": np.full(len(gain), 1 - BN_EPSILON)}


def _shortcuts(graph: onnx.GraphProto, tensors: dict[str, onnx.TensorProto]) -> set[str]:
    """Of two convolutions with one input, the shortcut has the smaller kernel or more outputs."""
    by_input = defaultdict(list)
    for node in (node for node in graph.node if node.op_type == "Conv"):
        outputs, *_, size = tensors[node.input[1]].dims
        by_input[node.input[0]].append((size, -outputs, node.output[0]))
    return {min(pair)[2] for pair in by_input.values() if len(pair) == 2}


def _from_onnx(graph: onnx.GraphProto) -> Arrays:
    """Read the layers in their order. A block ends with the sum of two activations."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    shortcuts, arrays = _shortcuts(graph, tensors), Arrays()
    block, number = -1, 0
    for node in graph.node:
        own = [onnx.numpy_helper.to_array(tensors[name]) for name in node.input if name in tensors]
        if node.op_type == "Conv":
            if block < 0:
                conv, bn, block, own[0] = "conv1", "bn1", 0, own[0][:, :3]
            elif node.output[0] in shortcuts:
                conv, bn = f"blocks.{block}.shortcut.0", f"blocks.{block}.shortcut.1"
            else:
                number += 1
                conv, bn = f"blocks.{block}.conv{number}", f"blocks.{block}.bn{number}"
            arrays |= _unit(conv, bn, own[0], own[1] if len(own) > 1 else np.zeros(len(own[0])))
            kernel = own[0]
        elif node.op_type == "BatchNormalization":
            arrays[f"{conv}.weight"] = kernel
            arrays |= {f"{bn}.{part}": v for part, v in zip(_BN.values(), own, strict=True)}
        elif node.op_type == "Add" and not own:
            block, number = block + 1, 0
        elif node.op_type in ("Gemm", "MatMul", "Add"):
            for values in own:
                part = "weight" if values.ndim == 2 else "bias"
                arrays[f"end_point.{part}"] = values.T if node.op_type == "MatMul" else values
    return {name: np.ascontiguousarray(values, np.float32) for name, values in arrays.items()}


def from_export(folder: Path) -> tuple[Arrays, Classifier]:
    """Return the weights in an export's float ONNX file, and that export."""
    export = Classifier(folder, int8=False, quick_start=True)
    return _from_onnx(onnx.load(export.file).graph), export


def check_same_outputs(weights: Arrays, export: Classifier) -> None:
    """Strides, padding and normalisation are not in the weights, so only the outputs show them."""
    noise = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((256, 256))
    mean, std = ([255 * value for value in values] for values in STATISTICS["imagenet"])
    images = replace(export.inference, mean=mean, std=std, channels=3, layout="NCHW").tensor(
        picture
    )
    model = FloatGraph(weights).build().SerializeToString()
    session = onnxruntime.InferenceSession(model, None, ["CPUExecutionProvider"])
    ours, theirs = session.run(None, {"images": images[None]})[0], export.logits(picture)
    if not np.abs(ours - theirs).max() <= 1e-3 * max(1, np.abs(theirs).max()):
        raise UsageError(
            f"{export.file} is not a ResNet in torchvision's form with ImageNet's mean and "
            "deviation. Train it so (in EPL, with --resnet-version torchvision), or give others."
        )
