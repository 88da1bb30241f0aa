"""Export to a SavedModel and ONNX, each checked. Only here is a split classifier joined."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tensorflow as tf

from common.checkpoints import Checkpoint
from common.data import seen
from common.errors import UsageError
from common.images import predicting
from common.images.sources import pick_data_details
from common.logging import silence_output
from common.run import exports
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import onnx_file, weight_loader
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards

Classify = Callable[[Any], tf.Tensor]  # from pixels to logits
ONNX = "model.onnx"
FILES = ["saved_model.pb", "fingerprint.pb", "variables/variables.index", ONNX]
_LARGEST_ONNX = 2**31 - 2**24  # protobuf's limit, which a very large classifier passes
TOLERANCE = 1e-3  # of the largest logit


def _restored(config: Config, source: Checkpoint) -> tuple[resnet.Backbone, parallel.Classifier]:
    backbone = resnet.in_float32(config)
    classifier = parallel.Classifier(backbone.features, len(source.manifest.classes))
    shards.restore(weight_loader.prefix(source), shards.weight_entries(backbone, classifier))
    return backbone, classifier


def _whole(backbone: resnet.Backbone, classifier: Any) -> tuple[Classify, list[tf.Variable]]:
    variables = [e.variable.value for e in shards.weight_entries(backbone, classifier).values()]
    return lambda images: classifier.logits(backbone(images)), variables


def open_checkpoint(config: Config, source: Checkpoint) -> tuple[Classify, list[tf.Variable]]:
    return _whole(*_restored(config, source))


def open_export(folder: Path) -> Classify:
    with silence_output():
        saved = tf.saved_model.load(str(folder))
    return lambda images: saved.signatures["serving_default"](tf.cast(images, tf.float32))["logits"]


def _write(config: Config, source: Checkpoint, folder: Path) -> None:
    root, network = tf.Module(), _restored(config, source)
    classify, root.weights = _whole(*network)
    signature = [tf.TensorSpec((None, None, None, 3), name="images")]
    serve = tf.function(lambda images: {"logits": classify(images)}, signature, autograph=False)
    try:
        tf.saved_model.save(root, str(folder), signatures=serve)
    except tf.errors.OpError as error:
        raise OSError(error.message.rpartition("; ")[2].partition(" [")[0]) from error
    shape = (2, config.image_size, config.image_size, 3)
    probe = tf.constant(255 * np.random.default_rng(0).random(shape, np.float32))
    expected = classify(probe).numpy()
    exports.check_outputs("the SavedModel", open_export(folder)(probe), expected, TOLERANCE)
    if 4 * sum(weight.shape.num_elements() for weight in root.weights) < _LARGEST_ONNX:
        (folder / ONNX).write_bytes(onnx_file.build(*network, config.image_size))
        session = onnxruntime.InferenceSession(folder / ONNX, providers=["CPUExecutionProvider"])
        (logits,) = session.run(None, {"images": probe.numpy().transpose(0, 3, 1, 2)})
        exports.check_outputs("the ONNX file", logits, expected, TOLERANCE)
    seen.carry(source.folder, folder)


def export(config: Config, source: Checkpoint, folder: Path) -> None:
    """Write and check an export on the CPU, which has room for all classes and rounds least."""
    if weight_loader.is_export(source):
        raise UsageError(f"{source.folder} is an export already. Give its run or a checkpoint.")
    exports.check_folder(folder, FILES)
    manifest = source.manifest
    details = weight_loader.describe(config) | pick_data_details(manifest)
    details["weights_sha256"] = manifest.weights_sha256
    details["classes"] = predicting.find_output_names(config, manifest, len(manifest.classes))
    with silence_output(), tf.device("CPU"):
        exports.save(folder, lambda staging: _write(config, source, staging), details)
