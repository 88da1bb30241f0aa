"""Export to ONNX and safetensors, each checked by loading it again."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save

from common.data import seen
from common.errors import RunError
from common.images.sources import pick_data_details
from common.run import exports
from pytorch_fixres_npu.config import ARCHITECTURES, Config
from pytorch_fixres_npu.deploy import standalone, weight_loader
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.confidence import Confidence

ONNX = "model.onnx"
SAFETENSORS = "model.safetensors"
FILES = [ONNX, SAFETENSORS, standalone.FILE]
TOLERANCE = 1e-3  # of the largest logit
_PROBABILITY_TOLERANCE = 0.02  # resizing may round a pixel the other way
_OPSET = 17


def _trace_to_onnx(module: torch.nn.Module, example: torch.Tensor, axes: Any, opset: int) -> bytes:
    """Return the content of the module's ONNX file.

    `axes` names the input and then each output, each with those of its axes that may vary.
    """
    content: Any = io.BytesIO()
    input_name, *output_names = axes
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but takes a fifth of the time and no extra package.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                module,
                (example,),
                content,
                input_names=[input_name],
                output_names=output_names,
                dynamic_axes=axes,
                opset_version=opset,
                dynamo=False,
            )
        except RuntimeError as error:
            cause = str(error).partition("\n")[0][:200]
            raise RunError(
                f"this model has no ONNX form ({cause}). eval and predict take its checkpoints."
            ) from error
    return bytes(content.getbuffer())


def _run_onnx(path: Path, inputs: dict[str, Any]) -> Any:
    """Return the first output of an ONNX file, in onnxruntime on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, inputs)[0]


def _write_plain(config: Config, network: Any, folder: Path, metadata: dict[str, str]) -> None:
    """Write the network from normalised images to logits in both formats, and check each."""
    images = torch.randn(2, 3, config.image_size, config.image_size)
    input_axes = {0: "batch"}
    # timm's models may compute their padding or their positions from the size that is traced.
    if config.model in ARCHITECTURES:
        input_axes |= {2: "height", 3: "width"}
    axes = {"images": input_axes, "logits": {0: "batch"}}
    (folder / SAFETENSORS).write_bytes(save(networks.copy_weights(network), metadata))
    # Tracing one image and checking two shows that the batch size may vary.
    (folder / ONNX).write_bytes(_trace_to_onnx(network, images[:1], axes, _OPSET))

    expected = network(images).numpy()
    onnx_logits = _run_onnx(folder / ONNX, {"images": images.numpy()})
    exports.check_outputs(ONNX, onnx_logits, expected, TOLERANCE)
    network.load_state_dict(load_file(folder / SAFETENSORS))
    exports.check_outputs(SAFETENSORS, network(images).numpy(), expected, TOLERANCE)


def _draw_test_image(side: int) -> Image.Image:
    """Return smooth noise that is larger than `side` and not square, so it must be resized."""
    noise = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((side * 3 // 2, side + 9))


def _write_calibrated(
    config: Config, network: Any, folder: Path, classes: list[str], confidence: Confidence
) -> None:
    """Write the file that takes pixels of any size, and check it against Pillow and PyTorch."""
    image = _draw_test_image(config.image_size)
    square = torch.tensor(config.test_transform.view(image))[None]
    module = standalone.CalibratedNetwork(config, network, confidence).eval()
    axes = {name: {0: "batch"} for name in (standalone.SQUARE, *standalone.OUTPUTS)}
    traced = _trace_to_onnx(module, square, axes, standalone.OPSET)
    file = folder / standalone.FILE
    file.write_bytes(standalone.assemble(traced, config, classes, confidence))

    probabilities = _run_onnx(file, {"pixels": np.stack([np.asarray(image)] * 2)})
    expected, _is_unknown = module(square)
    exports.check_outputs(file.name, probabilities, expected.numpy(), _PROBABILITY_TOLERANCE)
    confidence.save(folder)


def export(config: Config, source: Weights, classes: list[str], folder: Path) -> None:
    """Write and check an export, in float32 on the CPU so that no GPU's rounding enters."""
    exports.check_folder(folder, FILES)
    network = source.build_network(config.image_size).eval()
    confidence = source.confidence
    manifest = weight_loader.describe(config, classes, networks.copy_weights(network))
    metadata = {name: json.dumps(manifest[name]) for name in ("classes", "preprocessing")}
    if confidence:
        manifest["confidence"] = {
            "file": standalone.FILE,
            "thresholds": confidence.label_thresholds,
            "recall_thresholds": confidence.list_recall_thresholds(len(classes)),
        }

    @torch.no_grad()
    def write(staging: Path) -> None:
        _write_plain(config, network, staging, metadata)
        if confidence:
            _write_calibrated(config, network, staging, classes, confidence)
        seen.carry(source.path, staging)

    exports.save(folder, write, manifest | pick_data_details(source.manifest))
