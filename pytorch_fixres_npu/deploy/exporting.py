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

ONNX, SAFETENSORS = "model.onnx", "model.safetensors"
FILES = [ONNX, SAFETENSORS, standalone.FILE]
TOLERANCE = 1e-3  # of the largest logit
_OF_PROBABILITIES = 0.02  # resizing may round a pixel the other way


def _traced(module: torch.nn.Module, example: torch.Tensor, axes: Any, opset: int) -> bytes:
    """`axes` has those that may vary, of the input and then of each output."""
    content: Any = io.BytesIO()
    first, *outputs = axes
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but takes a fifth of the time and no extra package.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                module,
                (example,),
                content,
                input_names=[first],
                output_names=outputs,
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


def _run(path: Path, inputs: dict[str, Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, inputs)[0]


def _write_plain(config: Config, network: Any, folder: Path, metadata: dict[str, str]) -> None:
    probe = torch.randn(2, 3, config.image_size, config.image_size)
    # timm's models may compute their padding or their positions from the size that is traced.
    sides = {2: "height", 3: "width"} if config.model in ARCHITECTURES else {}
    axes = {"images": {0: "batch", **sides}, "logits": {0: "batch"}}
    (folder / SAFETENSORS).write_bytes(save(networks.weights_of(network), metadata))
    (folder / ONNX).write_bytes(_traced(network, probe[:1], axes, 17))
    expected = network(probe).numpy()
    exports.check_outputs(ONNX, _run(folder / ONNX, {"images": probe.numpy()}), expected, TOLERANCE)
    network.load_state_dict(load_file(folder / SAFETENSORS))
    exports.check_outputs(SAFETENSORS, network(probe).numpy(), expected, TOLERANCE)


def _write_calibrated(
    config: Config, network: Any, folder: Path, classes: list[str], known: Confidence
) -> None:
    noise = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((config.image_size * 3 // 2, config.image_size + 9))
    square = torch.tensor(config.test_transform.view(picture))[None]
    module, file = standalone.Calibrated(config, network, known).eval(), folder / standalone.FILE
    axes = {name: {0: "batch"} for name in (standalone.INPUT, *standalone.OUTPUTS)}
    traced = _traced(module, square, axes, standalone.OPSET)
    file.write_bytes(standalone.completed(traced, config, classes, known))
    found = _run(file, {"pixels": np.stack([np.asarray(picture)] * 2)})
    exports.check_outputs(file.name, found, module(square)[0].numpy(), _OF_PROBABILITIES)
    known.save(folder)


def export(config: Config, source: Weights, classes: list[str], folder: Path) -> None:
    """Write and check an export, in float32 on the CPU so that no card's rounding enters."""
    exports.check_folder(folder, FILES)
    network, known = source.network(config.image_size).eval(), source.confidence
    details = weight_loader.describe(config, classes, networks.weights_of(network))
    if known:
        details["confidence"] = {"file": standalone.FILE, "thresholds": known.label_thresholds}

    @torch.no_grad()
    def write(staging: Path) -> None:
        metadata = {name: json.dumps(details[name]) for name in ("classes", "preprocessing")}
        _write_plain(config, network, staging, metadata)
        if known:
            _write_calibrated(config, network, staging, classes, known)
        seen.carry(source.path, staging)

    exports.save(folder, write, details | pick_data_details(source.manifest))
