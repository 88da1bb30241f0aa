"""Export to a SavedModel, checked by loading it again. Only here is a split classifier joined."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import checkpoints
from common.checkpoints import Checkpoint
from common.data import classification
from common.errors import UsageError
from common.logging import quiet
from common.run.weights import check_export, origin_of
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import weight_loader
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards

Classify = Callable[[Any], tf.Tensor]  # from pixels to logits
FILES = ["saved_model.pb", "fingerprint.pb", "variables/variables.index"]
TOLERANCE = 1e-3  # of the largest logit


def open_checkpoint(config: Config, source: Checkpoint) -> tuple[Classify, list[tf.Variable]]:
    backbone = resnet.in_float32(config)
    classifier = parallel.Classifier(backbone.features, len(source.manifest["classes"]))
    entries = shards.weight_entries(backbone, classifier)
    shards.restore(weight_loader.prefix(source), entries)
    variables = [entry.variable.value for entry in entries.values()]
    return lambda images: classifier.logits(backbone(images)), variables


def open_export(folder: Path) -> Classify:
    with quiet():
        saved = tf.saved_model.load(str(folder))
    return lambda images: saved.signatures["serving_default"](tf.cast(images, tf.float32))["logits"]


def _write(config: Config, source: Checkpoint, folder: Path) -> None:
    root = tf.Module()
    classify, root.weights = open_checkpoint(config, source)
    signature = [tf.TensorSpec((None, None, None, 3), name="images")]
    serve = tf.function(lambda images: {"logits": classify(images)}, signature, autograph=False)
    try:
        tf.saved_model.save(root, str(folder), signatures=serve)
    except tf.errors.OpError as error:
        raise OSError(error.message.rpartition("; ")[2].partition(" [")[0]) from error
    shape = (2, config.image_size, config.image_size, 3)
    probe = tf.constant(255 * np.random.default_rng(0).random(shape, np.float32))
    check_export("the SavedModel", open_export(folder)(probe), classify(probe).numpy(), TOLERANCE)


def export(config: Config, source: Checkpoint, folder: Path) -> None:
    """Write and check an export on the CPU, which has room for all classes and rounds least."""
    if weight_loader.is_export(source):
        raise UsageError(f"{source.folder} is an export already. Give its run or a checkpoint.")
    checkpoints.check_export_folder(folder, FILES)
    manifest = source.manifest
    details = {name: manifest[name] for name in ("app", "network", "weights_sha256")}
    details |= origin_of(manifest)
    details["preprocessing"] = {"image_size": config.image_size}
    details["classes"] = classification.output_names(config, manifest, len(manifest["classes"]))
    with quiet(), tf.device("CPU"):
        checkpoints.save_export(folder, lambda staging: _write(config, source, staging), details)
