"""Float ResNets from outside this app, under its names: the hub's, and other apps' exports."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from PIL import Image

from common.deploy.classifier import Classifier
from common.errors import UsageError
from common.images.tuning.pretrained import read_safetensors
from mindspore_slb.config import NORMALISATIONS
from mindspore_slb.packed.slb_graph import FloatGraph
from mindspore_slb.packed.structure import BN_EPSILON, Arrays, ConvBn

# MindSpore's names for PyTorch's, in the order of the inputs of ONNX's BatchNormalization.
_BN_PARAMETERS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_KERNEL_RMS = 0.1  # about that of timm's weights, for which the learning rate is meant
_MIN_GAIN = 1e-20  # of a channel whose weights are all zero
_TOLERANCE = 1e-3  # of the largest logit


def read_torchvision_file(path: Path) -> Arrays:
    """Return the weights in a safetensors file that has torchvision's names.

    They are renamed for this app. The blocks are numbered through all stages, so ResNet-18's
    "layer2.0.bn1.weight" becomes "blocks.2.bn1.gamma". The classifier "fc" becomes "end_point".
    """
    arrays = read_safetensors(path)
    blocks = _list_torchvision_blocks(arrays)
    renamed = {}
    for name, values in arrays.items():
        layer, _, parameter = name.rpartition(".")
        block = _get_block_name(name)
        if block in blocks:
            layer = f"blocks.{blocks.index(block)}{layer.removeprefix(block)}"
        if layer == "fc":
            layer = "end_point"
        elif values.ndim == 1:  # of batch normalisation
            parameter = _BN_PARAMETERS.get(parameter, parameter)
        layer = layer.replace("downsample", "shortcut")
        renamed[f"{layer}.{parameter}"] = values.astype(np.float32)
    return renamed


def _get_block_name(name: str) -> str:
    """Return the first two parts of a name, such as "layer2.0" of "layer2.0.conv1.weight"."""
    return ".".join(name.split(".")[:2])


def _list_torchvision_blocks(arrays: Arrays) -> list[str]:
    """Return the names of the residual blocks, from the first to the last."""

    def get_position(block: str) -> tuple[str, int, str]:
        stage, _, number = block.partition(".")
        return stage, len(number), number  # so that 10 comes after 9

    blocks = {_get_block_name(name) for name in arrays if name.startswith("layer")}
    return sorted(blocks, key=get_position)


def read_export(folder: Path) -> tuple[Arrays, Classifier]:
    """Return the weights in an export's float ONNX file, and that export."""
    export = Classifier(folder, int8=False, quick_start=True)
    return _OnnxReader(onnx.load(export.file).graph).read(), export


class _OnnxReader:
    """Finds a ResNet's weights in an ONNX graph by the order of its nodes, whatever their names.

    The first convolution is the stem, and a block ends with the sum of two activations. A
    convolution's batch normalisation is the next node, or has been folded into it.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                self.constants[node.output[0]] = node.attribute[0].t
        self.shortcut_outputs = self._find_shortcut_outputs()
        self.arrays: Arrays = {}
        self.block_index = 0
        self.convolutions_in_branch = 0  # so far, in the current block

    def read(self) -> Arrays:
        """Walk through the graph, and return its weights under this app's names."""
        for node in self.graph.node:
            constants = [
                onnx.numpy_helper.to_array(self.constants[name])
                for name in node.input
                if name in self.constants
            ]
            if node.op_type == "Conv":
                self._read_convolution(node, constants)
            elif node.op_type == "BatchNormalization":
                self._read_batch_norm(constants)
            elif node.op_type == "Add" and not constants:  # the sum that ends a block
                self.block_index += 1
                self.convolutions_in_branch = 0
            elif node.op_type in ("Gemm", "MatMul", "Add"):
                self._read_classifier(node, constants)
            if self.graph.output[0].name in node.output:  # later nodes only judge the logits
                break
        return {
            name: np.ascontiguousarray(values, np.float32) for name, values in self.arrays.items()
        }

    def _read_convolution(self, node: onnx.NodeProto, constants: list[NDArray[Any]]) -> None:
        """Read a convolution as if its batch normalisation were folded into it."""
        kernel = constants[0]
        bias = constants[1] if len(constants) > 1 else np.zeros(len(kernel))
        block = f"blocks.{self.block_index}"
        # The first convolution is the stem.
        if "conv1.weight" not in self.arrays:
            layer = ConvBn("conv1", "bn1")
            kernel = kernel[:, :3]  # an app may pad its input with a fourth channel of zeros
        elif node.output[0] in self.shortcut_outputs:
            layer = ConvBn(f"{block}.shortcut.0", f"{block}.shortcut.1")
        else:
            self.convolutions_in_branch += 1
            number = self.convolutions_in_branch
            layer = ConvBn(f"{block}.conv{number}", f"{block}.bn{number}")
        self.arrays |= _unfold_batch_norm(layer, kernel, bias)
        self.last_layer = layer
        self.last_kernel = kernel

    def _read_batch_norm(self, constants: list[NDArray[Any]]) -> None:
        """Replace what was made up for the last convolution, which turns out not to be folded."""
        self.arrays[f"{self.last_layer.conv}.weight"] = self.last_kernel
        for parameter, values in zip(_BN_PARAMETERS.values(), constants, strict=True):
            self.arrays[f"{self.last_layer.bn}.{parameter}"] = values

    def _read_classifier(self, node: onnx.NodeProto, constants: list[NDArray[Any]]) -> None:
        """Read a Gemm node, or one of the MatMul and the Add that stand for it."""
        # MatMul holds the weight as [features, classes], and this app as [classes, features].
        for values in constants:
            parameter = "weight" if values.ndim == 2 else "bias"
            self.arrays[f"end_point.{parameter}"] = values.T if node.op_type == "MatMul" else values

    def _find_shortcut_outputs(self) -> set[str]:
        """Return the names of the outputs of the shortcuts' convolutions.

        Of two convolutions with one input, the shortcut has the smaller kernel or more outputs.
        """

        def rank_as_shortcut(node: onnx.NodeProto) -> tuple[int, int]:
            """Return a sort key by which the likelier shortcut comes first."""
            kernel_shape = self.constants[node.input[1]].dims  # [outputs, inputs, height, width]
            return kernel_shape[-1], -kernel_shape[0]

        convolutions_by_input = defaultdict(list)
        for node in self.graph.node:
            if node.op_type == "Conv":
                convolutions_by_input[node.input[0]].append(node)
        pairs = [nodes for nodes in convolutions_by_input.values() if len(nodes) == 2]
        return {min(pair, key=rank_as_shortcut).output[0] for pair in pairs}


def _unfold_batch_norm(layer: ConvBn, kernel: NDArray[Any], bias: NDArray[Any]) -> Arrays:
    """Split a folded convolution into one of the usual size and a batch normalisation.

    The true moving statistics are lost, so it gets a mean and a variance that change nothing.
    """
    # For each output channel, its kernel's root mean square over the usual one.
    gain = np.sqrt(np.square(kernel).mean((1, 2, 3))) / _KERNEL_RMS + _MIN_GAIN
    return {
        f"{layer.conv}.weight": kernel / gain[:, None, None, None],
        f"{layer.bn}.gamma": gain,
        f"{layer.bn}.beta": bias,
        f"{layer.bn}.moving_mean": np.zeros(len(gain)),
        f"{layer.bn}.moving_variance": np.full(len(gain), 1 - BN_EPSILON),
    }


def check_same_outputs(weights: Arrays, export: Classifier) -> None:
    """Refuse an export unless this app's ResNet, with its `weights`, gives the same logits.

    Strides, padding and normalisation are not in the weights, so only the outputs show them.
    """
    noise = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((256, 256))  # smooth, as real images are
    mean = [255 * value for value in NORMALISATIONS["imagenet"].mean]
    std = [255 * value for value in NORMALISATIONS["imagenet"].std]
    our_inference = replace(export.inference, mean=mean, std=std, channels=3, layout="NCHW")
    model = FloatGraph(weights).build().SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    our_logits = session.run(None, {"images": our_inference.tensor(image)[None]})[0]
    export_logits = export.logits(image)
    allowed_error = _TOLERANCE * max(1, np.abs(export_logits).max())
    is_close = np.abs(our_logits - export_logits).max() <= allowed_error  # False for a NaN
    if not is_close:
        raise UsageError(
            f"{export.file} is not a ResNet in torchvision's form with ImageNet's mean and "
            "deviation. Train it so (in EPL, with --resnet-version torchvision), or give others."
        )
