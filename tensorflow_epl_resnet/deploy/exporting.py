"""Export to a SavedModel and ONNX, each checked.

A classifier whose classes were split between the workers in training is whole here.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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
from tensorflow_epl_resnet.deploy import onnx_file, weight_loader, write_errors
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards

LogitsFunction = Callable[[Any], tf.Tensor]  # takes NHWC pixels of 0 to 255
ONNX_FILE = "model.onnx"
FILES = ["saved_model.pb", "fingerprint.pb", "variables/variables.index", ONNX_FILE]
_MAX_ONNX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, less some room for the graph
_TOLERANCE = 1e-3  # as a share of the largest logit


class _Network(NamedTuple):
    """The whole network in float32, with all classes."""

    backbone: resnet.Backbone
    classifier: parallel.Classifier

    def compute_logits(self, images: Any) -> tf.Tensor:
        return self.classifier.compute_logits(self.backbone(images))

    def list_variables(self) -> list[tf.Variable]:
        # Each entry has a Keras variable, whose `value` is TensorFlow's.
        entries = shards.collect_weight_entries(self.backbone, self.classifier)
        return [entry.variable.value for entry in entries.values()]


def open_checkpoint(config: Config, source: Checkpoint) -> LogitsFunction:
    """Load a checkpoint's network, and return a function from images to their logits."""
    network = _restore_network(config, source)
    traced: LogitsFunction = tf.function(
        lambda images: network.compute_logits(images), autograph=False
    )
    return traced


def open_export(folder: Path) -> LogitsFunction:
    """Load an export's SavedModel, and return a function from images to their logits."""
    with silence_output():
        saved_model = tf.saved_model.load(str(folder))

    def compute_logits(images: Any) -> tf.Tensor:
        # Looked up here, so that the function keeps the model and its variables alive.
        serve = saved_model.signatures["serving_default"]
        return serve(tf.cast(images, tf.float32))["logits"]

    return compute_logits


def export(config: Config, source: Checkpoint, folder: Path) -> None:
    """Export the checkpoint `source` into `folder`, and check the written files.

    This runs on the CPU, which has the memory for all of a large classifier's classes, and whose
    results are rounded less than a GPU's.
    """
    manifest = source.manifest
    if manifest.is_export:
        raise UsageError(f"{source.folder} is an export already. Give its run or a checkpoint.")
    exports.check_folder(folder, FILES)
    # The export's manifest: how to use the weights, and how the run's images were split and read.
    details = weight_loader.describe_weights(config) | pick_data_details(manifest)
    details["weights_sha256"] = manifest.weights_sha256
    details["classes"] = predicting.find_output_names(config, manifest, len(manifest.classes))
    with silence_output(), tf.device("CPU"):
        # The files are written into a staging folder, and reach `folder` only if all went well.
        exports.save(folder, lambda staging: _write_and_check(config, source, staging), details)


def _restore_network(config: Config, source: Checkpoint) -> _Network:
    """Build the whole network in float32, and load the checkpoint's weights into it."""
    backbone = resnet.create_float32_backbone(config)
    classifier = parallel.Classifier(backbone.features, len(source.manifest.classes))
    entries = shards.collect_weight_entries(backbone, classifier)
    shards.restore(weight_loader.get_prefix(source), entries)
    return _Network(backbone, classifier)


def _write_and_check(config: Config, source: Checkpoint, folder: Path) -> None:
    """Write the export's files, and compare their logits on random images with the network's."""
    network = _restore_network(config, source)
    shape = (2, config.image_size, config.image_size, 3)
    images = tf.constant(255 * np.random.default_rng(0).random(shape, np.float32))

    _write_saved_model(network, folder)
    expected = network.compute_logits(images).numpy()
    exports.check_outputs("the SavedModel", open_export(folder)(images), expected, _TOLERANCE)

    weight_count = sum(variable.shape.num_elements() for variable in network.list_variables())
    # A network that is too large for ONNX's format gets only the SavedModel.
    if weight_count * tf.float32.size < _MAX_ONNX_WEIGHT_BYTES:
        path = folder / ONNX_FILE
        path.write_bytes(onnx_file.build(network.backbone, network.classifier, config.image_size))
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        # The ONNX file takes NCHW.
        (logits,) = session.run(None, {"images": images.numpy().transpose(0, 3, 1, 2)})
        exports.check_outputs("the ONNX file", logits, expected, _TOLERANCE)
    # The export takes along the record of the images that its weights were trained on.
    seen.carry(source.folder, folder)


def _write_saved_model(network: _Network, folder: Path) -> None:
    """Write a SavedModel from "images", of any number and size, to "logits"."""
    module = tf.Module()
    module.weights = network.list_variables()
    serve = tf.function(
        lambda images: {"logits": network.compute_logits(images)},
        input_signature=[tf.TensorSpec((None, None, None, 3), name="images")],
        autograph=False,
    )
    try:
        tf.saved_model.save(module, str(folder), signatures=serve)
    except tf.errors.OpError as error:
        raise OSError(write_errors.extract_cause(error)) from error
