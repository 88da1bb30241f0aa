"""Export to SavedModel and ONNX, each checked by loading it again."""

import logging
from pathlib import Path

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

ONNX, SAVED_MODEL = onnx_engine.FILE, "saved_model.pb"
FILES = [ONNX, SAVED_MODEL, "fingerprint.pb", "variables/variables.index"]
TOLERANCE = 1e-3  # of the largest logit
_CARRIED = ("app", "network", "loss", "weights_sha256", "classes", "label_values")
_IF_THERE = ("plan", "trained_on", "regions", "usual_labels")


def _write(config: Config, source: Weights, folder: Path) -> None:
    root, channels = tf.Module(), len(source.modalities)
    root.network = network = inference.network_of(config, source)  # named as in a checkpoint
    signature = [tf.TensorSpec((None, None, None, None, channels), name="volumes")]
    serve = tf.function(lambda volumes: {"logits": network(volumes)}, signature, autograph=False)
    loaded: dict[str, Forward] = {}
    if config.to != "onnx":
        try:
            tf.saved_model.save(root, str(folder), signatures=serve)
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2].partition(" [")[0]) from error
        saved = tf.saved_model.load(str(folder))
        served = saved.signatures["serving_default"]
        loaded[SAVED_MODEL] = lambda volumes: served(tf.constant(volumes))["logits"]
    if config.to != "savedmodel":
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_function(serve, signature, opset=17)
        (folder / ONNX).write_bytes(model.SerializeToString())
        loaded[ONNX] = onnx_engine.load(folder / ONNX)
    # Sides that differ show swapped axes, and small ones keep the check quick on any grid.
    shape = (2, *np.multiply(config.multiples, (2, 3, 1)), channels)
    probe = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = network(tf.constant(probe)).numpy()
    for name, forward in loaded.items():
        exports.check_outputs(name, forward(probe), expected, TOLERANCE)
    seen.carry(source.folder, folder)


def export(config: Config, source: Weights, folder: Path) -> None:
    """Write and check an export, in float32 on the CPU so that no card's rounding enters."""
    exports.check_folder(folder, FILES)
    chosen = {
        name: settings.to_json_value(getattr(config, name)) for name in config.stored_preprocessing
    }
    details = {name: source.manifest.stored[name] for name in _CARRIED}
    details |= {
        name: source.manifest.stored[name] for name in _IF_THERE if name in source.manifest.stored
    }
    if trained_scans := (source.manifest.held_out or {}).get("trained"):
        # These are digests of whole files. The rest is of names, which could be guessed.
        details["held_out"] = {"trained": trained_scans}
    details["preprocessing"] = source.manifest.preprocessing | chosen
    with silence_output(), tf.device("CPU"):
        exports.save(folder, lambda staging: _write(config, source, staging), details)
