"""Export to ONNX and safetensors, each checked by loading it again.

A *calibrated* network, whose weights have a `confidence`, also gets classifier.onnx. That file
stands alone: it goes from raw pixels to probabilities, and says if an image is unknown.
"""

import io
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image
from safetensors.torch import load_file, save

from common.data import seen
from common.deploy.inference import HEAT_MAP, PROBABILITIES, UNKNOWN
from common.errors import RunError
from common.images.sources import pick_data_details
from common.run import exports
from pytorch_fixres_npu.config import ARCHITECTURES, Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.deploy import standalone, weight_loader
from pytorch_fixres_npu.deploy.outputs import NetworkOutputs
from pytorch_fixres_npu.deploy.stored_parts import BackbonePart
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.networks import StateDict

ONNX = "model.onnx"
SAFETENSORS = "model.safetensors"
FILES = [ONNX, SAFETENSORS, standalone.FILE]
TOLERANCE = 1e-3  # of the largest logit
_PROBABILITY_TOLERANCE = 0.02  # resizing may round a pixel the other way
_OPSET = 17
_INPUT = "images"


def _trace_to_onnx(config: Config, network: NetworkOutputs, example: torch.Tensor) -> bytes:
    """Return the content of an ONNX file from normalised images to all the network's outputs."""
    axes = {name: {0: "batch"} for name in (_INPUT, *network.names)}
    # timm's models and the heads may compute padding, positions or grids from the traced size.
    if config.model in ARCHITECTURES and HEAT_MAP not in network.names:
        axes[_INPUT] |= {2: "height", 3: "width"}
    content: Any = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but takes a fifth of the time and no extra package.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                network,
                (example,),
                content,
                input_names=[_INPUT],
                output_names=network.names,
                dynamic_axes=axes,
                opset_version=standalone.OPSET if network.confidence else _OPSET,
                dynamo=False,
            )
        except RuntimeError as error:
            cause = str(error).partition("\n")[0][:200]
            raise RunError(
                f"this model has no ONNX form ({cause}). eval and predict take its checkpoints."
            ) from error
    return bytes(content.getbuffer())


def _run_onnx(path: Path, inputs: dict[str, Any]) -> Any:
    """Return the outputs of an ONNX file, in onnxruntime on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # The session runs once, so neither reordering the weights nor waiting for more work pays.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, inputs)


def _write_safetensors(path: Path, weights: StateDict, metadata: dict[str, str]) -> None:
    """Write the weights, and check that they read back the same."""
    path.write_bytes(save(dict(weights), metadata))
    stored = load_file(path)
    if not all(tensor.equal(stored[name]) for name, tensor in weights.items()):
        raise RunError(f"{path.name} differs from the network, so the export was not kept.")


def _draw_test_images(side: int) -> list[Image.Image]:
    """Return two images of smooth noise, larger than `side` and not square, so they are resized."""
    noise = np.random.default_rng(0).integers(256, size=(2, 9, 12, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((side * 3 // 2, side + 9)) for pixels in noise]


def _write_onnx(
    config: Config, source: Weights, network: NetworkOutputs, classes: list[str], folder: Path
) -> None:
    """Write model.onnx and a calibrated network's classifier.onnx, and check both on two images."""
    images = _draw_test_images(config.image_size)
    views = torch.tensor(np.stack([config.test_transform.view(image) for image in images]))
    inputs = Augment(torch.contiguous_format, config.mean, config.std)(views)
    # Tracing one image and checking two shows that the batch size may vary.
    content = _trace_to_onnx(config, network, inputs[:1])
    if source.confidence:
        model = onnx.load_from_string(content)
        standalone_content = standalone.assemble(model, config, classes, source.confidence)
        (folder / standalone.FILE).write_bytes(standalone_content)
        standalone.share_weights(model, standalone_content)  # model.onnx reads them from there
        content = model.SerializeToString()
    (folder / ONNX).write_bytes(content)

    expected = dict(zip(network.names, network(inputs), strict=True))
    outputs = _run_onnx(folder / ONNX, {_INPUT: inputs.numpy()})
    for name, output in zip(network.names, outputs, strict=True):
        if name not in (PROBABILITIES, UNKNOWN):  # rounding may flip whether an image is unknown
            exports.check_outputs(ONNX, output, expected[name].numpy(), TOLERANCE)
    if source.confidence:
        pixels = np.stack([np.asarray(image) for image in images])
        probabilities, _is_unknown = _run_onnx(folder / standalone.FILE, {standalone.INPUT: pixels})
        exports.check_outputs(
            standalone.FILE, probabilities, expected[PROBABILITIES].numpy(), _PROBABILITY_TOLERANCE
        )


def export(config: Config, source: Weights, classes: list[str], folder: Path) -> None:
    """Write and check an export, in float32 on the CPU so that no GPU's rounding enters."""
    exports.check_folder(folder, FILES)
    network = source.build_network(config.image_size)
    confidence = source.confidence
    outputs = NetworkOutputs(config.model, network, confidence).eval()
    weights = networks.copy_weights(network)
    manifest = weight_loader.describe(config, classes, weights)
    metadata = {name: json.dumps(manifest[name]) for name in ("classes", "preprocessing")}
    if confidence:
        manifest["confidence"] = {
            "file": standalone.FILE,
            "thresholds": confidence.label_thresholds,
            "recall_thresholds": confidence.list_recall_thresholds(len(classes)),
            "holds_weights": True,
        }
    if confidence and source.manifest:
        manifest |= asdict(source.manifest.read_part(BackbonePart))

    @torch.no_grad()
    def write(staging: Path) -> None:
        _write_safetensors(staging / SAFETENSORS, weights, metadata)
        _write_onnx(config, source, outputs, classes, staging)
        if confidence:
            confidence.save(staging)
        seen.carry(source.path, staging)  # copies the record of the images that were trained on

    exports.save(folder, write, manifest | pick_data_details(source.manifest))
