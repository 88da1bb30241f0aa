"""Export to ONNX and safetensors, each checked by loading it again."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from common import checkpoints
from common.data import seen
from common.images.sources import origin_of
from common.run.weights import check_export
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.modeling import resnet

ONNX, SAFETENSORS = "model.onnx", "model.safetensors"
TOLERANCE = 1e-3  # of the largest logit


def _onnx(network: torch.nn.Module, example: torch.Tensor) -> bytes:
    content: Any = io.BytesIO()
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, "logits": {0: "batch"}}
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but takes a fifth of the time and no extra package.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            network,
            (example,),
            content,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return bytes(content.getbuffer())


def _check(folder: Path, source: Weights, network: torch.nn.Module, probe: torch.Tensor) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / ONNX, providers=["CPUExecutionProvider"])
    weights = load_file(folder / SAFETENSORS)
    reloaded = resnet.create(source.architecture, source.outputs, weights=weights).eval()
    with torch.no_grad():
        expected = network(probe).numpy()
        found = {SAFETENSORS: reloaded(probe).numpy()}
    found[ONNX] = session.run(None, {"images": probe.numpy()})[0]
    for name, logits in found.items():
        check_export(name, logits, expected, TOLERANCE)


def export(config: Config, source: Weights, classes: list[str], folder: Path) -> None:
    """Write and check an export, in float32 on the CPU so that no card's rounding enters."""
    checkpoints.check_export_folder(folder, [ONNX, SAFETENSORS])
    details = weight_loader.describe(config, classes, source.weights)
    network = source.network().eval()
    probe = torch.randn(2, 3, config.image_size, config.image_size)

    def write(staging: Path) -> None:
        metadata = {name: json.dumps(details[name]) for name in ("classes", "preprocessing")}
        (staging / SAFETENSORS).write_bytes(save(resnet.weights_of(network), metadata))
        (staging / ONNX).write_bytes(_onnx(network, probe[:1]))
        _check(staging, source, network, probe)
        seen.carry(source.path, staging)

    checkpoints.save_export(folder, write, details | origin_of(source.manifest))
