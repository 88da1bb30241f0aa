"""Export to SavedModel and ONNX, each checked by loading it again.

`whole_labels` are the labels of which a prediction keeps only the largest connected component.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import settings
from common.data import seen
from common.logging import silence_output
from common.run import exports
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import inference, onnx_engine
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.imaging.predictor import Forward

ONNX = onnx_engine.FILE
SAVED_MODEL = "saved_model.pb"
FILES = [ONNX, SAVED_MODEL, "fingerprint.pb", "variables/variables.index"]
TOLERANCE = 1e-3  # of the largest logit
_ONNX_OPSET = 17


def _build_serving_function(network: tf.Module, channels: int) -> Any:
    """Return the network as a tf.function from `volumes` of any size to `logits`."""
    signature = [tf.TensorSpec((None, None, None, None, channels), name="volumes")]
    return tf.function(lambda volumes: {"logits": network(volumes)}, signature, autograph=False)


def _write_saved_model(network: tf.Module, channels: int, folder: Path) -> Any:
    """Write a SavedModel, and return it as it loads again."""
    serve = _build_serving_function(network, channels)
    root = tf.Module()
    root.network = network  # under the name that it has in a checkpoint
    try:
        tf.saved_model.save(root, str(folder), signatures=serve)
    except tf.errors.OpError as error:
        raise inference.to_os_error(error) from error
    return tf.saved_model.load(str(folder))


def write_onnx(network: tf.Module, channels: int, file: Path) -> None:
    """Write a network that takes that many `channels` as an ONNX file."""
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    serve = _build_serving_function(network, channels)
    model, _ = tf2onnx.convert.from_function(serve, serve.input_signature, opset=_ONNX_OPSET)
    file.write_bytes(model.SerializeToString())


def _write_and_check(config: Config, source: Weights, folder: Path) -> None:
    """Write the formats of --to, and compare each one's logits with the network's."""
    channels = len(source.modalities)
    network = inference.load_network(config, source)
    reloaded: dict[str, Forward] = {}
    if config.to != "onnx":
        saved_model = _write_saved_model(network, channels, folder)  # it owns the variables
        served = saved_model.signatures["serving_default"]
        reloaded[SAVED_MODEL] = lambda volumes: served(tf.constant(volumes))["logits"]
    if config.to != "savedmodel":
        write_onnx(network, channels, folder / ONNX)
        reloaded[ONNX] = onnx_engine.load_in_onnxruntime(folder / ONNX)
    # Sides that differ show swapped axes, and small ones keep the check quick on any grid.
    # The batch has two volumes. Each side must be a multiple of the network's total stride.
    shape = (2, *np.multiply(config.multiples, (2, 3, 1)), channels)
    volumes = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = network(tf.constant(volumes)).numpy()
    for name, forward in reloaded.items():
        exports.check_outputs(name, forward(volumes), expected, TOLERANCE)
    # Copy the record of which cases trained the weights, so that eval can leave those out.
    seen.carry(source.folder, folder)


def _build_manifest(config: Config, source: Weights, whole_labels: Sequence[int]) -> dict[str, Any]:
    """Return what an export keeps of its source's manifest, with `config`'s preprocessing."""
    # `record` has the manifest's keys that only V-Net writes.
    record = source.record
    manifest: dict[str, Any] = {
        "app": source.manifest.app,
        "network": source.manifest.network,
        "loss": record.loss,
        "weights_sha256": source.manifest.weights_sha256,
        **source.labels.to_manifest(),
    }
    optional = {
        "plan": record.plan,
        "trained_on": record.trained_on,
        "usual_labels": record.usual_labels,
    }
    manifest |= {key: value for key, value in optional.items() if value is not None}
    if record.held_out and record.held_out.trained:
        # These are digests of whole files. The rest is of names, which could be guessed.
        manifest["held_out"] = {"trained": record.held_out.trained}
    preprocessing = dict(source.manifest.preprocessing)
    preprocessing |= settings.pick(settings.to_dict(config), config.stored_preprocessing)
    if config.uses_patches:
        preprocessing["whole_labels"] = list(whole_labels) or None
    manifest["preprocessing"] = preprocessing
    return manifest


def export(config: Config, source: Weights, whole_labels: Sequence[int], folder: Path) -> None:
    """Write and check an export, in float32 on the CPU so that no GPU's rounding enters."""
    exports.check_folder(folder, FILES)
    manifest = _build_manifest(config, source, whole_labels)
    with silence_output(), tf.device("CPU"):
        exports.save(folder, lambda staging: _write_and_check(config, source, staging), manifest)
