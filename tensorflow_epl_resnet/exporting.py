"""Export to a SavedModel, checked by loading it again. Only here is a split classifier joined."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import checkpoints, classification, commands
from common.checkpoints import Stored
from common.errors import RunError, UsageError
from common.log import quiet
from tensorflow_epl_resnet import model, parallel, sources
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.parallel import shards
from tensorflow_epl_resnet.runtime import Group

Classify = Callable[[Any], tf.Tensor]  # from pixels to logits
FILES = ["saved_model.pb", "fingerprint.pb", "variables/variables.index"]
TOLERANCE = 1e-3  # of the largest logit


def open_checkpoint(config: Config, source: Stored) -> tuple[Classify, list[tf.Variable]]:
    backbone = model.in_float32(config)
    classifier = parallel.Classifier(backbone.features, len(source.manifest["classes"]))
    entries = shards.weight_entries(backbone, classifier)
    shards.restore(sources.prefix(source), entries)
    variables = [entry.variable.value for entry in entries.values()]
    return lambda images: classifier.logits(backbone(images)), variables


def open_export(folder: Path) -> Classify:
    with quiet():
        saved = tf.saved_model.load(str(folder))
    return lambda images: saved.signatures["serving_default"](tf.cast(images, tf.float32))["logits"]


def _write(config: Config, source: Stored, folder: Path) -> None:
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
    expected = classify(probe).numpy()
    distance = float(np.abs(open_export(folder)(probe) - expected).max())
    if not distance <= TOLERANCE * max(1.0, np.abs(expected).max()):
        raise RunError(f"the SavedModel is {distance:.2g} from the network, so it was not kept.")


def export(config: Config, source: Stored, folder: Path) -> None:
    """On the CPU, which has room for all classes and no card's rounding."""
    if sources.is_export(source):
        raise UsageError(f"{source.folder} is an export already. Give its run or a checkpoint.")
    checkpoints.check_export_folder(folder, FILES)
    manifest = source.manifest
    details = {name: manifest[name] for name in ("app", "network", "weights_sha256", "held_out")}
    details["preprocessing"] = {"image_size": config.image_size}
    details["classes"] = classification.output_names(config, manifest, len(manifest["classes"]))
    with quiet(), tf.device("CPU"):
        checkpoints.save_export(folder, lambda staging: _write(config, source, staging), details)


def export_command(config: Config, group: Group) -> None:
    config, source = sources.load(config, group.say)
    folder = commands.export_folder(config, sources.prefix(source), source.manifest)
    export(config, source, folder)
    print(f"Exported {source.folder} to {folder}, and checked it by loading it again.")
